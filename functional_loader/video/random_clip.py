"""`RandomClip`, the transform for training. It is frozen, picklable and safe for threads."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_loader._media.encoded import as_encoded
from functional_loader._media.frames import Video, open_video
from functional_loader._media.pixels import View
from functional_loader._util.arguments import (
    amount,
    check_fields,
    count,
    optional,
    refusal,
    shares,
    switch,
)
from functional_loader._util.tensors import Array
from functional_loader.images.crops import Resize, as_resize
from functional_loader.images.geometry import draw_box
from functional_loader.images.stored import Box


@dataclasses.dataclass(frozen=True)
class RandomClip:
    """Takes evenly spaced frames from a random place in a video, for `random_map`.

    A video that is too short gives its frames from the first, and then repeats its last.

    Args:
        frames: The number of frames in the clip.
        stride: The distance from one to the next.
        fps: If given, that distance is `stride / fps` seconds, whatever the video's own rate.
        size: The side, or the `(height, width)`, to which frames are stretched, or an
            `images.Resize`.
        scale: If given, one box is cut from all frames, as `images.RandomResizedCrop` draws it.
            These are the least and the greatest share of the area in it. It needs `size`.
        flip: Whether to mirror half of the clips, left to right.
    """

    frames: int
    stride: int = 1
    _: dataclasses.KW_ONLY
    fps: float | None = None
    size: int | tuple[int, int] | Resize | None = None
    scale: tuple[float, float] | None = None
    flip: bool = False

    def __post_init__(self) -> None:
        check_fields(self, frames=count, stride=count, fps=optional(amount), flip=switch)
        check_fields(self, scale=optional(shares))
        as_resize("RandomClip", self.size)
        if self.scale and not self.size:
            raise refusal("RandomClip's size", None, "given along with scale")

    def __call__(self, data: Any, rng: "np.random.Generator") -> NDArray[np.uint8]:
        """Takes what `decode` takes, and returns RGB uint8, time × height × width × 3."""
        video = open_video(as_encoded(data))
        numbers, box = self._draw_frames(video, rng), self._draw_box(video, rng)
        flip = self.flip and rng.random() < 0.5
        return video.read(numbers, View(as_resize("RandomClip", self.size), box, flip))

    def _draw_frames(self, video: Video, rng: "np.random.Generator") -> Array:
        offsets, last = np.arange(self.frames) * self.stride, len(video) - 1
        if self.fps is None:
            start = int(rng.random() * (max(0, last - int(offsets[-1])) + 1))
            return (start + offsets).clip(max=last)
        latest = int(video.nearest(video.time(last) - offsets[-1] / self.fps))
        return video.nearest(video.time(int(rng.random() * (latest + 1))) + offsets / self.fps)

    def _draw_box(self, video: Video, rng: "np.random.Generator") -> Box | None:
        if self.scale is None:
            return None
        # The box's shape is drawn as a player would show it, where pixels need not be square.
        ratio = 3 / 4 / video.pixel_aspect, 4 / 3 / video.pixel_aspect
        return draw_box(video.size, self.scale, ratio, rng)
