"""Whatever a user writes reaches the workers as it is, and what is large exists once."""

import collections
import dataclasses
import functools
import os
import pickle
import threading

import cloudpickle
import numpy as np
import psutil
import pytest

import functional_loader as fl
from functional_loader._util.pickling import SharedList
from functional_loader.runtime import shipping
from tests.runtime.accidents import until
from tests.runtime.support import numbers, output_of, rows, workers


def test_a_script_with_no_guard_runs_once_and_gets_its_own_classes_back(tmp_path):
    code = """
    import collections, dataclasses, enum
    print("top")
    Pair = collections.namedtuple("Pair", "number colour")
    Colour = enum.Enum("Colour", "RED BLUE")

    class Note:
        made = []
        def __init__(self, n):
            self.n = n

    @dataclasses.dataclass
    class Sample:
        pair: Pair
        note: Note

    class Mine(Exception):
        pass

    def make(offset):
        def work(note):
            if note.n == 2:
                raise Mine("no")
            return Sample(Pair(note.n + offset, Colour.BLUE), note)
        return work

    made, init = Note.made, Note.__init__
    pipeline = fl.source([Note(n) for n in range(4)]).filter(lambda x: isinstance(x, Note))
    pipeline = pipeline.map(make(10)).batch(2)
    with fl.Loader(pipeline, 2) as loader:
        batch, state = loader.step(pipeline.init())
        print(type(batch) is Sample, type(batch.pair) is Pair, type(batch.note[0]) is Note)
        print(batch.pair.number, batch.pair.colour[0] is Colour.BLUE)
        print(Note.made is made, Note.__init__ is init)
        try:
            loader.step(state)
        except fl.SampleError as error:
            print(type(error.__cause__) is Mine)
    """
    assert output_of(tmp_path, code) == "top\nTrue True True\n[10 11] True\nTrue True\nTrue"


MODULE = """
import functools
import os
import functional_loader as fl
with open("imports", "a") as file:
    assert file.tell() < 9, "workers start workers without end"
    file.write(".")
def double(n): return 2 * n
pipeline = fl.source(range(4)).map(double).batch(4)
loader = fl.Loader(pipeline, 1)
"""


def test_a_module_may_make_a_loader_as_it_is_imported(tmp_path):
    (tmp_path / "imports").touch()
    (tmp_path / "data.py").write_text(MODULE)
    code = """
    import data, psutil
    print(data.loader.step(data.pipeline.init())[0], len(psutil.Process().children(True)))
    """
    assert output_of(tmp_path, code) == "[0 2 4 6] 2"


def test_a_module_that_steps_a_loader_as_it_is_imported_is_told_what_to_do(tmp_path):
    (tmp_path / "imports").touch()
    (tmp_path / "data.py").write_text(MODULE + "loader.step(pipeline.init())")
    code = """
    try:
        import data
    except fl.WorkerError as error:
        print("Move the loop into a function" in str(error), Path("imports").read_text())
    """
    assert output_of(tmp_path, code) == "True .."


def odd_arrays(side):
    square = np.arange(side * side).reshape(side, side)
    frozen = square.copy()
    frozen.flags.writeable = False
    record = np.zeros(side * side, [("a", "u1"), ("b", ">f8", 2), ("t", "M8[s]")])
    record["b"][:, 1] = square.ravel()
    return {
        "strided": square[::2, ::3],
        "reversed": square[::-1, ::-1],
        "broadcast": np.broadcast_to(square[1], (side, side)),
        "overlapping": np.lib.stride_tricks.sliding_window_view(square.ravel(), 3),
        "fortran": np.asfortranarray(square),
        "structured": record,
        "field": record["b"],
        "datetime": square.astype("M8[ms]"),
        "timedelta": square.astype("m8[h]"),
        "0-d": np.array(2.5, np.float16),
        "empty": np.zeros((side, 0, 3), np.int8),
        "no fields": np.zeros(side, []),
        "big-endian": square.astype(">i4"),
        "read-only": frozen,
        "unaligned": np.frombuffer(b"." + square.tobytes(), square.dtype, offset=1),
        "text": square.astype("U5"),
        "objects": square.astype(object),
        "long double": square.astype(np.clongdouble),
        "masked": np.ma.masked_less(square, 3),
        "recarray": record.view(np.recarray),
    }


