"""An image as it is stored, and what all formats share: types, colours and the size limit."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from functional_loader._util import extras
from functional_loader._util.arguments import is_integer, refusal

PillowImage: TypeAlias = Any
Rgb: TypeAlias = NDArray[np.uint8]  # height × width × 3
Pixels: TypeAlias = Rgb | PillowImage  # The latter in mode "RGB" or "L".
Colour: TypeAlias = tuple[int, int, int]  # red, green, blue
Size: TypeAlias = tuple[int, int]  # width, height
Box: TypeAlias = tuple[float, float, float, float]  # left, top, right, bottom
Window: TypeAlias = tuple[int, int, int, int]  # A box of whole pixels.

# Fixed, because Pillow's own limit is a global, which workers do not share with the trainer.
MAX_PIXELS = 2**27
WHITE: Colour = 255, 255, 255
TRUNCATED = "image file is truncated: it ends before the image does. Copy or download it again."


class StoredImage(NamedTuple):
    """An image before it is turned upright, and perhaps before it is decoded.

    Attributes:
        size: Its width and height.
        exif: Its EXIF block, or nothing.
        xmp: Its XMP packet, or nothing.
        window: Gives a window of the image, once that is made so many times smaller. The result
            may be the user's own image, so it is never edited.
        can_shrink: Whether `window` takes 2, 4 and 8 as well as 1.
    """

    size: Size
    exif: bytes
    xmp: bytes
    window: Callable[[Window, int], Pixels]
    can_shrink: bool = False


@functools.cache
def pillow() -> Any:
    """Returns `PIL.Image`, from Pillow or Pillow-SIMD."""
    return extras.require("PIL.Image", "images", "functional_loader.images")


def colour(what: str, value: Any) -> Colour:
    """Checks an argument that is a grey level or `(red, green, blue)`."""
    levels = value if isinstance(value, tuple | list) else [value] * 3
    if len(levels) != 3 or not all(is_integer(level, 0, 256) for level in levels):
        raise refusal(what, value, "a grey level from 0 to 255, or (red, green, blue)")
    return int(levels[0]), int(levels[1]), int(levels[2])


def as_array(pixels: Pixels) -> Rgb:
    """Returns an array that may be read-only, or the user's own."""
    if isinstance(pixels, np.ndarray):
        return pixels
    return np.asarray(pixels if pixels.mode == "RGB" else pixels.convert("RGB"))


def cropped(image: PillowImage, window: Window) -> PillowImage:
    if window == (0, 0, *image.size):
        return image
    # Not `crop`, which applies Pillow's own size limit.
    part = pillow().new(image.mode, (window[2] - window[0], window[3] - window[1]), None)
    part.paste(image, (-window[0], -window[1]))
    return part


def check_size(width: int, height: int) -> None:
    """Refuses an image by its header, before any memory is set aside for it."""
    if width * height == 0:
        raise OSError(f"image has no pixels: it is {width} wide and {height} high.")
    if width * height > MAX_PIXELS:
        raise OSError(
            f"image is too large: {width} × {height} pixels is over the limit of "
            f"{MAX_PIXELS:,}. Store a smaller copy."
        )
