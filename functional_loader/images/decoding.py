"""Decodes an image or a clip, or boxes of it, into upright arrays that the caller owns.

The result is RGB, except under `convert=False`. That gives the numbers which the file stores, for
masks and depth maps, whose values a conversion to colour would destroy.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_loader._util.arguments import optional
from functional_loader.images.geometry import Cut, window_of
from functional_loader.images.opening import BITS, load_file, metadata, open_image, unwrapped
from functional_loader.images.orientation import UPRIGHT, read_orientation
from functional_loader.images.resizing import resize
from functional_loader.images.stored import (
    WHITE,
    Box,
    Colour,
    PillowImage,
    Rgb,
    Size,
    as_array,
    colour,
)

# Its kind, width, height and maximum, with spaces and comments between them.
_NETPBM_HEADER = re.compile(rb"P[2356](?:(?:\s|#[^\r\n]*+)++(?P<maximum>\d{1,9})){3}")
_PNG_DEPTH = 24  # The offset of the bits per channel, in a PNG's first chunk.


def decode(
    data: Any, *, exif: bool = True, convert: bool = True, background: int | Colour | None = WHITE
) -> NDArray[Any]:
    """Returns a whole image as RGB uint8, height × width × 3.

    Grey, palette and CMYK images become RGB, and 16 bits are scaled to 8.

    Args:
        data: Encoded bytes, a Pillow image, or an array with its channels last.
        exif: Whether to turn the image upright, as its EXIF or XMP orientation says.
        convert: False gives the numbers that are stored, as for a mask or a depth map: a palette's
            indices, 16 bits or floats, as height × width, with channels only if there are several.
        background: The grey level, or `(red, green, blue)`, on which transparent pixels are
            blended. None drops alpha, and shows whatever colour is stored beneath it.

    Raises:
        OSError: The file is empty, truncated, corrupt, no image, or over 2**27 pixels.

    It reads whatever Pillow does except PostScript, by the file's content, and of several frames
    the first. Colour profiles and corrupt EXIF data are ignored, and Pillow always turns a TIFF
    upright. A flat uint8 array counts as encoded bytes. Floating-point and 32-bit pixels cannot be
    converted, since their range is unknown, and `convert=False` refuses colour of 16 bits. The
    crops take the same inputs.

    Examples:
        >>> decode(b"P5 2 1 255 \\x00\\xff").tolist()  # A grey PGM file of two pixels.
        [[[0, 0, 0], [255, 255, 255]]]
    """
    if not convert:
        return _stored_values(data, exif)
    return Upright(data, exif, optional(colour)("background", background)).whole()


class Upright:
    """An opened image, with sizes and boxes as a viewer would show it.

    A box is resized as it is stored and turned afterwards, when it is small.
    """

    def __init__(self, image: Any, exif: bool, background: Colour | None = WHITE) -> None:
        self._stored = stored = open_image(image, background)
        has_metadata = exif and (stored.exif or stored.xmp)
        self._orientation = read_orientation(stored.exif, stored.xmp) if has_metadata else UPRIGHT
        self.size = self._orientation.turn_size(stored.size)

    def whole(self) -> Rgb:
        """All the pixels, as a new array."""
        pixels, turn = self._stored.window((0, 0, *self._stored.size), 1), self._orientation
        is_array = isinstance(pixels, np.ndarray)
        # A copy, since the next stage may edit its sample in place.
        return (turn.turn_array(pixels) if is_array else as_array(turn.turn(pixels))).copy()

    def resized(self, box: Box, size: Size) -> Rgb:
        return self.cut([Cut(box, size)])[0]

    def cut(self, cuts: Sequence[Cut]) -> list[Rgb]:
        """Makes all the cuts from one decode, of no more of the image than they need."""
        stored, turn = self._stored, self._orientation
        as_stored = []
        for cut in cuts:
            if cut.interpolation == "nearest":
                return self._cut_from_whole(cuts)
            as_stored.append(cut if turn is UPRIGHT else self._as_stored(cut))
        shrink = min(cut.shrink for cut in cuts) if stored.can_shrink else 1
        window = window_of(as_stored, stored.size, shrink)
        pixels = stored.window(window, shrink)
        (x, y), results = window[:2], []
        for cut, stored_cut in zip(cuts, as_stored, strict=True):
            left, top, right, bottom = stored_cut.box
            box = left / shrink - x, top / shrink - y, right / shrink - x, bottom / shrink - y
            is_cubic = cut.interpolation == "bicubic"
            finish = turn.flipped() if cut.flip else turn
            results.append(cut.framed(resize(pixels, box, stored_cut.size, is_cubic, finish)))
        return results

    def _as_stored(self, cut: Cut) -> Cut:
        turn = self._orientation
        box = turn.stored_box(cut.box, self._stored.size)
        return cut._replace(box=box, size=turn.turn_size(cut.size))

    def _cut_from_whole(self, cuts: Sequence[Cut]) -> list[Rgb]:
        """Nearest pixels are picked from a full decode, so that they match a mask's exactly."""
        whole = self.whole()
        return [
            cut.framed(cut.nearest(whole))
            if cut.interpolation == "nearest"
            else Upright(whole, exif=False).cut([cut])[0]
            for cut in cuts
        ]


