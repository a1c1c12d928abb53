"""Makes images small once, for a cache to store, so that every epoch decodes less or nothing."""

import dataclasses
import io
from typing import Any

from functional_loader._util.arguments import (
    check_fields,
    count,
    is_integer,
    optional,
    refusal,
    switch,
)
from functional_loader.images.decoding import Upright
from functional_loader.images.stored import Rgb, pillow

# A crop passes over whole restart intervals outside its box. Each marker costs a few bytes.
_BLOCKS_PER_RESTART = 2


@dataclasses.dataclass(frozen=True)
class Shrink:
    """Brings an image's shorter side down to `size`, for `map`. A smaller image keeps its size.

    Args:
        size: The most pixels on the shorter side. The proportions are kept.
        quality: From 1 to 100, to get the bytes of a JPEG that crops decode quickly. By default
            the result is RGB uint8, height × width × 3.
        exif: Whether to turn the image upright first, as its EXIF orientation says.

    Examples:
        >>> import numpy as np
        >>> Shrink(256)(np.zeros((375, 500, 3), np.uint8)).shape
        (256, 341, 3)
    """

    size: int
    quality: int | None = None
    exif: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        check_fields(self, size=count, quality=optional(_percent), exif=switch)

    def __call__(self, image: Any) -> Rgb | bytes:
        """Takes what `decode` takes."""
        upright = Upright(image, self.exif)
        (width, height), shorter = upright.size, min(upright.size)
        size = width * self.size // shorter, height * self.size // shorter
        is_larger = shorter > self.size
        pixels = upright.resized((0, 0, width, height), size) if is_larger else upright.whole()
        if self.quality is None:
            return pixels
        file = io.BytesIO()
        options = {"quality": self.quality, "restart_marker_blocks": _BLOCKS_PER_RESTART}
        pillow().fromarray(pixels).save(file, "JPEG", optimize=True, **options)
        return file.getvalue()


def _percent(what: str, value: Any) -> int:
    if not is_integer(value) or value > 100:
        raise refusal(what, value, "None, or an integer from 1 to 100")
    return int(value)
