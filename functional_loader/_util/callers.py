"""Finds the place in the user's program that has called into this package."""

import sys
import warnings
from types import FrameType


def outside_frame() -> tuple[FrameType, int]:
    """The innermost frame outside this package, and its `stacklevel` as seen by the caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("functional_loader."):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str) -> None:
    """Gives a warning that names the user's line, however deep in the package it arises."""
    _, level = outside_frame()
    warnings.warn(message, stacklevel=level)
