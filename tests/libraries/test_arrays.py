import io
import os

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import torch
import xarray as xr
import zarr

import functional_loader as fl
from functional_loader import sources
from tests.sources.checks import plain

VALUES = np.arange(60, dtype=np.float32).reshape(20, 3) / 2
KINDS = ["h5py", "zarr", "sharded zarr", "netCDF", "xarray over zarr", "dask"]

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:numpy.ndarray size")


@pytest.fixture
def opened(request, tmp_path):
    """`VALUES` in chunks of 4 rows. xarray's are packed into integers."""
    kind, path = request.param, tmp_path / "data"
    if kind == "h5py":
        with h5py.File(path, "w") as file:
            yield file.create_dataset("x", data=VALUES.astype(">f4"), chunks=(4, 2), compression=1)
    elif kind.endswith("zarr") and "xarray" not in kind:
        shards = (8, 3) if "sharded" in kind else None
        yield zarr.create_array(path, data=VALUES, chunks=(4, 3), shards=shards)
    else:
        made = xr.Dataset({"x": (("time", "y"), VALUES)}, {"time": 10 * np.arange(20)})
        packing = {"dtype": "int16", "scale_factor": np.float32(0.5), "_FillValue": -1}
        if kind == "xarray over zarr":
            made.to_zarr(path, encoding={"x": {**packing, "chunks": (4, 3)}})
        else:
            made.to_netcdf(path, encoding={"x": {**packing, "chunksizes": (4, 3)}})
        engine = "zarr" if "zarr" in kind else "netcdf4"
        with xr.open_dataset(path, engine=engine, chunks={} if kind == "dask" else None) as data:
            yield data["x"]


class InChunks:
    blocks = 4

    def __len__(self):
        return len(VALUES)

    def __getitem__(self, index):
        return VALUES[index]


def epoch(pipeline, **options):
    with fl.Loader(pipeline, **(options or {"workers": 0})) as loader:
        return [plain(batch) for batch, _ in loader.iterate(pipeline.init(seed=1), epochs=1)]


@pytest.mark.parametrize("opened", KINDS, indirect=True)
def test_chunks_are_blocks_here_and_on_workers(opened):
    expected = epoch(fl.source(InChunks()).shuffle(blocks=2).batch(6))
    shuffled = fl.source(opened).shuffle(blocks=2)
    assert epoch(shuffled.batch(6)) == epoch(shuffled.map(np.asarray).batch(6)) == expected
    assert epoch(shuffled.batch(6), workers=1, executor="process") == expected
    assert epoch(fl.source(opened)[[7, 2, 7]].batch(3)) == [VALUES[[7, 2, 7]].tolist()]
    assert shuffled.batch(6).step(shuffled.init())[0].dtype.isnative


@pytest.mark.parametrize("opened", KINDS, indirect=True)
def test_time_windows_are_those_of_the_same_array_in_memory(opened):
    def windows(values):
        return sources.TimeWindows(
            {"x": values, "n": np.arange(20)}, {"x": [-1, 2]}, [9, 11], "pad"
        )

    assert windows(opened).blocks == 4 and type(windows(opened)[3]["x"]) is np.ndarray
    assert epoch(fl.source(windows(opened)).batch(6)) == epoch(fl.source(windows(VALUES)).batch(6))


@pytest.mark.parametrize("opened", ["h5py"], indirect=True)
def test_a_chunk_is_read_once_an_epoch(opened, monkeypatch):
    pipeline = fl.source(opened).shuffle(blocks=2).batch(3)
    pipeline.init()  # The first state's checksum reads a few records.
    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *a: reads.append(a[1]) or read(*a))
    epoch(pipeline)
    assert sorted(rows.start for (rows,) in reads) == [0, 4, 8, 12, 16]


@pytest.mark.parametrize("opened", ["h5py", "zarr", "netCDF"], indirect=True)
def test_an_array_inside_a_torch_data_set_reaches_workers(opened):
    class Rows(torch.utils.data.Dataset):
        def __init__(self, array):
            self.array, self.file = array, getattr(array, "file", None)

        def __len__(self):
            return 20

        def __getitem__(self, index):
            return np.asarray(self.array[index], np.float32)

    found = epoch(fl.source(Rows(opened)).batch(20), workers=1, executor="process")
    assert found == [VALUES.tolist()]


@pytest.mark.parametrize("opened", ["netCDF"], indirect=True)
def test_xarray_records_keep_their_labels_and_a_data_set_is_its_variables(opened):
    assert epoch(fl.source(opened)[:3].map(lambda row: int(row.time)).batch(3)) == [[0, 10, 20]]
    data = xr.Dataset({"x": opened, "turned": opened.T, "first": opened[:, 0]})
    expected = {"x": VALUES.tolist(), "turned": VALUES.tolist(), "first": VALUES[:, 0].tolist()}
    assert epoch(fl.source(data).batch(20)) == [expected]
    with pytest.raises(fl.PipelineError, match=r"along 'time', which \['map'\].*data\[\['x'"):
        fl.source(data.assign(map=("y", [1, 2, 3])))


