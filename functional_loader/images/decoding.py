"""Gives an image, or a box of it, upright and as an RGB array that the caller owns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_loader.images.opening import open_image
from functional_loader.images.orientation import UPRIGHT, read_orientation
from functional_loader.images.resizing import resize
from functional_loader.images.stored import Box, PillowImage, Size, pillow


def decode(data: Any, *, exif: bool = True) -> NDArray[np.uint8]:
    """Returns a whole image as RGB uint8, height × width × 3.

    Grey, palette and CMYK images become RGB, alpha is dropped, and 16 bits are scaled to 8.

    Args:
        data: Encoded bytes, a Pillow image, or an array with its channels last.
        exif: Whether to turn the image upright, as its EXIF or XMP orientation says.

    Raises:
        OSError: The file is empty, cut off, damaged, no image, or over 2**27 pixels.

    Examples:
        >>> decode(b"P5 2 1 255 \\x00\\xff").tolist()  # A grey PGM file of two pixels.
        [[[0, 0, 0], [255, 255, 255]]]
    """
    return Upright(data, exif).whole()


class Upright:
    """An opened image, with sizes and boxes as a viewer would show it.

    A box is resized as it is stored and turned afterwards, when it is small.
    """

    def __init__(self, image: Any, exif: bool) -> None:
        self._stored = stored = open_image(image)
        self._orientation = read_orientation(stored.exif, stored.xmp) if exif else UPRIGHT
        self.size = self._orientation.turn_size(self._stored.size)

    def whole(self) -> NDArray[np.uint8]:
        return _to_array(self._orientation.turn(self._stored.top_rows(self._stored.size[1])))

    def resized(self, box: Box, size: Size, *, flip: bool = False) -> NDArray[np.uint8]:
        box = self._orientation.stored_box(box, self._stored.size)
        image = resize(self._stored, box, self._orientation.turn_size(size))
        image = self._orientation.turn(image)
        # Pillow holds a pixel in one 32-bit word, so it flips ten times as fast as NumPy.
        return _to_array(image.transpose(pillow().Transpose.FLIP_LEFT_RIGHT) if flip else image)


def _to_array(image: PillowImage) -> NDArray[np.uint8]:
    # `asarray` would be read-only, and the next stage may edit its sample in place.
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
