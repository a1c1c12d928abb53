"""Workers share one import of torch, and still draw their own numbers."""

import torch
from torchvision.transforms import v2

import functional_loader as fl
from tests.runtime.accidents import Journal, until


def private_megabytes():
    with open("/proc/self/smaps_rollup") as lines:
        return next(int(line.split()[1]) for line in lines if "Private_Dirty" in line) >> 10


def test_workers_share_torchvision_and_not_its_random_numbers(tmp_path):
    sizes, draws = Journal(tmp_path / "sizes"), Journal(tmp_path / "draws")

    def look(_):
        sizes.note(private_megabytes())
        draws.note(torch.randint(2**62, ()))

    pipeline = fl.source([torch.zeros(3, 8, 8)] * 4).map(v2.CenterCrop(4)).batch(4)
    with fl.Loader(pipeline, 2, worker_init=look) as loader:
        assert loader.step(pipeline.init())[0].shape == (4, 3, 4, 4)
        until(lambda: len(draws.read()) == 2)
    assert max(sizes.read()) < 60  # An import of its own takes several times as much.
    assert len(set(draws.read())) == 2
