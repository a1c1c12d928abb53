"""Decodes a JPEG down to a given row and no further, with Pillow's decoder.

The decoder stops at the height in the frame header, so a copy of the file with a lower height
costs only the rows that a crop needs. Pillow does not say where that header is, hence the walk
over the segments here. A cut-off file is refused however few rows are wanted.
"""

import functools
import re
import struct

from functional_loader.images.stored import CUT_OFF, PillowImage, StoredImage, check_size, pillow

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


def open_jpeg(data: bytes) -> StoredImage | None:
    """Reads the header alone. Returns None for all but the common kinds of 8-bit JPEG."""
    if not data.startswith(_START):
        return None
    frame, metadata, scan = _find_segments(data)
    # The search begins at the scan because a thumbnail has an end marker of its own.
    if data.rfind(_END, scan) < 0:
        raise OSError(CUT_OFF)
    if frame is None or frame + _FRAME.size > scan:
        return None
    bits, height, width, channels = _FRAME.unpack_from(data, frame)
    if bits != 8 or channels not in _MODES:
        return None
    check_size(width, height)
    exif, xmp = metadata.get(_EXIF, b""), metadata.get(_XMP, b"")
    return StoredImage((width, height), exif, xmp, functools.partial(_top_rows, data, frame))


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
    raise OSError(CUT_OFF)


def _top_rows(data: bytes, frame: int, rows: int) -> PillowImage:
    bits, height, width, channels = _FRAME.unpack_from(data, frame)
    height = min(height, rows + _SPARE_ROWS)
    lowered = bytearray(data)
    _FRAME.pack_into(lowered, frame, bits, height, width, channels)
    mode, file_mode = _MODES[channels]
    try:
        image = pillow().frombytes(mode, (width, height), lowered, "jpeg", file_mode, "")
    except ValueError as error:
        raise OSError(f"image file is damaged: {error}. Copy or download it again.") from error
    return image.convert("RGB") if mode == "CMYK" else image
