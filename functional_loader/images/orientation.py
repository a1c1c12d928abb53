"""Orientation, from EXIF or else XMP. Corrupt metadata counts as none, with no warning."""

import re
import struct
from typing import Any, NamedTuple

from numpy.typing import NDArray

from functional_loader.images.stored import Box, PillowImage, Size, pillow


class Orientation(NamedTuple):
    """What turns a stored image upright: its mirrorings first, then a swap of its axes."""

    mirror_x: bool = False
    mirror_y: bool = False
    swap: bool = False

    def turn_size(self, size: Size) -> Size:
        """Returns the upright size of a stored one, or the reverse."""
        return (size[1], size[0]) if self.swap else size

    def stored_box(self, box: Box, stored: Size) -> Box:
        """Returns where a box of the upright image lies in the stored one."""
        left, top, right, bottom = (box[1], box[0], box[3], box[2]) if self.swap else box
        if self.mirror_x:
            left, right = stored[0] - right, stored[0] - left
        if self.mirror_y:
            top, bottom = stored[1] - bottom, stored[1] - top
        return left, top, right, bottom

    def flipped(self) -> "Orientation":
        """Returns this, followed by a mirroring of the upright image from left to right."""
        return Orientation(self.mirror_x == self.swap, self.mirror_y != self.swap, self.swap)

    def turn_array(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Returns an upright view of a stored array."""
        pixels = pixels[:: -1 if self.mirror_y else 1, :: -1 if self.mirror_x else 1]
        return pixels.swapaxes(0, 1) if self.swap else pixels

    def turn(self, image: PillowImage) -> PillowImage:
        """Returns a stored image upright."""
        moves = pillow().Transpose
        if self.mirror_x:
            image = image.transpose(moves.FLIP_LEFT_RIGHT)
        if self.mirror_y:
            image = image.transpose(moves.FLIP_TOP_BOTTOM)
        return image.transpose(moves.TRANSPOSE) if self.swap else image


UPRIGHT = Orientation()
_TAG = 0x0112
_BY_VALUE = {
    2: Orientation(mirror_x=True),
    3: Orientation(mirror_x=True, mirror_y=True),
    4: Orientation(mirror_y=True),
    5: Orientation(swap=True),
    6: Orientation(mirror_y=True, swap=True),
    7: Orientation(mirror_x=True, mirror_y=True, swap=True),
    8: Orientation(mirror_x=True, swap=True),
}
_LONG = 4  # The standard asks for a 16-bit value, but some writers use this 32-bit type.
_IN_XMP = re.compile(rb"""tiff:Orientation\s*(?:=\s*["']|>\s*)(\d)""")


def read_orientation(exif: bytes, xmp: bytes) -> Orientation:
    """The orientation that an image's metadata states. Upright if it states none."""
    value = _in_exif(exif)
    if value is None:
        found = _IN_XMP.search(xmp)
        value = int(found[1]) if found else None
    return _BY_VALUE.get(value or 1, UPRIGHT)


def _in_exif(exif: bytes) -> int | None:
    """Returns the orientation's number in an EXIF block.

    Pillow's reader warns of any corrupt tag, which is common in data sets, and warnings cannot
    be silenced in one thread alone.
    """
    tiff = exif.removeprefix(b"Exif\0\0")
    if not tiff.startswith((b"II", b"MM")):
        return None
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == _TAG:
                layout = order + ("I" if kind == _LONG else "H")
                return int(struct.unpack_from(layout, tiff, entry + 8)[0])
    except struct.error:
        pass
    return None
