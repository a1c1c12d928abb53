"""Patches of 4 × 32 × 32 from two variables and a map, in zarr chunks of 16 × 128 × 128."""

from functools import partial

import numpy as np

from bench.contenders import CORES, Contender, ours, torch_loader, touch

SIZE, STRIDE = {"time": 4, "lat": 32, "lon": 32}, {"time": 2, "lat": 16, "lon": 16}
BATCH = 64
UNIT = "patches"
FILES = ["patches"]


def write(path, steps=256):
    import xarray as xr

    rng, dims = np.random.default_rng(0), tuple(SIZE)
    shape = steps, 256, 512
    fields = {name: (dims, rng.standard_normal(shape, np.float32).round(1)) for name in "tu"}
    fields["height"] = dims[1:], rng.random(shape[1:], np.float32)
    coordinates = {dim: np.arange(length) for dim, length in zip(dims, shape, strict=True)}
    encoding = {name: {"chunks": (16, 128, 128)} for name in "tu"}
    xr.Dataset(fields, coordinates).to_zarr(path, encoding=encoding, consolidated=False)
    return path


def opened(data):
    """Without dask, which would only slow both loaders."""
    import xarray as xr

    return xr.open_zarr(data["patches"], chunks=None, consolidated=False)


def consume(batch):
    return touch(batch["t"])


def with_ours(data):
    import functional_loader as fl
    from functional_loader.sources import Patches

    patches = Patches(opened(data), SIZE, stride=STRIDE)
    return ours(fl.source(patches).shuffle(blocks=8).batch(BATCH))


class Batcher:
    def __init__(self, data):
        import xbatcher

        overlap = {dim: SIZE[dim] - STRIDE[dim] for dim in SIZE}
        self.patches = xbatcher.BatchGenerator(opened(data), SIZE, overlap)

    def __len__(self):
        return len(self.patches)

    def __getitem__(self, index):
        return {name: each.values.copy() for name, each in self.patches[index].variables.items()}


def with_xbatcher(data, workers):
    # zarr's event loop does not survive a fork.
    options = {"multiprocessing_context": "forkserver"} if workers else {}
    return torch_loader(Batcher(data), BATCH, workers, **options)


CONTENDERS = [
    Contender("functional_loader, blocks=8", "ours", with_ours),
    Contender("xbatcher, torch inline", "peer", partial(with_xbatcher, workers=0)),
    Contender("xbatcher, torch workers", "peer", partial(with_xbatcher, workers=CORES)),
]
