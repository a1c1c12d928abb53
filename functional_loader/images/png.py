"""Takes from a PNG the metadata that Pillow refuses for its size, though the pixels are sound."""

import struct

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK = struct.Struct(">I4s")  # The length of its data, and its type. A checksum follows the data.
_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
_MAY_HOLD_ORIENTATION = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0", b"exif\0")


def without_metadata(data: bytes) -> bytes:
    """The file without its colour profile and its texts, none of which changes a decoded pixel."""
    if not data.startswith(_SIGNATURE):
        return data
    kept, start = [_SIGNATURE], len(_SIGNATURE)
    while start + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, start)
        body = start + _CHUNK.size
        if kind not in _METADATA or data.startswith(_MAY_HOLD_ORIENTATION, body):
            kept.append(data[start : body + length + 4])
        start = body + length + 4
    return b"".join(kept)
