"""What a crop decides, apart from any pixels: one decision cuts an image, a mask and boxes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from functional_loader._util.arguments import is_integer, is_pair, refusal
from functional_loader.images.stored import MAX_PIXELS, Box, Size, Window

INTERPOLATIONS = ("bilinear", "bicubic", "nearest")

# The decoder's scaling is a cruder filter, so this many of its pixels are left to each of the
# result's. With 2, photographs err by up to 0.9 grey levels, and noise or small print by over 2.
_HEADROOM = 4


class Cut(NamedTuple):
    """A box that is resized to `size`, perhaps mirrored, and then centred in `frame`, if given."""

    box: Box
    size: Size
    flip: bool = False
    interpolation: str = "bilinear"
    frame: Size | None = None

    @property
    def steps(self) -> tuple[float, float]:
        """The image's pixels to one of the result, across and down."""
        left, top, right, bottom = self.box
        return (right - left) / self.size[0], (bottom - top) / self.size[1]

    @property
    def shrink(self) -> int:
        """How many times smaller the image may be decoded."""
        return next((n for n in (8, 4, 2) if min(self.steps) >= n * _HEADROOM), 1)

    def nearest(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """The cut of an array of any type and channels, with no value blended. Not yet framed."""
        x, y = (
            (start + (np.arange(count) + 0.5) * step).astype(np.intp)
            for start, count, step in zip(self.box[:2], self.size, self.steps, strict=True)
        )
        return pixels.take(y, 0).take(x[::-1] if self.flip else x, 1)

    def framed(self, pixels: NDArray[Any], fill: int = 0) -> NDArray[Any]:
        across, down = self._gaps
        if not across and not down:
            return pixels
        border = [(gap // 2, gap - gap // 2) for gap in (down, across, 0)]
        return np.pad(pixels, border[: pixels.ndim], constant_values=fill)

    def moved(self, boxes: NDArray[Any]) -> NDArray[np.float32]:
        """Rows of left, top, right and bottom, where they lie in the result, and clipped to it."""
        corners = ((boxes.reshape(-1, 2, 2) - self.box[:2]) / self.steps).clip(0, self.size)
        if self.flip:
            corners[..., 0] = self.size[0] - corners[:, ::-1, 0]
        corners += [gap // 2 for gap in self._gaps]
        return np.asarray(corners, np.float32).reshape(-1, 4)

    @property
    def _gaps(self) -> Size:
        width, height = self.frame or self.size
        return width - self.size[0], height - self.size[1]


def window_of(cuts: Sequence[Cut], size: Size, shrink: int) -> Window:
    """The pixels that the cuts' filters reach, in an image of `size` that is decoded smaller."""
    starts, stops = [], []
    for axis in 0, 1:
        edges = []
        for cut in cuts:
            reach = max(cut.steps[axis], shrink) * (2 if cut.interpolation == "bicubic" else 1)
            edges += [cut.box[axis] - reach, cut.box[axis + 2] + reach]
        starts.append(math.floor(max(0, min(edges)) / shrink))
        stops.append(math.ceil(min(size[axis], max(edges)) / shrink))
    return starts[0], starts[1], stops[0], stops[1]


# JOINED: Random boxes, distributed as those of torchvision's `RandomResizedCrop`.


_TRIES = 10


def draw_box(
    size: Size, scale: tuple[float, float], ratio: tuple[float, float], rng: "np.random.Generator"
) -> Box:
    """A box with a share of the area from `scale`, and a width over height from `ratio`."""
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


def optional_size(who: str, size: Any) -> Size | None:
    """The width and height that the `size=` of `who` asks for, if it asks for any."""
    return None if size is None else width_height(sides(f"{who}'s size", size))