class Clip:
    """Opened frames of one size. It offers what `Upright` does, with time first in each result."""

    def __init__(self, frames: Any, exif: bool, background: Colour | None) -> None:
        self.frames = [Upright(frame, exif, background) for frame in frames]
        sizes = {frame.size for frame in self.frames}
        if len(sizes) != 1:
            raise ValueError(
                "a clip needs at least one frame, and all of one size, but the widths and heights "
                f"of this one's are {sorted(sizes)}. Transform separate images one by one."
            )
        (self.size,) = sizes

    def whole(self) -> Rgb:
        return np.stack([frame.whole() for frame in self.frames])

    def cut(self, cuts: Sequence[Cut]) -> list[Rgb]:
        by_frame = [frame.cut(cuts) for frame in self.frames]
        return [np.stack(frames) for frames in zip(*by_frame, strict=True)]


def open_picture(picture: Any, exif: bool, background: Colour | None) -> Upright | Clip:
    """Opens an image, or a clip: a list of images, or an array with time first."""
    is_clip = isinstance(picture, list) or getattr(picture, "ndim", 0) == 4
    return (Clip if is_clip else Upright)(picture, exif, background)


def _stored_values(data: Any, exif: bool) -> NDArray[Any]:
    """The numbers in the file as a new array, height × width, with any channels last."""
    data = unwrapped(data)
    if isinstance(data, np.ndarray):
        return data.copy()
    if isinstance(data, bytes):
        data = _with_full_range(data)
    image = load_file(data) if isinstance(data, bytes) else data
    values = _without_pillows_changes(np.asarray(image), image, data)
    turn = read_orientation(*metadata(image.info)) if exif else UPRIGHT
    return np.array(turn.turn_array(values), values.dtype.newbyteorder("="), order="C")


def _with_full_range(data: bytes) -> bytes:
    """A PGM or PPM file whose stated maximum is its type's. Pillow stretches any other's values."""
    header = _NETPBM_HEADER.match(data)
    if not header:
        return data
    is_deep = int(header["maximum"]) > 255
    if is_deep and data.startswith((b"P3", b"P6")):
        raise _too_deep(16)
    start, stop = header.span("maximum")
    return data[:start] + (b"65535" if is_deep else b"255") + data[stop:]


def _too_deep(bits: int) -> OSError:
    return OSError(
        f"image has several channels of {bits} bits, of which Pillow reads only 8. Decode it with "
        "OpenCV or tifffile, and pass the array."
    )


def _without_pillows_changes(values: NDArray[Any], image: PillowImage, data: Any) -> NDArray[Any]:
    """Undoes what Pillow does to numbers of other than 8 bits."""
    is_png = image.format == "PNG" and isinstance(data, bytes)
    bits = data[_PNG_DEPTH] if is_png else getattr(image, "tag_v2", {}).get(BITS, [8])[0]
    if bits > 8 and values.itemsize == 1:
        raise _too_deep(bits)
    if image.mode == "1":
        return values.astype(np.uint8)
    if image.mode == "L" and bits < 8:  # Pillow stretches these to the range of a byte.
        return np.asarray(values // np.uint8(255 // (2**bits - 1)))
    # Pillow holds the 16 bits of a PGM, and in older versions of a PNG, in 32.
    is_widened = image.mode == "I" and image.format in ("PPM", "PNG")
    return values.astype(np.uint16) if is_widened else values
