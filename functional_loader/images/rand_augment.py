"""RandAugment on Pillow, for programs that have no torchvision. It gives that library's pixels."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from functional_loader._util.arguments import (
    check_fields,
    count,
    refusal,
)
from functional_loader.images.decoding import open_picture
from functional_loader.images.stored import WHITE, PillowImage, Rgb, pillow

_STRONGEST = 30


@dataclasses.dataclass(frozen=True)
class RandAugment:
    """Applies operations drawn from the 14 of torchvision's `RandAugment`, for `random_map`.

    All frames of a clip get the same operations. Transparent pixels are blended on white.

    Args:
        num_ops: How many to apply, one after another.
        magnitude: Their strength, from 0 to 30.

    Examples:
        >>> RandAugment()(np.zeros((8, 8, 3), np.uint8), np.random.default_rng(0)).shape
        (8, 8, 3)
    """

    num_ops: int = 2
    magnitude: int = 9

    def __post_init__(self) -> None:
        check_fields(self, num_ops=count, magnitude=_magnitude)

    def __call__(self, image: Any, rng: "np.random.Generator") -> Rgb:
        """Takes an image or a clip, and returns RGB uint8 with the channels last."""
        pixels = open_picture(image, exif=True, background=WHITE).whole()
        draws, level = rng.random((self.num_ops, 2)).tolist(), self.magnitude / _STRONGEST
        for frame in pixels if pixels.ndim == 4 else [pixels]:
            changed = pillow().fromarray(frame)
            for choice, side in draws:
                changed = _operate(changed, choice, level if side < 0.5 else -level)
            frame[:] = np.asarray(changed)
        return pixels


def _operate(image: PillowImage, choice: float, level: float) -> PillowImage:
    """Applies the operation that `choice`, from 0 to 1, picks. `level` is from -1 to 1."""
    from PIL import ImageEnhance, ImageOps

    def moved(*matrix: float) -> PillowImage:
        return image.transform(image.size, pillow().Transform.AFFINE, matrix)

    across, down = (int(150 / 331 * side * level) for side in image.size)
    operations: list[Callable[[], PillowImage]] = [
        lambda: image,
        lambda: moved(1, 0.3 * level, 0, 0, 1, 0),
        lambda: moved(1, 0, 0, 0.3 * level, 1, 0),
        lambda: moved(1, 0, across, 0, 1, 0),
        lambda: moved(1, 0, 0, 0, 1, down),
        lambda: image.rotate(30 * level),
        lambda: ImageEnhance.Brightness(image).enhance(1 + 0.9 * level),
        lambda: ImageEnhance.Color(image).enhance(1 + 0.9 * level),
        lambda: ImageEnhance.Contrast(image).enhance(1 + 0.9 * level),
        lambda: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * level),
        lambda: ImageOps.posterize(image, 8 - round(4 * abs(level))),
        lambda: ImageOps.solarize(image, math.ceil(255 * (1 - abs(level)))),
        lambda: ImageOps.autocontrast(image),
        lambda: ImageOps.equalize(image),
    ]
    return operations[int(choice * len(operations))]()


def _magnitude(what: str, value: Any) -> int:
    if not isinstance(value, int | np.integer) or not 0 <= value <= _STRONGEST:
        raise refusal(what, value, f"an integer from 0 to {_STRONGEST}")
    return int(value)
