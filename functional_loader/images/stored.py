"""An image as it is stored, and what every format shares: the size limit and the refusals."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from functional_loader import extras

PillowImage: TypeAlias = Any
Size: TypeAlias = tuple[int, int]  # width, height
Box: TypeAlias = tuple[float, float, float, float]  # left, top, right, bottom

# Fixed, because Pillow's own limit is a global, which workers do not share with the trainer.
MAX_PIXELS = 2**27
CUT_OFF = "image file is truncated: it ends before the image does. Copy or download it again."


class StoredImage(NamedTuple):
    """An image before it is turned upright, and perhaps before it is decoded.

    Attributes:
        size: Its width and height.
        exif: Its EXIF block, or nothing.
        xmp: Its XMP packet, or nothing.
        top_rows: Gives at least that many of its first rows, in mode "RGB" or "L". The result
            may be the user's own image, so it is never edited.
    """

    size: Size
    exif: bytes
    xmp: bytes
    top_rows: Callable[[int], PillowImage]


@functools.cache
def pillow() -> Any:
    """Returns `PIL.Image`, from Pillow or Pillow-SIMD."""
    return extras.require("PIL.Image", "images", "functional_loader.images")


def check_size(width: int, height: int) -> None:
    """Refuses an image by its header, before any memory is set aside for it."""
    if width * height == 0:
        raise OSError(f"image has no pixels: it is {width} wide and {height} high.")
    if width * height > MAX_PIXELS:
        raise OSError(
            f"image is too large: {width} × {height} pixels is over the limit of "
            f"{MAX_PIXELS:,}. Store a smaller copy."
        )
