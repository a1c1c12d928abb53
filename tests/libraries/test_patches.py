import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import xbatcher
import zarr

import functional_loader as fl
from functional_loader import sources
from functional_loader.torch import DataLoader

SIZE, STRIDE = {"time": 3, "lat": 4, "lon": 4}, {"time": 1, "lat": 2}

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:numpy.ndarray size")


def weather(times=None):
    times = pd.date_range("2020-01-01", periods=6, freq="6h") if times is None else times
    rng = np.random.default_rng(0)
    variables = {
        "heat": (("time", "lat", "lon"), rng.random((len(times), 8, 9))),
        "wind": (("level", "lon", "time", "lat"), rng.random((2, 9, len(times), 8))),
        "height": (("lat", "lon"), rng.random((8, 9))),
    }
    return xr.Dataset(variables, {"time": times, "lat": np.arange(8.0), "lon": 2 * np.arange(9)})


@pytest.mark.parametrize("kind", ["memory", "lazy", "dask", "zarr group", "netCDF4"])
def test_the_values_are_xbatchers(tmp_path, kind):
    made = weather()
    made.chunk(time=2, lat=4, lon=5).to_zarr(tmp_path / "a.zarr")
    made.to_netcdf(tmp_path / "a.nc", encoding={"heat": {"chunksizes": (2, 4, 5)}})
    data = {
        "memory": lambda: made,
        "lazy": lambda: xr.open_zarr(tmp_path / "a.zarr", chunks=None),
        "dask": lambda: xr.open_zarr(tmp_path / "a.zarr"),
        "zarr group": lambda: zarr.open_group(tmp_path / "a.zarr", mode="r"),
        "netCDF4": lambda: netCDF4.Dataset(tmp_path / "a.nc"),
    }[kind]()
    pipeline = fl.source(sources.Patches(data, SIZE, stride=STRIDE)).batch(24)
    with fl.Loader(
        pipeline, workers=int(kind in ("lazy", "netCDF4")), executor="process"
    ) as loader:
        batch, _ = loader.step(pipeline.init())
    rows = np.lexsort(batch["start"].T[::-1])
    theirs = xbatcher.BatchGenerator(made, SIZE, {"time": 2, "lat": 2})
    is_dated = isinstance(data, xr.Dataset)
    for row, patch in zip(rows, theirs, strict=True):
        for name in ["heat", "wind", "height", "lat", "lon", *["time"] * is_dated]:
            np.testing.assert_array_equal(batch[name][row], patch[name].transpose(*made[name].dims))


def test_patches_of_a_dated_data_set_reach_torchs_loader():
    patches = sources.Patches(
        weather().assign_coords(run=np.datetime64("2020", "ns"), by="a"), SIZE
    )
    batch = next(iter(DataLoader(fl.source(patches).batch(2), workers=0)))
    assert batch["heat"].shape == (2, 3, 4, 4) and batch["time"].shape == (2, 3)
    assert batch["run"].shape == (2,) and batch["by"] == ["a", "a"]


def test_an_h5py_group_and_a_variable_are_cut_by_position(tmp_path):
    made = weather()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("heat", data=made.heat.values, chunks=(3, 4, 9))
        file["half"] = made.heat.values / 2
        patch = sources.Patches(file, (3, 4))[-1]
    labelled = sources.Patches(made.heat, (3, 4))[-1]
    assert patch["heat"].tolist() == labelled["data"].tolist() == (2 * patch["half"]).tolist()
    assert labelled["lat"].tolist() == [4, 5, 6, 7] and len(labelled["lon"]) == 9


HOURS = np.array([0, 1, 2, 1440, 1441])
WITH_GAP = [
    np.datetime64("2020-01-01", "ns") + HOURS.astype("m8[h]"),
    xr.date_range("2020", periods=1442, freq="h", calendar="noleap")[HOURS],
    HOURS,
    -HOURS,
]


@pytest.mark.parametrize("times", WITH_GAP)
def test_no_window_or_patch_crosses_a_gap_in_time_unasked(times):
    data = xr.Dataset({"hour": ("time", HOURS)}, {"time": times})
    for make in (
        lambda **options: sources.TimeWindows(data, {"hour": [0, 1]}, **options),
        lambda **options: sources.Patches(data, {"time": 2}, stride=(1,), **options),
    ):
        with pytest.raises(fl.PipelineError, match=r'1 gap.*row 3.*gaps="split".*gaps="ignore"'):
            make()
        assert [w["hour"].tolist() for w in make(gaps="split")] == [[0, 1], [1, 2], [1440, 1441]]
        assert make(gaps="ignore")[2]["hour"].tolist() == [2, 1440]


def test_months_of_unequal_length_have_no_gap():
    months = weather(pd.date_range("2020", periods=14, freq="MS"))
    assert len(sources.TimeWindows(months[["heat"]], {"heat": [0, 1]})) == 13


@pytest.mark.parametrize(
    ("dim", "attributes", "is_time"),
    [
        ("time", {}, True),
        ("step", {"units": "days since 2000-01-01"}, True),
        ("step", {"axis": "T"}, True),
        ("level", {"units": "hPa"}, False),
    ],
)
def test_numbers_have_gaps_only_where_they_are_marked_as_times(dim, attributes, is_time):
    data = xr.Dataset({"x": (dim, np.arange(5))}, {dim: (dim, [0, 1, 2, 9, 10], attributes)})
    if is_time:
        with pytest.raises(fl.PipelineError, match="1 gap"):
            sources.Patches(data, {dim: 2})
    else:
        assert len(sources.Patches(data, {dim: 2})) == 2
