"""What a user is told of windows that take too much memory, or that keep giving nothing."""

import warnings
from collections.abc import Callable
from math import log2

from functional_loader.errors import PipelineError

_LARGE, _LARGE_IN_ALL = 2**28, 2**30
"""Bytes in one window, and in all those that a pipeline holds at once."""

_BARREN_SAMPLES, _BARREN_WINDOWS = 2_000_000, 256
"""So many in a row with no output are taken for a mistake, which would otherwise be a hang."""


def excess(size: int, windows: int) -> float:
    """Above 1 if it is too much to hold this many windows of `size` bytes each."""
    return max(size / _LARGE, size * windows / _LARGE_IN_ALL)


def warn_of_size(size: int, windows: int, samples: int, label: str) -> None:
    """The default windows count samples, whatever their size, and are part of the format."""
    smaller = 2 ** max(int(log2(samples / excess(size, windows) / 4)), 0)
    each = f", and {windows} parts or lanes hold one each" if windows > 1 else ""
    warnings.warn(
        f"A window of {samples:,} samples takes about {size / 1e6:,.0f} MB{each}. Give "
        f"window={smaller} to {label}. That changes the order, so do it as a run begins.",
        stacklevel=1,
    )


def check_barren(windows: int, samples: int, why: Callable[[], str]) -> None:
    """For a run of `windows` that gave no output, each made of this many samples."""
    if windows >= max(_BARREN_SAMPLES // samples, _BARREN_WINDOWS):
        raise PipelineError(
            f"Giving up after {windows * samples:,} samples in a row: {why()}. If that is as it "
            "should be, leave those records out with a subset."
        )
