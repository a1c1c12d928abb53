"""Random boxes, distributed as those of torchvision's `RandomResizedCrop`."""

import math

import numpy as np

from functional_loader.images.stored import Box, Size

_TRIES = 10


def draw_box(
    size: Size, scale: tuple[float, float], ratio: tuple[float, float], rng: "np.random.Generator"
) -> Box:
    """A box with a share of the area from `scale`, and a width over height from `ratio`."""
    (width, height), (smallest, largest), (narrowest, widest) = size, scale, ratio
    for _ in range(_TRIES):
        share, shape, x, y = rng.random(4).tolist()
        area = width * height * (smallest + share * (largest - smallest))
        aspect = narrowest * (widest / narrowest) ** shape  # Uniform in its logarithm.
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left, top = int(x * (width - w + 1)), int(y * (height - h + 1))
            return left, top, left + w, top + h
    # No draw fitted: take the largest central box with an allowed ratio.
    w = max(1, min(width, round(height * widest)))
    h = max(1, min(height, round(width / narrowest)))
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h