def test_a_group_is_columns_and_a_state_moves_to_the_same_values_in_memory(tmp_path):
    columns = {"name": [b"a", b"bc", b""], "x": np.arange(3)}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(columns)
        on_disk, in_memory = (fl.source(data).shuffle().batch(3) for data in (file, columns))
        assert plain(on_disk.step(in_memory.init())[0]) == plain(in_memory.step(on_disk.init())[0])


def test_what_would_go_wrong_is_said(tmp_path):
    with h5py.File(io.BytesIO(), "w") as file:
        data = file.create_dataset("x", data=VALUES)
        with pytest.raises(fl.PipelineError, match=r'no path that a worker.*executor="thread"'):
            epoch(fl.source(data), workers=1, executor="process")
        with pytest.raises(fl.PipelineError, match="no dimensions"):
            fl.source(file.create_dataset("one", data=1))
    with pytest.raises(fl.PipelineError, match="closed"):
        fl.source(data)


def packed_file(path, **encoding):
    """`VALUES` with one missing, as xarray writes them to a netCDF file or a zarr folder."""
    values = np.where(VALUES == 1, np.nan, VALUES)
    made = xr.Dataset({"x": (("time", "y"), values)})
    if path.suffix == ".nc":
        made.to_netcdf(path, encoding={"x": encoding})
    else:
        made.to_zarr(path, encoding={"x": encoding}, zarr_format=int(path.suffix[-1]))
    return values


def open_with(library, path):
    return {"h5py": h5py.File, "netCDF4": netCDF4.Dataset, "zarr": zarr.open}[library](path)["x"]


READERS = [("h5py", "a.nc"), ("netCDF4", "a.nc"), ("zarr", "a.zarr2"), ("zarr", "a.zarr3")]


@pytest.mark.parametrize(("library", "name"), READERS)
def test_missing_floats_are_nan_here_and_on_workers(tmp_path, library, name):
    values = packed_file(tmp_path / name, _FillValue=np.float32(1e20))
    array = open_with(library, tmp_path / name)
    pipeline = fl.source(array).batch(20)
    np.testing.assert_array_equal(epoch(pipeline), [values])
    np.testing.assert_array_equal(epoch(pipeline, workers=1, executor="process"), [values])
    assert sources.ChunkedArray(array, unpack=False)[0][2] == np.float32(1e20)


@pytest.mark.parametrize(("library", "name"), READERS)
def test_packed_integers_are_unpacked_or_refused(tmp_path, library, name):
    values = packed_file(tmp_path / name, dtype="i2", scale_factor=0.5, add_offset=9, _FillValue=99)
    array = open_with(library, tmp_path / name)
    np.testing.assert_array_equal(list(sources.ChunkedArray(array, unpack=True)), values)
    if library == "netCDF4":  # It unpacks by itself.
        np.testing.assert_array_equal(epoch(fl.source(array).batch(20)), [values])
    else:
        with pytest.raises(fl.PipelineError, match=r"scale_factor.*ChunkedArray\(array, unpack="):
            fl.source({"x": array})
        assert sources.ChunkedArray(array, unpack=False)[0].tolist() == [-18, -17, 99]


@pytest.mark.parametrize("fill", [None, 7])
def test_missing_integers_of_netcdf_are_refused_until_unpack_settles_it(tmp_path, fill):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 2)
        file.createVariable("x", "i2", "time", fill_value=fill)[0] = 5
    array = netCDF4.Dataset(tmp_path / "a.nc")["x"]
    with pytest.raises(fl.LoaderError, match="unpack=True"):
        epoch(fl.source(array).batch(2))
    np.testing.assert_array_equal(list(sources.ChunkedArray(array, unpack=True)), [5, np.nan])
    assert list(sources.ChunkedArray(array, unpack=False)) == [5, fill or -32767]


def test_workers_have_the_filters_of_hdf5plugin_wherever_the_file_is_opened(tmp_path):
    path, values = tmp_path / "a.h5", np.zeros((4, 256), np.int32)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **hdf5plugin.Blosc())
    opened_there = fl.source(range(4)).map(lambda row: h5py.File(path)["x"][row])
    for rows in (fl.source(h5py.File(path)["x"]), opened_there):
        assert epoch(rows.batch(4), workers=1, executor="process") == [values.tolist()]


