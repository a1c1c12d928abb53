"""Shuffled frames of a LeRobot v3 set: two 640 × 480 AV1 cameras and 50 actions, 8 a batch.

A key frame takes about 30 kB. The larger they are, the more all contenders just wait for dav1d.
"""

from functools import partial

from bench.contenders import CORES, Contender, ours, torch_loader, touch, use_own_pyav
from bench.media_data import CAMERAS

ACTIONS, BATCH = 50, 8
UNIT = "samples"
FILES = ["robots"]


def consume(batch):
    return [touch(batch[camera]) for camera in CAMERAS][-1]


def from_folder(data):
    import functional_loader as fl
    from functional_loader.sources import LeRobot

    use_own_pyav()
    frames = LeRobot(data["robots"], {"action": range(ACTIONS)})
    return ours(fl.source(frames).shuffle().batch(BATCH, "wrap"))


def with_lerobot(data, **options):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    windows = {"action": [step / 30 for step in range(ACTIONS)]}
    dataset = LeRobotDataset("bench/robots", data["robots"], delta_timestamps=windows, **options)
    return torch_loader(dataset, BATCH, CORES)


CONTENDERS = [
    Contender("functional_loader", "ours", from_folder),
    Contender("torch, LeRobot", "peer", with_lerobot),
    Contender("torch, LeRobot, uint8", "peer", partial(with_lerobot, return_uint8=True)),
]
