import itertools
import tracemalloc

import numpy as np
import pytest

from functional_loader.errors import PipelineError
from functional_loader.sources import TimeWindows
from tests.sources import checks


def reference(rows, offsets, lengths, edge):
    windows, remaining = [], iter(rows)
    for length in lengths:
        episode = list(itertools.islice(remaining, length))
        for now, row in enumerate(episode):
            outside = {n: [not 0 <= now + o < length for o in some] for n, some in offsets.items()}
            window = dict(row)
            for name, some in offsets.items():
                window[name] = [episode[min(max(now + o, 0), length - 1)][name] for o in some]
            if edge == "pad":
                windows.append(window | {f"{name}_is_pad": pad for name, pad in outside.items()})
            elif not any(map(any, outside.values())):
                windows.append(window)
    return windows


class Chunked:
    """A compressed source that notes what is asked of it."""

    def __init__(self, records, blocks):
        self.records, self.blocks, self.asked = records, blocks, []

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        self.asked.append(index)
        return self.records[index]

    def read_block(self, start, stop):
        self.asked.append((start, stop))
        return self.records[start:stop]


@pytest.mark.parametrize("seed", range(40))
def test_windows_are_those_of_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.permutation([9, *rng.integers(0, 8, size=rng.integers(4))]).tolist()
    ids, count = np.repeat(np.arange(len(lengths)), lengths), sum(lengths)
    columns = {"x": rng.random((count, 2)), "note": [f"n{n}" for n in range(count)], "id": ids}
    rows = [{name: column[n] for name, column in columns.items()} for n in range(count)]
    names = ["x", "note"][: rng.integers(1, 3)]
    offsets = {name: rng.integers(-3, 5, size=rng.integers(1, 4)).tolist() for name in names}
    chunked = {"x": Chunked(columns["x"], 4), "note": Chunked(columns["note"], 9), "id": ids}
    sources = [columns, rows, chunked, Chunked(rows, np.array([1, count - 4, 3]))]
    for edge, (number, source) in itertools.product(["drop", "pad"], enumerate(sources)):
        episodes = ["id", ids, lengths][(seed + number) % 3]
        windows = TimeWindows(source, offsets, episodes, edge)
        checks.assert_every_way_reads(
            windows, reference(checks.plain(rows), offsets, lengths, edge)
        )
        assert hasattr(windows, "read_block") == hasattr(windows, "blocks") == (number >= 2)


def test_numbers_stack_with_their_dtype_and_other_values_stay_lists():
    rows = [
        {"seen": {"image": np.full((2, 3), n, np.uint8), "jpeg": b"a\0"}, "ragged": [n] * n, "n": n}
        for n in range(3)
    ]
    offsets = {"seen": [-1, 0], "ragged": [-1, 0], "n": range(2)}
    window = TimeWindows(rows, offsets, edge="pad")[2]
    assert (window["seen"]["image"].shape, window["seen"]["image"].dtype) == ((2, 2, 3), np.uint8)
    assert (window["seen"]["jpeg"], window["ragged"]) == ([b"a\0"] * 2, [[1], [2, 2]])
    assert (window["n"].tolist(), window["n_is_pad"].tolist()) == ([2, 2], [False, True])
    nested = TimeWindows({"seen": {"a": np.arange(3), "b": list("xyz")}}, {"seen": [0, 1]})
    assert checks.plain(nested[1]) == {"seen": {"a": [1, 2], "b": ["y", "z"]}}


def test_a_column_is_read_only_where_its_offsets_reach_and_each_row_once():
    image, action = Chunked(np.arange(30), 5), Chunked(np.arange(30), 10)
    windows = TimeWindows({"image": image, "action": action}, {"action": [-1, 0, 1]}, [12, 18])
    assert checks.block_sizes(windows) == [4, 5, 3, 5, 5, 4]
    windows.__getitems__([1, 0])
    windows.read_block(4, 9)
    assert (image.asked, action.asked) == ([1, 2, (5, 10)], [0, 1, 2, 3, (4, 11)])


def test_an_id_that_returns_begins_another_episode_even_between_reads():
    ids = ["a"] * 1024 + ["b"] * 1500 + ["a"] * 2
    windows = TimeWindows([{"id": name} for name in ids], {"id": [0, 1]}, "id")
    assert len(windows) == len(ids) - 3


def test_memory_does_not_grow_with_the_rows():
    tracemalloc.start()
    windows = TimeWindows({"t": range(10**12)}, {"t": [-2, 2]}, [10**11] * 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert windows[-1]["t"].tolist() == [10**12 - 5, 10**12 - 1] and peak < 10**6


def test_identity_is_pinned_and_follows_what_decides_the_records():
    def identity(offsets=(0, 1), episodes=(2, 3), edge="drop"):
        return TimeWindows({"x": np.arange(5)}, {"x": offsets}, episodes, edge).identity

    assert identity() == identity(episodes=[7, 7, 1, 1, 1]) == "743447548c599f21"
    assert (
        len({identity(), identity((-1, 0)), identity(episodes=(3, 2)), identity(edge="pad")}) == 4
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": np.arange(5)}, "records that are dicts"),
        ({"offsets": {"y": [0]}}, r"no field 'y', only \['x'"),
        ({"offsets": [0, 1]}, "each field's distances"),
        ({"offsets": {"x": []}}, "whole numbers"),
        ({"offsets": {"x": [-0.1, 0]}}, "whole numbers"),
        ({"offsets": {"x": 3}}, "whole numbers"),
        ({"offsets": {"x": [-2, 3]}}, "span 6 rows, and the longest episode has 5"),
        ({"episodes": "y"}, "no field 'y'"),
        ({"episodes": [2, 5]}, r"np\.diff"),
        ({"episodes": [7, -2]}, "lengths that add up to 5"),
        ({"episodes": [0, 0, np.nan, 1, 1]}, "NaN"),
        ({"edge": "wrap"}, "'wrap'"),
        ({"edge": "pad"}, "would replace the field x_is_pad"),
    ],
)
def test_a_bad_description_is_refused(change, message):
    source = {"x": np.arange(5), "x_is_pad": np.zeros(5)}
    with pytest.raises(PipelineError, match=message):
        TimeWindows(**{"source": source, "offsets": {"x": [0]}} | change)
