"""Decodes a window of a JPEG: by the compiled module where there is one, else by Pillow.

A decoder stops at the height in the frame header, so a copy of the file with a lower height costs
only the rows that a crop needs. Pillow does not say where that header is, hence the walk over the
segments here. A truncated file is refused however few rows are wanted.
"""

import functools
import re
import struct

from functional_loader.images import compiled
from functional_loader.images.stored import (
    TRUNCATED,
    Pixels,
    StoredImage,
    Window,
    check_size,
    cropped,
    pillow,
)

# Like libjpeg, this passes over padding, stray bytes and the markers that have no segment. The
# two must find the same frame header, since Pillow sizes its buffers by the width given to it.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_START, _END = b"\xff\xd8", b"\xff\xd9"
_FRAMES = (b"\xff\xc0", b"\xff\xc1", b"\xff\xc2")  # baseline, extended, progressive
_SCAN, _METADATA = b"\xff\xda", b"\xff\xe1"
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_FRAME = struct.Struct(">BHHB")  # bits, height, width, channels
_MODES = {1: ("L", "L"), 3: ("RGB", "RGB"), 4: ("CMYK", "CMYK;I")}  # in memory, in the file

# Colour is interpolated between rows, so the last rows decoded differ from the whole image's.
_SPARE_ROWS = 2
# A smaller file is never scaled within the decoder: it would save little, and err more.
_LARGE = 2**20


def open_jpeg(data: bytes) -> StoredImage | None:
    """Reads the header alone. Returns None for all but the common kinds of 8-bit JPEG."""
    if not data.startswith(_START):
        return None
    frame, metadata, scan = _find_segments(data)
    # The search begins at the scan because a thumbnail has an end marker of its own.
    if data.rfind(_END, scan) < 0:
        raise OSError(TRUNCATED)
    if frame is None or frame + _FRAME.size > scan:
        return None
    bits, height, width, channels = _FRAME.unpack_from(data, frame)
    if bits != 8 or channels not in _MODES:
        return None
    check_size(width, height)
    exif, xmp = metadata.get(_EXIF, b""), metadata.get(_XMP, b"")
    window = functools.partial(_window, data, frame)
    return StoredImage((width, height), exif, xmp, window, can_shrink=width * height >= _LARGE)


def _find_segments(data: bytes) -> tuple[int | None, dict[bytes, bytes], int]:
    """Returns the frame header's offset, the EXIF and XMP blocks, and where the pixels begin."""
    frame, offset = None, len(_START)
    metadata: dict[bytes, bytes] = {}
    while match := _MARKER.search(data, offset):
        marker, body = match[0], match.end() + 2
        if marker == _END:
            return None, metadata, match.start()
        offset = match.end() + int.from_bytes(data[match.end() : body])
        if marker == _SCAN:
            return frame, metadata, offset
        if marker in _FRAMES and frame is None:
            frame = body
        elif marker == _METADATA and data.startswith((_EXIF, _XMP), body):
            metadata.setdefault(_EXIF if data.startswith(_EXIF, body) else _XMP, data[body:offset])
    raise OSError(TRUNCATED)


def _window(data: bytes, frame: int, window: Window, shrink: int) -> Pixels:
    """Decodes a window at 1/`shrink` of the file's size. `frame` is the frame header's offset."""
    bits, height, width, channels = _FRAME.unpack_from(data, frame)
    height = min(height, (window[3] + _SPARE_ROWS) * shrink)

    def lowered() -> bytes:
        """The file with a header whose height ends just after the window."""
        header = _FRAME.pack(bits, height, width, channels)
        return b"".join((data[:frame], header, memoryview(data)[frame + _FRAME.size :]))

    if native := compiled.library():
        # It stops by itself, except in a progressive file, whose scans are all read at the start.
        is_progressive = data.startswith(_FRAMES[2], frame - 4)
        pixels = compiled.decode(native, lowered() if is_progressive else data, window, shrink)
        if pixels is not None:
            return pixels
    # CMYK, rare sampling and corrupt files come here too, so Pillow decides what is refused.
    mode, file_mode = _MODES[channels]
    size = -(-width // shrink), -(-height // shrink)
    try:
        image = pillow().frombytes(mode, size, lowered(), "jpeg", file_mode, "", shrink, 0)
    except ValueError as error:
        raise OSError(
            f"image file is truncated or corrupt: {error}. Copy or download it again."
        ) from error
    image = cropped(image, window)
    return image.convert("RGB") if mode == "CMYK" else image
