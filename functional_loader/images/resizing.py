"""Antialiased bilinear resizing: by `cykooz.resizer` where it is installed, else by Pillow.

Both run on the calling thread, and they agree to within a grey level on average.
"""

import functools
import math
from typing import Any

from functional_loader.images.stored import Box, PillowImage, Size, StoredImage, pillow


def resize(stored: StoredImage, box: Box, size: Size) -> PillowImage:
    """Returns `box` at `size`, decoding no more rows than the filter reaches."""
    left, top, right, bottom = box
    reach = max(1.0, (bottom - top) / size[1])
    image = stored.top_rows(math.ceil(bottom + reach))
    cykooz = _cykooz()
    if cykooz is None:
        return image.resize(size, pillow().Resampling.BILINEAR, box)
    options = cykooz.ResizeOptions(
        resize_alg=cykooz.ResizeAlg.convolution(cykooz.FilterType.bilinear),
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
