"""Opens encoded bytes, a Pillow image or an array as 8-bit RGB or grey.

A bad file raises an `OSError` with no errno, which marks it as the record's fault and not the
machine's. None of Pillow's global settings is changed, and none of them lets a truncated file of a
common format pass.
"""

import contextlib
import io
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_loader._util import lfs
from functional_loader.images.jpeg import open_jpeg
from functional_loader.images.stored import (
    TRUNCATED,
    Colour,
    PillowImage,
    StoredImage,
    check_size,
    cropped,
    pillow,
)

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK = struct.Struct(">I4s")  # The length of its data, and its type. A checksum follows the data.
_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
_MAY_HOLD_ORIENTATION = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0", b"exif\0")

# Pillow's decoders that never ask for more than a whole file holds. Others read until its end.
_EXACT_DECODERS = ("zip", "gif", "raw", "jpeg", "tga_rle", "pcx")
_ALPHA_MODES = ("RGBA", "RGBa", "LA", "La", "PA")
BITS, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # Two TIFF tags, and a value of the second.


def unwrapped(image: Any) -> Any:
    """Returns any accepted input as bytes, a Pillow image or an array of pixels."""
    if isinstance(image, dict) and image.keys() == {"bytes", "path"}:  # As Hugging Face stores it.
        image = Path(image["path"]).read_bytes() if image["bytes"] is None else image["bytes"]
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, pillow().Image):
        return image
    if not hasattr(image, "__array__"):
        raise TypeError(
            f"expected encoded bytes, a Pillow image or an array, not {type(image).__name__}. "
            'For one field of a sample pass field="image"; for a path, read its bytes first.'
        )
    array = np.asarray(image)
    return array.tobytes() if array.ndim == 1 and array.dtype == np.uint8 else array


def open_image(image: Any, background: Colour | None) -> StoredImage:
    """Returns any accepted input as a stored image. The input is left as it was.

    Transparent pixels are blended on `background`. With None, their alpha is dropped.
    """
    pillow()  # The extra is needed alike with and without the compiled module.
    kind = type(image)
    is_plain = kind is bytes or (kind is np.ndarray and image.ndim > 1)
    image = image if is_plain else unwrapped(image)
    if isinstance(image, bytes):
        return open_jpeg(image) or _from_pillow(load_file(image), background)
    if isinstance(image, np.ndarray):
        return _from_array(image, background)
    return _from_pillow(image, background)


def _from_array(array: NDArray[Any], background: Colour | None) -> StoredImage:
    if array.dtype != np.uint8 or array.shape[2:] != (3,):
        return _from_pillow(_array_to_pillow(array), background)
    size = array.shape[1], array.shape[0]
    check_size(*size)
    return StoredImage(size, b"", b"", lambda at, _: array[at[1] : at[3], at[0] : at[2]])


class _File(io.BytesIO):
    """Refuses a read past its end, which Pillow forgives if `LOAD_TRUNCATED_IMAGES` is set."""

    strict = False
    truncated = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        # A large read of pixels may come back short. A short header field means a truncated file.
        if self.strict and size and size > len(data) and (size <= 8 or not data):
            self.truncated = True
            raise OSError(TRUNCATED)
        return data


def load_file(data: bytes) -> PillowImage:
    """Decodes a file with Pillow, which refuses a sound PNG if its metadata is very large."""
    try:
        return _load(data)
    except OSError as error:
        if "MAX_TEXT_" not in str(error):
            raise
    return _load(_without_metadata(data))


def _without_metadata(data: bytes) -> bytes:
    """A PNG file without its colour profile and its texts, which change no decoded pixel."""
    if not data.startswith(_PNG_SIGNATURE):
        return data
    kept, start = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while start + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, start)
        body = start + _CHUNK.size
        if kind not in _METADATA or data.startswith(_MAY_HOLD_ORIENTATION, body):
            kept.append(data[start : body + length + 4])
        start = body + length + 4
    return b"".join(kept)


