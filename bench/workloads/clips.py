"""16 frames at stride 4 from a random place in 10 s of 640 × 360 H.264, at 224 × 224, 4 a batch."""

from functools import partial
from pathlib import Path

from bench.contenders import CORES, Contender, ours, torch_loader, touch, use_own_pyav

FRAMES, STRIDE, SIZE, BATCH = 16, 4, 224, 4
UNIT = "clips"
consume = touch


def paths(data, count=64):
    return sorted(map(str, Path(data["clips"]).glob("*.mp4")))[:count]


def random_clips(data, count=64):
    import functional_loader as fl
    from functional_loader.video import RandomClip

    use_own_pyav()
    clip = RandomClip(FRAMES, STRIDE, size=SIZE)
    return ours(fl.source(paths(data, count)).shuffle().random_map(clip).batch(BATCH, "wrap"))


class TorchClips:
    """torchcodec at its fastest: one thread, and resizing in the decoder."""

    def __init__(self, paths, seek_mode):
        self.paths, self.seek_mode = paths, seek_mode

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import torch
        from torchcodec.decoders import VideoDecoder
        from torchcodec.transforms import Resize

        options = {"seek_mode": self.seek_mode, "transforms": [Resize((SIZE, SIZE))]}
        decoder = VideoDecoder(self.paths[index], num_ffmpeg_threads=1, **options)
        span = (FRAMES - 1) * STRIDE + 1
        start = int(torch.randint(len(decoder) - span + 1, ()))
        return decoder.get_frames_in_range(start, start + span, STRIDE).data


def with_torch(data, seek_mode):
    return torch_loader(TorchClips(paths(data), seek_mode), BATCH, CORES)


CONTENDERS = [
    Contender("functional_loader", "ours", random_clips),
    Contender("functional_loader, every file new", "ours", partial(random_clips, count=None)),
    Contender("torch, torchcodec", "peer", partial(with_torch, seek_mode="exact")),
    Contender(
        "torch, torchcodec, approximate", "peer", partial(with_torch, seek_mode="approximate")
    ),
]
