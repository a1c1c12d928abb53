import datetime
import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import functional_loader as fl
from functional_loader.errors import PipelineError
from functional_loader.sources import Parquet, TimeWindows, time_windows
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
        windows = TimeWindows(source, offsets, episodes, edge, too_short="skip")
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


def batch_of(pipeline):
    return pipeline.step(pipeline.init())[0]


def test_a_stride_and_a_padded_past_with_a_required_future():
    series = {"past": np.arange(9), "future": np.arange(9)}
    offsets = {"past": [-2, -1, 0], "future": [1, 2]}
    windows = TimeWindows(series, offsets, [6, 3], ("pad", "drop"), stride=3)
    assert checks.plain(batch_of(fl.source(windows).batch(9))) == {
        "past": [[0, 0, 0], [1, 2, 3], [6, 6, 6]],
        "future": [[1, 2], [4, 5], [7, 8]],
        "past_is_pad": [[True, True, False], [False] * 3, [True, True, False]],
        "future_is_pad": [[False] * 2] * 3,
    }
    assert [int(w["future"]) for w in TimeWindows(series, {"past": [-1]}, stride=4)] == [1, 5]


def test_series_that_are_too_short_are_refused_until_an_argument_settles_it():
    given = {"x": np.arange(8)}, {"x": [0, 2]}, [2, 5, 1]
    with pytest.raises(PipelineError, match=r'2 of the 3 episodes are too short.*too_short="skip"'):
        TimeWindows(*given)
    windows = TimeWindows(*given, too_short="skip")
    assert len(windows) == 3 and "dropped=2" in repr(windows)


def test_a_gap_in_a_tables_times_is_refused_unless_it_ends_an_episode(tmp_path):
    days = np.array([0, 1, 2, 60, 61], "M8[D]")
    columns = {"x": np.arange(5), "day": days}
    zoned = pa.array(days.astype("M8[us]"), pa.timestamp("us", "UTC"))
    pq.write_table(pa.table(columns | {"day": zoned}), tmp_path / "a.parquet")
    frame = pd.DataFrame({"x": np.arange(5)}, days)
    for table in columns, frame, pa.table(columns), Parquet(tmp_path / "a.parquet"):
        with pytest.raises(PipelineError, match=r"1 gap.*1970-01-03.*1970-03-02"):
            TimeWindows(table, {"x": [0, 1]})
        split = TimeWindows(table, {"x": [0, 1]}, gaps="split")
        given = TimeWindows(table, {"x": [0, 1]}, episodes=[3, 2])
        assert [w["x"].tolist() for w in split] == [[0, 1], [1, 2], [3, 4]]
        assert split.identity == given.identity
        assert len(TimeWindows(table, {"x": [0, 1]}, gaps="ignore")) == 4


@pytest.mark.parametrize("edge", ["drop", "pad"])
@pytest.mark.parametrize("along", [None, "time"])
def test_the_parts_of_a_split_share_no_row(along, edge):
    windows = TimeWindows({"x": Chunked(np.arange(48), 5)}, {"x": [-1, 0, 1]}, [12] * 4, edge)
    parts = windows.split({"train": 0.75, "test": 0.25}, along=along)
    batches = (batch_of(fl.source(part).shuffle(blocks=2).batch(48)) for part in parts.values())
    train, test = (set(batch["x"].ravel().tolist()) for batch in batches)
    assert (len(train), len(test), train & test) == (36, 12, set())
    assert along is None or {row % 12 for row in test} == {9, 10, 11}
    assert len({windows.identity, *(part.identity for part in parts.values())}) == 3


def test_a_pipeline_refuses_to_split_overlapping_windows_unless_told_to():
    def windows(stride):
        return fl.source(TimeWindows({"x": np.arange(9)}, {"x": [0, 1]}, stride=stride))

    for pipeline in (windows(1), fl.concat([windows(1).map(dict), windows(2)])):
        with pytest.raises(PipelineError, match=r"source's own split.*allow_overlap=True"):
            pipeline.split([0.5, 0.5])
    numbers, _ = fl.source(range(8)).split([0.5, 0.5])
    allowed, _ = windows(1).split([0.5, 0.5], allow_overlap=True)
    assert batch_of(allowed.batch(4))["x"][:, 0].tolist() == batch_of(numbers.batch(4)).tolist()
    assert len(windows(2).split([0.5, 0.5])) == 2


@pytest.mark.parametrize("edge", ["drop", "pad"])
@pytest.mark.parametrize("kind", ["arrays", "arrow", "parquet"])
def test_a_batch_of_a_table_is_gathered_without_a_record_for_each_window(
    tmp_path, monkeypatch, kind, edge
):
    rows = np.arange(120)
    columns = {"x": rows.astype("f4"), "v": rows[:, None] * [1, 2], "name": rows.astype(str)}
    table = pa.table({**columns, "v": columns["v"].tolist(), "a": rows, "b": rows, "c": rows})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=40)
    source = {"arrays": columns, "arrow": table, "parquet": Parquet(tmp_path / "a.parquet")}[kind]
    windows = fl.source(TimeWindows(source, {"x": [-2, 0], "v": [0, 1, 3]}, [50, 70], edge))
    shuffled = windows.shuffle(blocks=2 if kind == "parquet" else None)
    expected = batch_of(shuffled.map(dict).batch(60))
    assert expected["x"][:, 1].tolist() == expected["v"][:, 0, 0].tolist()
    assert expected["x"].dtype == TimeWindows(source, {"x": [0]})[0]["x"].dtype
    monkeypatch.setattr(time_windows.WindowRows, "__getitems__", None)
    found = batch_of(shuffled.batch(60))
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, strict=True)


@pytest.mark.parametrize(
    ("times", "windows"), [([0, 2, 4, 7, 9], 4), ([0, 2, 4, 8, 10], 3), ([9, 7, 5, 1], 2)]
)
def test_a_gap_is_a_step_of_over_one_and_a_half_of_the_usual(times, windows):
    table = {"x": np.arange(len(times)), "time": np.array(times, "M8[s]")}
    assert len(TimeWindows(table, {"x": [0, 1]}, gaps="split")) == windows


def test_windows_with_another_stride_have_another_identity():
    table = {"x": np.arange(9)}
    assert len({TimeWindows(table, {"x": [0]}, stride=n).identity for n in (1, 2, 3)}) == 3


def test_a_missing_date_ends_the_windows_around_it():
    days = [datetime.date(2020, 1, day) for day in range(1, 7)]
    table = pa.table({"x": range(6), "day": [*days[:2], None, *days[3:]]})
    windows = TimeWindows(table, {"x": [0, 1]}, gaps="split")
    assert [window["x"].tolist() for window in windows] == [[0, 1], [3, 4], [4, 5]]
