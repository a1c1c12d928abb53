"""Reads the numbers that an image stores, for masks and depth maps, which colour would ruin."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_loader.images.opening import BITS, load_file, metadata, unwrapped
from functional_loader.images.orientation import UPRIGHT, read_orientation
from functional_loader.images.stored import PillowImage

_PNG_DEPTH = 24  # The offset of the bits per channel, in a PNG's first chunk.


def stored_values(data: Any, exif: bool) -> NDArray[Any]:
    """A new array, height × width, with the channels last if there are several."""
    data = unwrapped(data)
    if isinstance(data, np.ndarray):
        return data.copy()
    image = load_file(data) if isinstance(data, bytes) else data
    values = _without_pillows_changes(np.asarray(image), image, data)
    turn = read_orientation(*metadata(image.info)) if exif else UPRIGHT
    return np.array(turn.turn_array(values), values.dtype.newbyteorder("="), order="C")


def _without_pillows_changes(values: NDArray[Any], image: PillowImage, data: Any) -> NDArray[Any]:
    is_png = image.format == "PNG" and isinstance(data, bytes)
    bits = data[_PNG_DEPTH] if is_png else getattr(image, "tag_v2", {}).get(BITS, [8])[0]
    if bits > 8 and values.itemsize == 1:
        raise OSError(
            f"image has several channels of {bits} bits, of which Pillow reads only 8. Decode it "
            "with OpenCV or tifffile, and pass the array."
        )
    if image.mode == "1":
        return values.astype(np.uint8)
    if image.mode == "L" and bits < 8:  # Pillow stretches these to the range of a byte.
        return np.asarray(values // np.uint8(255 // (2**bits - 1)))
    # Pillow holds the 16 bits of a PGM, and in older versions of a PNG, in 32.
    is_widened = image.mode == "I" and image.format in ("PPM", "PNG")
    return values.astype(np.uint16) if is_widened else values