def test_odd_arrays_go_out_and_come_back(tmp_path):
    arrays = {(name, side): a for side in (3, 150) for name, a in odd_arrays(side).items()}
    np.arange(90_000, dtype=">i4").tofile(tmp_path / "raw")
    np.save(tmp_path / "saved.npy", np.asfortranarray(np.arange(90_000).reshape(300, 300)))
    raw = np.memmap(tmp_path / "raw", ">i4", "r", offset=4100)
    edited = np.memmap(tmp_path / "raw", ">i4", "c")
    edited[5] = -1
    saved = np.load(tmp_path / "saved.npy", mmap_mode="r")
    views = [
        raw,
        raw[70_000:10:-3],
        np.asarray(raw)[9:].view("u2"),
        edited,
        saved,
        saved.T[7:, 1::2],
    ]
    arrays |= {("memmap", n): view for n, view in enumerate(views)}

    names = list(arrays)
    pipeline = fl.source(range(len(names))).batch(1).map(lambda n: [arrays[names[n[0]]]])
    with fl.Loader(pipeline, 1) as loader:
        found = [batch for [batch], _ in loader.iterate(pipeline.init(), epochs=1)]
    for name, array in zip(names, found, strict=True):
        expected = arrays[name]
        assert (array.shape, array.dtype) == (expected.shape, expected.dtype), name
        assert np.array_equal(array, expected), name
        assert array.flags.writeable, name
        assert type(array) is type(expected) or name[0] == "memmap"
    assert found[names.index(("masked", 150))].mask.sum() == 3


def memmap_at(path, value):
    np.full(10_000, value).tofile(path)
    return np.memmap(path, int, "r")


def test_a_memmap_travels_as_its_path(tmp_path):
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", 1 << 34)
    pipeline = fl.source(np.memmap(tmp_path / "huge", np.uint8, "r").reshape(-1, 64)[5:]).batch(2)
    with fl.Loader(pipeline, 1) as loader:
        assert rows(loader, pipeline, steps=1) == [0, 0]
        assert str(tmp_path / "huge") in [each.path for each in workers()[0].memory_maps()]


@pytest.mark.parametrize("replaced", [False, True])
def test_a_memmap_whose_file_is_gone_travels_as_memory(replaced, tmp_path):
    pipeline = fl.source(memmap_at(tmp_path / "data", 1)).batch(2)
    (tmp_path / "data").unlink()
    if replaced:
        memmap_at(tmp_path / "data", 2)
    with fl.Loader(pipeline, 1) as loader:
        assert rows(loader, pipeline, steps=1) == [1, 1]


def test_a_replacement_worker_does_not_read_a_memmap_that_was_replaced(tmp_path):
    pipeline = fl.source(memmap_at(tmp_path / "data", 1)).batch(2)
    with fl.Loader(pipeline, 1) as loader:
        assert rows(loader, pipeline, steps=1) == [1, 1]
        (tmp_path / "data").unlink()
        memmap_at(tmp_path / "data", 2)
        workers()[0].kill()
        with pytest.raises(fl.WorkerError, match="data has been replaced"):
            rows(loader, pipeline, steps=1)


def own_megabytes(process):
    """What a process holds that is not a file's, and so is not shared."""
    info = process.memory_info()
    return (info.rss - info.shared) / 1e6


@pytest.mark.parametrize("place", ["source", "closure", "dataset"])
def test_a_large_array_exists_once_for_all_workers(place, journal):
    megabytes, seen = (1024 if place == "source" else 256), journal()
    array = np.zeros((16, megabytes << 16), np.uint8)
    array[:, -1] = np.arange(16)

    class Dataset:
        def __init__(self, array):
            self.array = array

        def __len__(self):
            return 16

        def __getitem__(self, index):
            return self.array[index]

    def touch(row):
        return row[::4096].sum() + row[-1]

    def init(_):
        seen.note(os.getpid())

    start = {
        "source": fl.source(array),
        "closure": fl.source(range(16)).map(lambda n: array[n]),
        "dataset": fl.source(Dataset(array)),
    }[place]
    pipeline = start.map(touch).batch(1)
    with fl.Loader(pipeline, 2, worker_init=init) as loader:
        until(lambda: len(seen.read()) == 2)
        assert rows(loader, pipeline) == list(range(16))
        assert max(map(own_megabytes, workers())) < 150
        files = {os.stat(f"/proc/self/fd/{n}") for n in descriptors_named("memfd:")}
        assert megabytes <= sum(file.st_blocks for file in files) / 2048 < megabytes + 20


def descriptors_named(text):
    names = os.listdir("/proc/self/fd")
    return [name for name in names if text in os.path.realpath(f"/proc/self/fd/{name}")]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["strings", "dicts"])
def test_a_long_list_exists_once_for_all_workers(kind):
    if kind == "strings":
        items = list(map("images/{}.jpg".format, range(5_000_000)))
    else:
        items = [{"path": str(n), "label": n} for n in range(1_000_000)]
    pipeline = fl.source(items).shuffle().batch(5000)
    with fl.Loader(pipeline, 2) as loader:
        *_, (batch, _) = loader.iterate(pipeline.init(), steps=4)
        np.testing.assert_equal(batch, pipeline.step(pipeline.skip(pipeline.init(), 3))[0])
        assert max(map(own_megabytes, workers())) < 80 < own_megabytes(psutil.Process())


