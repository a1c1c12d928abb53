"""Antialiased resizing: by the compiled module, else by `cykooz.resizer`, else by Pillow.

All run on the calling thread, and they agree to within a grey level on average.
"""

import functools
from typing import Any

import numpy as np

from functional_loader.images import compiled
from functional_loader.images.orientation import Orientation
from functional_loader.images.stored import Box, PillowImage, Pixels, Rgb, Size, as_array, pillow


def backend() -> str:
    """Names what decodes JPEGs and resizes here: "compiled", "Pillow and cykooz" or "Pillow"."""
    return "compiled" if compiled.library() else "Pillow and cykooz" if _cykooz() else "Pillow"


def resize(pixels: Pixels, box: Box, size: Size, is_cubic: bool, turn: Orientation) -> Rgb:
    """Returns `box` at `size`, and then turned, as a new array."""
    if native := compiled.library():
        left, right = box[2::-2] if turn.mirror_x else box[::2]
        top, bottom = box[::-2] if turn.mirror_y else box[1::2]
        out = compiled.resize(native, as_array(pixels), (left, top, right, bottom), size, is_cubic)
        return out.swapaxes(0, 1).copy() if turn.swap else out
    image = pillow().fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    # Pillow holds a pixel in one 32-bit word, so it flips ten times as fast as NumPy.
    return as_array(turn.turn(_resize_image(image, box, size, is_cubic))).copy()


def _resize_image(image: PillowImage, box: Box, size: Size, is_cubic: bool) -> PillowImage:
    """Resizes without the compiled module: by `cykooz.resizer` if it is installed."""
    cykooz = _cykooz()
    if cykooz is None:
        filters = pillow().Resampling
        return image.resize(size, filters.BICUBIC if is_cubic else filters.BILINEAR, box)
    left, top, right, bottom = box
    kernel = cykooz.FilterType.catmull_rom if is_cubic else cykooz.FilterType.bilinear
    options = cykooz.ResizeOptions(
        resize_alg=cykooz.ResizeAlg.convolution(kernel),
        crop_box=cykooz.CropBox(left, top, right - left, bottom - top),
    )
    resized = pillow().new(image.mode, size, None)
    cykooz.Resizer().resize_pil(image, resized, options)  # Threads would queue for a shared one.
    return resized


@functools.cache
def _cykooz() -> Any:
    try:
        import cykooz_resizer
    except ImportError:
        return None
    return cykooz_resizer
