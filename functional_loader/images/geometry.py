"""Where a transform cuts, apart from any pixels.

A transform decides on one `Cut`, which is then applied alike to an image, to every frame of a clip,
and to their masks, boxes and key points.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from functional_loader._util.arguments import is_integer, is_pair, refusal
from functional_loader.images.stored import MAX_PIXELS, Box, Colour, Size, Window

INTERPOLATIONS = ("bilinear", "bicubic", "nearest")

# The decoder's scaling is a cruder filter, so this many of its pixels are left to each of the
# result's. With 2, photographs err by up to 0.9 grey levels, and noise or small print by over 2.
_HEADROOM = 4
_TRIES = 10  # Draws of a random box, as in torchvision.


class Cut(NamedTuple):
    """A box that is resized to `size`, perhaps mirrored, and then centred in `frame`, if given.

    `fill` is the colour of the border within the frame.
    """

    box: Box
    size: Size
    flip: bool = False
    interpolation: str = "bilinear"
    frame: Size | None = None
    fill: Colour = (0, 0, 0)

    @property
    def steps(self) -> tuple[float, float]:
        """The image's pixels to one of the result, across and down."""
        left, top, right, bottom = self.box
        return (right - left) / self.size[0], (bottom - top) / self.size[1]

    @property
    def shrink(self) -> int:
        """How many times smaller the image may be decoded."""
        return next((n for n in (8, 4, 2) if min(self.steps) >= n * _HEADROOM), 1)

    @property
    def corner(self) -> Size:
        """The left and the top of the resized box within the frame."""
        width, height = self.frame or self.size
        return (width - self.size[0]) // 2, (height - self.size[1]) // 2

    def nearest(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """The cut of an array of any type and channels, with no value blended. Not yet framed."""
        x, y = (
            (start + (np.arange(count) + 0.5) * step).astype(np.intp)
            for start, count, step in zip(self.box[:2], self.size, self.steps, strict=True)
        )
        return pixels.take(y, 0).take(x[::-1] if self.flip else x, 1)

    def framed(self, pixels: NDArray[Any], fill: Any = None) -> NDArray[Any]:
        """The resized box within its border, whose value is `fill`, or else the cut's colour."""
        if self.frame is None or self.frame == self.size:
            return pixels
        (left, top), (width, height) = self.corner, self.frame
        framed = np.empty((height, width, *pixels.shape[2:]), pixels.dtype)
        framed[:] = self.fill if fill is None else fill
        framed[top : top + self.size[1], left : left + self.size[0]] = pixels
        return framed

    def moved_points(self, points: NDArray[Any]) -> tuple[NDArray[Any], Any]:
        """Where points, as x and y on the last axis, lie in the result, and which are within it."""
        moved = (points - self.box[:2]) / self.steps
        is_within = ((points >= self.box[:2]) & (points <= self.box[2:])).all(axis=-1)
        if self.flip:
            moved[..., 0] = self.size[0] - moved[..., 0]
        return moved + self.corner, is_within

    def moved_boxes(self, boxes: NDArray[Any]) -> NDArray[np.float32]:
        """Rows of left, top, right and bottom, where they lie in the result, and clipped to it."""
        corners, _ = self.moved_points(boxes.reshape(-1, 2, 2))
        corners = corners.clip(self.corner, np.add(self.corner, self.size))
        # A flip has swapped left and right.
        return np.sort(corners, axis=1).astype(np.float32).reshape(-1, 4)


def fitted(box: Box, frame: Size, fit: str, pixel_aspect: float = 1.0) -> Cut:
    """The cut that brings `box` into `frame`: by "pad", "cover" or "stretch".

    `pixel_aspect` is the width of one of the image's pixels over its height.
    """
    left, top, right, bottom = box
    across, down = frame[0] / ((right - left) * pixel_aspect), frame[1] / (bottom - top)
    if fit == "pad":
        scale = min(across, down)
        size = max(1, round(frame[0] * scale / across)), max(1, round(frame[1] * scale / down))
        return Cut(box, size, frame=frame)
    if fit == "cover":
        scale = max(across, down)
        x, y = (right - left) * (1 - across / scale) / 2, (bottom - top) * (1 - down / scale) / 2
        return Cut((left + x, top + y, right - x, bottom - y), frame)
    return Cut(box, frame)


def window_of(cuts: Sequence[Cut], size: Size, shrink: int) -> Window:
    """The pixels that the cuts' filters reach, in an image of `size` that is decoded smaller."""
    left = top = math.inf
    right = bottom = -math.inf
    for cut in cuts:
        radius = 2 if cut.interpolation == "bicubic" else 1
        box, (across, down) = cut.box, cut.steps
        x, y = max(across, shrink) * radius, max(down, shrink) * radius
        left, right = min(left, box[0] - x), max(right, box[2] + x)
        top, bottom = min(top, box[1] - y), max(bottom, box[3] + y)
    return (
        math.floor(max(0, left) / shrink),
        math.floor(max(0, top) / shrink),
        math.ceil(min(size[0], right) / shrink),
        math.ceil(min(size[1], bottom) / shrink),
    )


def draw_box(
    size: Size, scale: tuple[float, float], ratio: tuple[float, float], rng: "np.random.Generator"
) -> Box:
    """A random box, distributed as those of torchvision's `RandomResizedCrop`.

    It covers a share of the area from `scale`, and its width over its height is from `ratio`.
    """
    (width, height), (smallest, largest), (narrowest, widest) = size, scale, ratio
    for _ in range(_TRIES):
        share, shape, x, y = rng.random(4).tolist()
        area = width * height * (smallest + share * (largest - smallest))
        aspect = narrowest * (widest / narrowest) ** shape  # Uniform in its logarithm.
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left, top = int(x * (width - w + 1)), int(y * (height - h + 1))
            return left, top, left + w, top + h
    # No draw fitted: take the largest central box with an allowed ratio.
    w = max(1, min(width, round(height * widest)))
    h = max(1, min(height, round(width / narrowest)))
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h


def sides(what: str, value: Any) -> int | tuple[int, int]:
    """Checks a `size=` argument, which is one side or `(height, width)`."""
    size: int | tuple[int, int]
    if is_integer(value):
        size = int(value)
    elif is_pair(value) and all(map(is_integer, value)):
        size = int(value[0]), int(value[1])
    else:
        raise refusal(what, value, "a positive integer, or a pair (height, width) of them")
    if math.prod(width_height(size)) > MAX_PIXELS:
        raise refusal(what, value, f"at most {MAX_PIXELS:,} pixels in all")
    return size


def width_height(size: int | tuple[int, int]) -> Size:
    return (size, size) if isinstance(size, int) else (size[1], size[0])
