"""The crops for training and evaluation. Each is frozen, picklable and safe to share by threads."""

import dataclasses
import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_loader.errors import PipelineError
from functional_loader.images.decoding import Upright
from functional_loader.images.stored import MAX_PIXELS, Box, Size

_TRIES = 10


@dataclasses.dataclass(frozen=True)
class RandomResizedCrop:
    """Cuts a random box from an image and resizes it, for `random_map`.

    Boxes are distributed as torchvision's are. Give it encoded bytes where you can: a JPEG is
    then decoded only as far as the box.

    Args:
        size: The result's side, or its `(height, width)`.
        scale: The least and the greatest share of the image's area in the box.
        ratio: The least and the greatest width of the box over its height.
        flip: Whether to mirror half of the results, left to right.
        exif: Whether to turn the image upright first, as its EXIF orientation says.

    Examples:
        >>> crop = RandomResizedCrop(32, flip=True)
        >>> crop(np.zeros((60, 80), np.uint8), np.random.default_rng(0)).shape
        (32, 32, 3)
    """

    size: int | tuple[int, int]
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: bool = False
    exif: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        _settle_size(self)
        _settle_range(self, "scale", 1.0, "0 < low <= high <= 1, such as (0.08, 1)")
        _settle_range(self, "ratio", math.inf, "0 < low <= high, such as (3 / 4, 4 / 3)")
        _settle_switch(self, "flip")
        _settle_switch(self, "exif")

    def __call__(self, image: Any, rng: "np.random.Generator") -> NDArray[np.uint8]:
        """Takes what `decode` takes, and returns RGB uint8, height × width × 3."""
        upright = Upright(image, self.exif)
        box = self._draw_box(*upright.size, rng)
        flip = self.flip and rng.random() < 0.5
        return upright.resized(box, _width_height(self.size), flip=flip)

    def _draw_box(self, width: int, height: int, rng: "np.random.Generator") -> Box:
        (smallest, largest), (narrowest, widest) = self.scale, self.ratio
        for _ in range(_TRIES):
            share, shape, x, y = rng.random(4).tolist()
            area = width * height * (smallest + share * (largest - smallest))
            ratio = narrowest * (widest / narrowest) ** shape  # Uniform in its logarithm.
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= width and 0 < h <= height:
                left, top = int(x * (width - w + 1)), int(y * (height - h + 1))
                return left, top, left + w, top + h
        # No draw fitted: take the largest central box with an allowed ratio.
        w = max(1, min(width, round(height * widest)))
        h = max(1, min(height, round(width / narrowest)))
        left, top = (width - w) // 2, (height - h) // 2
        return left, top, left + w, top + h


@dataclasses.dataclass(frozen=True)
class CenterCrop:
    """Cuts the middle from an image, for `map`. An image that is too small gets a black border.

    Args:
        size: The result's side, or its `(height, width)`.
        resize: If given, the image's shorter side is first brought to this length.
        exif: Whether to turn the image upright first, as its EXIF orientation says.

    Examples:
        >>> CenterCrop(224, resize=256)(np.zeros((375, 500, 3), np.uint8)).shape
        (224, 224, 3)
    """

    size: int | tuple[int, int]
    resize: int | None = None
    exif: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        _settle_size(self)
        _settle_switch(self, "exif")
        if self.resize is not None:
            shorter = min(_width_height(self.size))
            if not _is_length(self.resize) or self.resize < shorter:
                raise _refusal(self, "resize", f"None or an integer of at least size, {shorter}")
            object.__setattr__(self, "resize", int(self.resize))

    def __call__(self, image: Any) -> NDArray[np.uint8]:
        """Takes what `decode` takes, and returns RGB uint8, height × width × 3."""
        upright = Upright(image, self.exif)
        width, height = _width_height(self.size)
        left, right, w = self._middle(upright.size[0], min(upright.size), width)
        top, bottom, h = self._middle(upright.size[1], min(upright.size), height)
        pixels = upright.resized((left, top, right, bottom), (w, h))
        if (w, h) == (width, height):
            return pixels
        border = [(gap // 2, gap - gap // 2) for gap in (height - h, width - w, 0)]
        return np.pad(pixels, border)

    def _middle(self, side: int, shorter: int, wanted: int) -> tuple[float, float, int]:
        """Returns where the crop starts and ends along a side, and its length in the result."""
        resized = side if self.resize is None else side * self.resize // shorter
        kept = min(wanted, resized)
        start = round((resized - kept) / 2)
        return start * side / resized, (start + kept) * side / resized, kept


def _width_height(size: int | tuple[int, int]) -> Size:
    return (size, size) if isinstance(size, int) else (size[1], size[0])


def _is_length(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) > 0


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _settle_size(crop: Any) -> None:
    size: int | tuple[int, int]
    if _is_length(crop.size):
        size = int(crop.size)
    elif _is_pair(crop.size) and all(map(_is_length, crop.size)):
        size = int(crop.size[0]), int(crop.size[1])
    else:
        raise _refusal(crop, "size", "a positive integer, or a pair (height, width) of them")
    if math.prod(_width_height(size)) > MAX_PIXELS:
        raise _refusal(crop, "size", f"at most {MAX_PIXELS:,} pixels in all")
    object.__setattr__(crop, "size", size)


def _settle_range(crop: Any, name: str, ceiling: float, rule: str) -> None:
    pair = getattr(crop, name)
    is_real = _is_pair(pair) and all(isinstance(x, numbers.Real) and math.isfinite(x) for x in pair)
    if not (is_real and 0 < pair[0] <= pair[1] <= ceiling):
        raise _refusal(crop, name, f"a pair (low, high) with {rule}")
    object.__setattr__(crop, name, (float(pair[0]), float(pair[1])))


def _settle_switch(crop: Any, name: str) -> None:
    if not isinstance(getattr(crop, name), bool | np.bool_):
        raise _refusal(crop, name, "True or False")
    object.__setattr__(crop, name, bool(getattr(crop, name)))


def _refusal(crop: Any, name: str, rule: str) -> PipelineError:
    given = f"{name}={getattr(crop, name)!r}"
    return PipelineError(f"{type(crop).__name__} cannot take {given}: it must be {rule}.")
