"""The crops for training and evaluation. Each is frozen, picklable and safe to share by threads."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_loader._util.arguments import (
    check_fields,
    is_integer,
    one_of,
    ratios,
    refusal,
    shares,
    switch,
)
from functional_loader.images.decoding import Upright
from functional_loader.images.geometry import (
    INTERPOLATIONS,
    Cut,
    draw_box,
    sides,
    width_height,
)
from functional_loader.images.stored import Size


def interpolation(what: str, value: Any) -> str:
    return one_of(what, value, *INTERPOLATIONS)


@dataclasses.dataclass(frozen=True)
class RandomResizedCrop:
    """Cuts a random box from an image and resizes it, for `random_map`.

    Boxes are distributed as torchvision's are. Give it encoded bytes where you can: a JPEG is
    then decoded only within the box.

    Args:
        size: The result's side, or its `(height, width)`.
        scale: The least and the greatest share of the image's area in the box.
        ratio: The least and the greatest width of the box over its height.
        flip: Whether to mirror half of the results, left to right.
        exif: Whether to turn the image upright first, as its EXIF orientation says.
        interpolation: "bilinear", "bicubic" or "nearest". The first two are antialiased.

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
    interpolation: str = dataclasses.field(default="bilinear", kw_only=True)

    def __post_init__(self) -> None:
        check_fields(self, size=sides, scale=shares, ratio=ratios, flip=switch, exif=switch)
        check_fields(self, interpolation=interpolation)

    def __call__(self, image: Any, rng: "np.random.Generator") -> NDArray[np.uint8]:
        """Takes what `decode` takes, and returns RGB uint8, height × width × 3."""
        upright = Upright(image, self.exif)
        return upright.cut([self._cut(upright.size, rng)])[0]

    def _cut(self, size: Size, rng: "np.random.Generator") -> Cut:
        box = draw_box(size, self.scale, self.ratio, rng)
        flip = self.flip and rng.random() < 0.5
        return Cut(box, width_height(self.size), flip, self.interpolation)


@dataclasses.dataclass(frozen=True)
class CenterCrop:
    """Cuts the middle from an image, for `map`. An image that is too small gets a black border.

    Args:
        size: The result's side, or its `(height, width)`.
        resize: If given, the image's shorter side is first brought to this length.
        exif: Whether to turn the image upright first, as its EXIF orientation says.
        interpolation: "bilinear", "bicubic" or "nearest". The first two are antialiased.

    Examples:
        >>> CenterCrop(224, resize=256)(np.zeros((375, 500, 3), np.uint8)).shape
        (224, 224, 3)
    """

    size: int | tuple[int, int]
    resize: int | None = None
    exif: bool = dataclasses.field(default=True, kw_only=True)
    interpolation: str = dataclasses.field(default="bilinear", kw_only=True)

    def __post_init__(self) -> None:
        check_fields(self, size=sides, exif=switch, interpolation=interpolation)
        if self.resize is not None:
            shorter = min(width_height(self.size))
            if not is_integer(self.resize) or self.resize < shorter:
                rule = f"None or an integer of at least size, {shorter}"
                raise refusal(f"{type(self).__name__}'s resize", self.resize, rule)
            object.__setattr__(self, "resize", int(self.resize))

    def __call__(self, image: Any) -> NDArray[np.uint8]:
        """Takes what `decode` takes, and returns RGB uint8, height × width × 3."""
        upright = Upright(image, self.exif)
        return upright.cut([self._cut(upright.size)])[0]

    def _cut(self, size: Size) -> Cut:
        frame = width_height(self.size)
        left, right, width = self._middle(size[0], min(size), frame[0])
        top, bottom, height = self._middle(size[1], min(size), frame[1])
        return Cut((left, top, right, bottom), (width, height), False, self.interpolation, frame)

    def _middle(self, side: int, shorter: int, wanted: int) -> tuple[float, float, int]:
        """Returns where the crop starts and ends along a side, and its length in the result."""
        resized = side if self.resize is None else side * self.resize // shorter
        kept = min(wanted, resized)
        start = round((resized - kept) / 2)
        return start * side / resized, (start + kept) * side / resized, kept
