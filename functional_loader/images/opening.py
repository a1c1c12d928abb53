"""Opens encoded bytes, a Pillow image or an array as 8-bit RGB or grey.

A bad file is an `OSError` with no errno, which marks it as the record's fault and not the
machine's. No Pillow global is changed, and none lets a cut-off file of a common format pass.
"""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_loader.images.jpeg import open_jpeg
from functional_loader.images.stored import CUT_OFF, PillowImage, StoredImage, check_size, pillow

# Pillow's decoders that never ask for more than a whole file holds. Others read until its end.
_EXACT_DECODERS = ("zip", "gif", "raw", "jpeg", "tga_rle", "pcx")


def open_image(image: Any) -> StoredImage:
    """Returns any accepted input as a stored image. The input is left as it was."""
    if isinstance(image, bytes | bytearray | memoryview):
        data = bytes(image)
        return open_jpeg(data) or _from_pillow(_load_file(data))
    if isinstance(image, pillow().Image):
        return _from_pillow(image)
    if not hasattr(image, "__array__"):
        raise TypeError(
            f"expected encoded bytes, a Pillow image or an array, not {type(image).__name__}. "
            'For one field of a sample pass field="image"; for a path, read its bytes first.'
        )
    array = np.asarray(image)
    if array.ndim == 1 and array.dtype == np.uint8:
        return open_image(array.tobytes())
    return _from_pillow(_array_to_pillow(array))


class _File(io.BytesIO):
    """Refuses a read past its end, which Pillow forgives if `LOAD_TRUNCATED_IMAGES` is set."""

    strict = False
    cut_off = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        # A large read of pixels may come back short. A short header field means a cut-off file.
        if self.strict and size and size > len(data) and (size <= 8 or not data):
            self.cut_off = True
            raise OSError(CUT_OFF)
        return data


def _load_file(data: bytes) -> PillowImage:
    if not data:
        raise OSError("image file is empty. Copy or download it again.")
    file = _File(data)
    try:
        image = pillow().open(file)
    except MemoryError:
        raise
    except (pillow().DecompressionBombError, pillow().DecompressionBombWarning) as error:
        raise OSError(f"image is too large: {error} Store a smaller copy.") from error
    except Exception as error:
        raise OSError(
            f"image file is truncated, damaged or in no format that Pillow reads: its "
            f"{len(data):,} bytes begin with {data[:16]!r}."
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
        damaged = f"image file is damaged: {error}. Copy or download it again."
        raise OSError(CUT_OFF if file.cut_off else damaged) from error
    return image


def _from_pillow(image: PillowImage) -> StoredImage:
    check_size(*image.size)
    image.load()  # A PNG may keep its EXIF block after the pixels.
    exif = image.info.get("exif")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _array_to_pillow(_deep_pixels(image))  # `convert` would clip these to white.
    elif image.mode not in ("RGB", "L"):
        # Pillow warns when a palette with alpha goes straight to RGB.
        image = (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
    return StoredImage(image.size, exif if isinstance(exif, bytes) else b"", lambda rows: image)


def _deep_pixels(image: PillowImage) -> NDArray[Any]:
    pixels = np.asarray(image)
    # Pillow holds some 16-bit files, such as PGM, in 32 bits.
    is_16_bit = image.mode == "I" and pixels.min() >= 0 and pixels.max() < 2**16
    return pixels.astype(np.uint16) if is_16_bit else pixels


def _array_to_pillow(array: NDArray[Any]) -> PillowImage:
    if array.ndim == 3 and 1 <= array.shape[2] <= 4:
        array = array[..., :3] if array.shape[2] >= 3 else array[..., 0]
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