def sent(items):
    data = cloudpickle.dumps(SharedList(items))
    return pickle.loads(data), len(data)


@pytest.mark.parametrize("dtype", ["?", "u1", "q", ">i4", "e", "g", "D", "M8[s]", "U3", "i4,f8"])
def test_a_lists_small_arrays_arrive_as_they_were(dtype):
    grid = np.arange(6).reshape(2, 3).astype(dtype)
    arrays = [grid, grid.T, grid[:, ::2], grid[:0], grid[1, 2, ...], np.broadcast_to(grid, (2, 3))]
    copy, _ = sent(arrays)
    for number, array in enumerate(arrays):
        np.testing.assert_array_equal(copy[number], array, strict=True)
    assert copy[0].flags.carray


def test_what_a_lists_items_have_in_common_is_not_repeated():
    @dataclasses.dataclass
    class Vocabulary:
        words: list

    array, vocabulary = np.arange(100_000), Vocabulary(list(range(50_000)))
    copy, size = sent([{"array": array, "vocabulary": vocabulary, "n": n} for n in range(200)])
    assert size < 2 * array.nbytes
    for n in 0, 1, 199:
        assert (copy[n]["array"] == array).all()
        assert (copy[n]["vocabulary"], copy[n]["n"]) == (vocabulary, n)


def test_odd_arrays_in_a_list_stay_as_they_are():
    arrays = list(odd_arrays(3).values())
    for found, expected in zip(sent(arrays)[0], arrays, strict=True):
        assert np.array_equal(found, expected)
        assert found.dtype == expected.dtype


Misnamed = collections.namedtuple("Other", "n")


def test_a_list_may_hold_what_cannot_be_imported_by_its_name():
    copy, _ = sent([Misnamed(1), lambda: 2, len, Misnamed])
    assert (copy[0], copy[1](), copy[2], copy[3], len(copy)) == ((1,), 2, len, Misnamed, 4)


def test_a_subclass_of_list_keeps_its_own_indexing():
    class Doubling(list):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    assert sent(Doubling([1, 2]))[0][1] == 4


def test_a_stage_that_pickles_to_something_huge_is_named_in_a_warning(monkeypatch):
    monkeypatch.setattr(shipping, "_HUGE", 1 << 20)
    table = dict.fromkeys(range(400_000))
    pipeline = fl.source(range(4)).map(lambda n: table[n], name="look up").map(repr)
    with pytest.warns(UserWarning, match="stage 'look up' pickles to 2 MB") as caught:
        fl.Loader(pipeline, 1).close()
    assert [warning.filename for warning in caught] == [__file__]


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    bad = numbers(lambda n: lock and n)
    inner = fl.source(range(4)).map(lambda n: lock and n, name="deep")
    mixed = fl.mix({"a": fl.source(range(4)), "b": inner}, {"a": 1, "b": 1})
    for pipeline, name in (bad, "'work'"), (mixed, "'deep'"), (fl.source([lock]), "'source'"):
        with pytest.raises(fl.PipelineError, match=f"stage {name} cannot be sent.*lock.*cached_"):
            fl.Loader(pipeline, 2)
    with pytest.raises(fl.PipelineError, match="worker_init cannot be sent"):
        fl.Loader(numbers(abs), 1, worker_init=lambda _: lock)
    with fl.Loader(bad, 1, "thread") as loader:
        assert rows(loader, bad) == list(range(40))


@pytest.mark.parametrize("mode", ["rb", "r"])
def test_a_file_in_a_cached_property_is_opened_anew_by_each_worker(mode, tmp_path):
    (tmp_path / "digits").write_text("0123")

    class Digits:
        @functools.cached_property
        def file(self):
            return (tmp_path / "digits").open(mode)

        @functools.cached_property
        def opened_by(self):
            return os.getpid()

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return int(os.pread(self.file.fileno(), 1, index)), self.opened_by

    pipeline = fl.source(source := Digits()).batch(4)
    pipeline.step(pipeline.init())
    with source.file, fl.Loader(pipeline, 1) as loader:
        (digits, pids), _ = loader.step(pipeline.init())
    assert (digits.tolist(), set(pids)) == ([0, 1, 2, 3], {os.getpid()})  # The rest still travels.


def test_a_padded_batch_comes_back_as_the_packages_own_class():
    pipeline = fl.source(range(3)).map(abs).batch(4, "pad")
    with fl.Loader(pipeline, 1) as loader:
        assert type(loader.step(pipeline.init())[0]) is fl.Padded