@pytest.mark.parametrize("opened", ["zarr", "sharded zarr"], indirect=True)
def test_a_zarr_chunk_written_during_the_run_is_an_error(opened):
    source = sources.ChunkedArray(opened)
    source[0]
    opened[9] = -1
    assert source[0].tolist() == VALUES[0].tolist()
    with pytest.raises(fl.SourceError, match="has changed since"):
        source[10]


@pytest.mark.parametrize("library", [h5py.File, netCDF4.Dataset, xr.open_dataset])
def test_a_file_written_during_the_run_is_an_error(tmp_path, library):
    packed_file(tmp_path / "a.nc")
    source = sources.ChunkedArray(library(tmp_path / "a.nc")["x"])
    source[0]
    with (tmp_path / "a.nc").open("ab") as file:
        file.write(b"more")
    with pytest.raises(fl.SourceError, match="has changed since"):
        source[1]


def in_lanes(source):
    return fl.source(source).shuffle(lanes=2)


def mixed_in_blocks(source):
    parts = dict.fromkeys("ab", fl.source(source))
    return fl.mix(parts, {"a": 1, "b": 1}, length=200).shuffle(blocks=2)


def windows_in_lanes(source):
    windows = in_lanes(sources.TimeWindows({"a": source}, {"a": [-1, 0, 1]}))
    return windows.map(lambda window: window["a"][0])


PART = [2931636860271738, 0, 6, 0]


@pytest.mark.parametrize(
    ("make", "carry", "fingerprint", "following"),
    [
        (in_lanes, {}, 2931636873916319, [30, 136, 394, 2]),
        (windows_in_lanes, {}, 1972028437098399, [30, 136, 394, 2]),
        (
            mixed_in_blocks,
            {"/a": PART, "/b": PART, "mix": [12]},
            4248962712530421,
            [158, 372, 246, 96],
        ),
    ],
)
def test_a_state_from_before_netcdf_had_blocks_goes_on(
    make, carry, fingerprint, following, tmp_path
):
    """Release 0.2 wrote these states, and gave these records after them. Never change one."""
    place = {"format": 1, "seed": 1, "epoch": 0, "cursor": 12}
    state = fl.State.from_dict({**place, "carry": carry, "fingerprint": fingerprint})
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as data:
        data.createDimension("t", 240)
        data.createDimension("x", 2)
        variable = data.createVariable("a", "f4", ("t", "x"), zlib=True, chunksizes=(10, 2))
        variable[:] = np.arange(480).reshape(240, 2)
    with netCDF4.Dataset(tmp_path / "a.nc") as data:
        pipeline = make(data["a"]).batch(4, "drop")
        for start in state, pipeline.adopt(state):
            batch, after = pipeline.step(start)
            assert batch[:, 0].tolist() == following
            assert "unchunked" in repr(after)
        assert "unchunked" not in repr(pipeline.init(1))
        with fl.Loader(pipeline, 1) as loader:
            found = [batch.tolist() for batch, _ in loader.iterate(state, steps=8)]
        assert found == [batch.tolist() for batch, _ in pipeline.iterate(state, steps=8)]


def test_another_machine_may_have_its_own_copy_of_an_hdf5_file(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [4, 5]
    source = sources.ChunkedArray(h5py.File(tmp_path / "a.h5")["x"])
    os.utime(tmp_path / "a.h5", (2000, 2000))
    with pytest.raises(fl.SourceError, match="has changed since"):
        source[1]
    monkeypatch.setattr("socket.gethostname", lambda: "another node")
    assert source[1] == 5


@pytest.mark.parametrize(
    ("stored", "attributes", "values"),
    [
        (np.uint8([241, 3]), {"missing_value": -9999}, [241, 3]),
        (np.uint8([0, 255]), {"missing_value": [1e20, 0.5, 255]}, [0, np.nan]),
        (np.int8([-1, -128]), {"missing_value": [255, -128], "_Unsigned": "true"}, [np.nan] * 2),
        (np.int8([-1, 3]), {"missing_value": 255}, [-1, 3]),
    ],
)
def test_a_mark_that_the_integers_cannot_hold_hides_no_value(tmp_path, stored, attributes, values):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", data=stored)
        array.attrs.update(attributes)
        np.testing.assert_array_equal(list(sources.ChunkedArray(array, unpack=True)), values)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_unpacked_values_have_the_type_of_their_factors_as_in_xarray(tmp_path, kind):
    path = tmp_path / "a.nc"
    packed_file(path, dtype="i2", scale_factor=kind(0.1), add_offset=kind(9), _FillValue=99)
    ours = sources.ChunkedArray(h5py.File(path)["x"], unpack=True)[1]
    with xr.open_dataset(path) as theirs:
        np.testing.assert_array_equal(ours, theirs["x"][1].values, strict=True)
