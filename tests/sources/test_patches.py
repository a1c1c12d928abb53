import collections
import itertools
import tracemalloc

import numpy as np
import pytest
import tensorstore as ts

import functional_loader as fl
from functional_loader.sources import Patches
from tests.sources import checks
from tests.sources.http_server import serve


class Chunked:
    """An array that counts how often each of its chunks is decoded."""

    def __init__(self, values, chunks):
        self.values, self.chunks, self.shape, self.dtype = (
            values,
            chunks,
            values.shape,
            values.dtype,
        )
        self.decoded = collections.Counter()

    def __getitem__(self, box):
        spans = (range(length)[own] for length, own in zip(self.shape, box, strict=True))
        pairs = zip(spans, self.chunks, strict=True)
        self.decoded.update(itertools.product(*({i // n for i in span} for span, n in pairs)))
        return self.values[box].copy()


def numbered(*shape):
    return np.arange(np.prod(shape)).reshape(shape)


def stored(folder, values, chunks):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder)}}
    layout = ts.ChunkLayout(chunk_shape=chunks)
    options = {"dtype": values.dtype, "shape": values.shape, "chunk_layout": layout}
    store = ts.open(spec, create=True, **options).result()
    store.write(values).result()
    return store


def reference(values, size, stride, edge):
    """Every patch in row-major order, from a plain loop."""
    starts = []
    for length, side, step in zip(values.shape, size, stride, strict=False):
        own = list(range(0, length - side + 1, step))
        following = own[-1] + step if own else 0
        if edge == "pad" and following < length and (not own or own[-1] + side < length):
            own.append(following)
        starts.append(own)
    border = [(0, side) for side in size] + [(0, 0)] * (values.ndim - len(size))
    padded = np.pad(values, border, "edge")
    is_pad = np.pad(
        np.zeros(values.shape[: len(size)], bool), border[: len(size)], constant_values=1
    )
    for start in itertools.product(*starts):
        box = tuple(slice(at, at + side) for at, side in zip(start, size, strict=True))
        marks = {"is_pad": is_pad[box].tolist()} if edge == "pad" else {}
        yield {"data": padded[box].tolist(), "start": list(start), **marks}


def epoch(pipeline, *counters, **options):
    """Its batches. The counters are cleared of the few patches that a state's checksum reads."""
    state = pipeline.init(0)
    for counter in counters:
        counter.clear()
    with fl.Loader(pipeline, **(options or {"workers": 0})) as loader:
        return [checks.plain(batch) for batch, _ in loader.iterate(state, epochs=1)]


@pytest.mark.parametrize("seed", range(30))
def test_patches_are_those_of_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    values = numbered(*rng.integers(4, 11, rng.integers(1, 4)))
    size, stride = rng.integers(1, 5, (2, rng.integers(1, values.ndim + 1))).tolist()
    chunks, edge = rng.integers(1, 6, values.ndim).tolist(), ["drop", "pad"][seed % 2]
    expected = list(reference(values, size, stride, edge))
    in_memory = Patches(values, size, stride=stride, edge=edge)
    checks.assert_every_way_reads(in_memory, expected)
    assert not hasattr(in_memory, "blocks")

    chunked = Patches(Chunked(values, chunks), size, stride=stride, edge=edge)
    found = checks.records_of(chunked)
    assert sorted(found, key=lambda patch: patch["start"]) == expected
    checks.assert_every_way_reads(chunked, found)
    assert chunked.locate()[1].tolist() == [patch["start"] for patch in found]


@pytest.mark.parametrize(
    ("chunks", "size", "stride", "most"),
    [
        ((8, 8, 8), (4, 4, 4), (4, 4, 4), 1),
        ((2, 2, 2), (8, 8, 8), (8, 8, 8), 1),
        ((1, 24, 24), (4, 8, 8), (1, 8, 8), 2),
        ((4, 4, 4), (6, 6, 6), (3, 3, 3), 8),
    ],
)
def test_a_chunk_is_decoded_a_few_times_an_epoch_on_each_host(chunks, size, stride, most):
    for index, count in (0, 1), (1, 4):
        array = Chunked(numbered(24, 24, 24), chunks)
        patches = fl.source(Patches(array, size, stride=stride))
        epoch(patches.shuffle(blocks=2).batch(8, "drop").shard(index, count), array.decoded)
        assert max(array.decoded.values()) <= most
        assert array.decoded.total() <= 2 * len(array.decoded)


def test_a_store_gives_the_same_from_a_server_a_view_and_a_worker(tmp_path):
    values = numbered(12, 10)
    store = stored(tmp_path / "a", values, [4, 5])
    local = fl.source(Patches(tmp_path / "a", (2, 5))).shuffle(blocks=2).batch(4)
    assert epoch(local, workers=1, executor="process") == epoch(local)
    with serve(tmp_path) as server:
        remote = Patches(f"{server.url}/a", (2, 5))
        assert epoch(fl.source(remote).shuffle(blocks=2).batch(4), server.requests) == epoch(local)
        assert remote.remote and len(server.requests) == 6
    view = Patches(store[2:], (2, 5))
    assert checks.block_sizes(view) == [1, 1, 2, 2, 2, 2]
    assert view[2]["data"].tolist() == values[4:6, :5].tolist()


def test_a_variable_that_lacks_an_axis_comes_along_and_is_read_once():
    heat, height = numbered(6, 4, 4), Chunked(-numbered(4, 4), (4, 4))
    data = {"heat": Chunked(heat, (2, 2, 2)), "height": height, "name": "north"}
    patches = Patches(data, {-3: 2, -2: 2, -1: 2})
    for patch in patches:
        time, y, x = patch["start"]
        assert patch["heat"].tolist() == heat[time : time + 2, y : y + 2, x : x + 2].tolist()
        assert patch["height"].tolist() == height.values[y : y + 2, x : x + 2].tolist()
    assert epoch(fl.source(patches).shuffle(blocks=2).batch(3))[0]["name"] == ["north"] * 3
    assert height.decoded.total() == 1


def test_variables_that_are_chunked_differently_share_tiles():
    image, mask = Chunked(numbered(8, 8, 3), (2, 2, 3)), Chunked(numbered(8, 8), (4, 8))
    patches = fl.source(Patches({"image": image, "mask": mask}, (2, 2)))
    epoch(patches.shuffle(blocks=2).batch(4), image.decoded, mask.decoded)
    assert {*image.decoded.values(), *mask.decoded.values()} == {1}


def test_none_keeps_an_axis_whole():
    patches = Patches(numbered(3, 4), (None, 2))
    assert checks.plain(patches[1]) == {"data": [[2, 3], [6, 7], [10, 11]], "start": [0, 2]}


def test_a_volume_is_loaded_once_for_all_the_patches_drawn_from_it():
    volumes = [Chunked(numbered(n, 6, 5), (n, 6, 5)) for n in (4, 7, 5)]
    patches = Patches(volumes, (3, 3, 3), stride=1)
    numbers, starts = patches.locate()
    drawn = fl.source(patches).sample(starts[:, 0] == 1, 40).shuffle(blocks=2)
    (batch,) = epoch(drawn.batch(40), *(volume.decoded for volume in volumes))
    assert np.bincount(numbers).tolist() == [24, 60, 36] and set(batch["volume"]) == {0, 1, 2}
    assert [start[0] for start in batch["start"]] == [1] * 40
    assert [volume.decoded.total() for volume in volumes] == [1, 1, 1]
    assert patches.record_name(25) == "patch at [0, 0, 1] of volume 1"


def test_a_volume_that_is_too_small_is_refused_until_an_argument_settles_it():
    volumes = [numbered(4, 4), numbered(1, 4), numbered(2, 4)]
    with pytest.raises(fl.PipelineError, match=r'1 of the 3 volumes.*too_short="skip".*edge="pad"'):
        Patches(volumes, (2, 4))
    assert [patch["volume"] for patch in Patches(volumes, (2, 4), too_short="skip")] == [0, 0, 2]
    assert [patch["volume"] for patch in Patches(volumes, (2, 4), edge="pad")] == [0, 0, 1, 2]


@pytest.mark.parametrize("edge", ["drop", "pad"])
@pytest.mark.parametrize("along", [None, 0, 1])
def test_the_parts_of_a_split_share_no_value(along, edge):
    values = numbered(4, 12, 12)
    volumes = [Chunked(volume, (5, 5)) for volume in values]
    parts = Patches(volumes, (3, 3), stride=(1, 1), edge=edge).split([0.75, 0.25], along=along)
    seen = []
    for part in parts:
        (batch,) = epoch(fl.source(part).shuffle(blocks=2).batch(len(part)))
        seen.append(set(np.ravel(batch["data"])))
        corners = values[batch["volume"], *np.transpose(batch["start"])]
        assert np.array(batch["data"])[:, 0, 0].tolist() == corners.tolist()
    assert list(map(len, seen)) == [432, 144] and not seen[0] & seen[1]
    assert parts[0].identity != parts[1].identity


def test_a_pipeline_splits_only_patches_that_do_not_overlap():
    assert len(fl.source(Patches(numbered(8), (2,))).split([0.5, 0.5])) == 2
    with pytest.raises(fl.PipelineError, match="overlap"):
        fl.source(Patches(numbered(8), (2,), stride=(1,))).split([0.5, 0.5])


def test_a_state_does_not_fit_an_array_that_was_rewritten(tmp_path):
    store = stored(tmp_path, numbered(8, 8), [4, 4])
    state = fl.source(Patches(store, (2, 2))).batch(2).init()
    store.write(numbered(8, 8).T).result()
    with pytest.raises(fl.StateError):
        fl.source(Patches(store, (2, 2))).batch(2).step(state)


def test_memory_does_not_grow_with_the_patches():
    world = np.broadcast_to(np.uint8(7), (10**6, 10**6, 10**6))
    tracemalloc.start()
    patches = Patches(world, (2, 2, 2), stride=(1, 1, 1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert patches[-1]["start"].tolist() == [10**6 - 2] * 3 and peak < 10**6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 2}, "a tuple of lengths"),
        ({"size": (2, 0)}, "size on axis 1"),
        ({"size": (2, 2, 2)}, r"axis 2, but the data's shape is \(4, 4\)"),
        ({"size": (5, 2)}, r"too small.*\[5, 2\] does not fit in \[4, 4\]"),
        ({"size": {"x": 2}}, "no names"),
        ({"size": {1: 2, -1: 2}}, "twice"),
        ({"stride": (1,)}, "for the axes of size"),
        ({"edge": "wrap"}, "'wrap'"),
        ({"gaps": "split"}, "time coordinate"),
        ({"data": []}, "empty list"),
        ({"data": [object()]}, "volume 0: Expected an array"),
        ({"data": {"start": numbered(4, 4)}}, "Rename"),
        ({"data": {"a": numbered(4, 4), "b": numbered(4)}}, "which of size's axes it lacks"),
        ({"data": {"a": numbered(3, 4, 4), "b": numbered(4, 4)}}, "differ in length"),
    ],
)
def test_a_bad_description_is_refused(change, message):
    with pytest.raises(fl.PipelineError, match=message):
        Patches(**{"data": numbered(4, 4), "size": (2, 2)} | change)


def test_a_split_by_record_is_refused_as_soon_as_two_patches_overlap():
    with pytest.raises(fl.PipelineError, match="source's own split"):
        fl.source(Patches(np.zeros((3, 4)), (2, 2), stride=(1, 2))).split([0.5, 0.5])
    halves = fl.source(Patches(np.zeros((2, 4)), (2, 2), stride=(1, 2))).split([0.5, 0.5])
    assert [half.steps_per_epoch for half in halves] == [1, 1]


def test_two_volumes_are_counted_when_one_is_too_small():
    with pytest.raises(fl.PipelineError, match="1 of the 2 volumes"):
        Patches([numbered(4, 4), numbered(1, 4)], (2, 4))