def _load(data: bytes) -> PillowImage:
    if not data:
        raise OSError("image file is empty. Copy or download it again.")
    if lfs.is_pointer(data):
        raise OSError(f"image file {lfs.ADVICE}")
    file = _File(data)
    try:
        image = pillow().open(file)
    except MemoryError:
        raise
    except (pillow().DecompressionBombError, pillow().DecompressionBombWarning) as error:
        raise OSError(f"image is too large: {error} Store a smaller copy.") from error
    except Exception as error:
        if not isinstance(error, OSError):
            raise OSError(f"image file is truncated, or Pillow refuses it: {error}.") from error
        raise OSError(
            f"image file is truncated, or in no format that Pillow reads: its {len(data):,} bytes "
            f"begin with {data[:16]!r}."
        ) from error
    if image.format == "EPS":
        raise OSError("image file is PostScript, a program, and is not run. Store it as a PNG.")
    check_size(*image.size)
    # Not before `open`, which reads past the end of a small file while it detects the format.
    file.strict = any(tile[0] in _EXACT_DECODERS for tile in image.tile)
    try:
        image.load()
    except MemoryError:
        raise
    except Exception as error:
        cause = f"image file cannot be decoded by Pillow as {image.format}: {error}."
        raise OSError(TRUNCATED if file.truncated else cause) from error
    return image


def _from_pillow(image: PillowImage, background: Colour | None) -> StoredImage:
    check_size(*image.size)
    image.load()  # A PNG may keep its EXIF block after the pixels.
    exif, xmp = metadata(image.info)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image)
    is_transparent = image.mode in _ALPHA_MODES or "transparency" in image.info
    if image.mode == "P" or is_transparent:
        # Pillow warns when a palette with alpha goes straight to RGB, and cannot convert "La".
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        if background is not None:
            canvas = pillow().new("RGB", image.size, background)
            canvas.paste(image, mask=image)
            image = canvas
    if image.mode not in ("RGB", "L"):
        image = image.convert("RGB")
    return StoredImage(image.size, exif, xmp, lambda window, _: cropped(image, window))


def _to_8_bits(image: PillowImage) -> PillowImage:
    """A deep grey image, scaled. Pillow's `convert` would clip it to white."""
    grey = _array_to_pillow(_deep_pixels(image))
    if "transparency" in image.info:  # One value stands for transparent.
        grey = grey.convert("LA")
        grey.putalpha(_array_to_pillow(np.asarray(image) != image.info["transparency"]))
    return grey


def metadata(info: dict[str, Any]) -> tuple[bytes, bytes]:
    """The EXIF block and the XMP packet. ImageMagick writes a PNG's EXIF as hexadecimal text."""
    exif, xmp = info.get("exif"), info.get("XML:com.adobe.xmp") or info.get("xmp")
    text = info.get("Raw profile type exif")
    if text and not exif:
        with contextlib.suppress(ValueError):
            exif = bytes.fromhex("".join(text.split("\n")[3:]))
    xmp = xmp.encode(errors="replace") if isinstance(xmp, str) else xmp
    return exif if isinstance(exif, bytes) else b"", xmp if isinstance(xmp, bytes) else b""


def _deep_pixels(image: PillowImage) -> NDArray[Any]:
    """Pixels of more than 8 bits: as uint16 over their whole range, if the file tells that."""
    pixels, tags = np.asarray(image), getattr(image, "tag_v2", {})
    # Pillow holds the 16 bits of a PGM, and in older versions of a PNG, in 32.
    is_16_bit = image.mode.startswith("I;16") or image.format in ("PPM", "PNG")
    bits = tags.get(BITS, [16 if is_16_bit else 32])[0]
    if image.mode == "F" or bits > 16 or pixels.min() < 0:
        return pixels
    pixels = pixels.astype(np.uint16) << np.uint16(16 - bits)
    return ~pixels if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else pixels


def _array_to_pillow(array: NDArray[Any]) -> PillowImage:
    if array.ndim == 3 and 1 <= array.shape[2] <= 4:
        array = array[..., 0] if array.shape[2] == 1 else array
    elif array.ndim != 2:
        raise ValueError(
            f"an image array is height × width, or height × width × 1 to 4 channels, not "
            f"{array.shape}. If channels come first, use np.moveaxis(image, 0, -1)."
        )
    check_size(array.shape[1], array.shape[0])
    if array.dtype.name == "bool":
        array = np.where(array, np.uint8(255), np.uint8(0))
    elif array.dtype.name == "uint16":
        array = (array >> 8).astype(np.uint8)
    elif array.dtype.name != "uint8":
        raise ValueError(
            f"pixels of type {array.dtype} have no known range. Scale them to uint8 or uint16."
        )
    return pillow().fromarray(array)
