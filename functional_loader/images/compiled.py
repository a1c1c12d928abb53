"""Calls the optional C library in native/. A call releases the GIL, and shares nothing."""

import ctypes
import functools
from ctypes import c_char_p, c_double, c_int, c_size_t, c_ssize_t, c_void_p
from pathlib import Path

import numpy as np

from functional_loader.images.stored import Box, Rgb, Size, Window


@functools.cache
def library() -> ctypes.CDLL | None:
    """The library, unless it was not built, or this machine lacks the libjpeg that it needs."""
    try:
        found = ctypes.CDLL(str(Path(__file__).with_name("native") / "libimages.so"))
    except OSError:
        return None
    found.fl_decode.argtypes = [c_char_p, c_size_t, *[c_int] * 5, c_void_p]
    source = c_void_p, c_int, c_int, c_ssize_t
    found.fl_resize.argtypes = [*source, *[c_double] * 4, c_int, c_void_p, c_int, c_int]
    return found


def decode(native: ctypes.CDLL, data: bytes, window: Window, shrink: int) -> Rgb | None:
    """A window of a JPEG. Returns None for a file that is unusual or corrupt."""
    left, top, right, bottom = window
    width, height = right - left, bottom - top
    out = np.empty((height, width, 3), np.uint8)
    failed = native.fl_decode(data, len(data), shrink, left, top, width, height, out.ctypes.data)
    return None if failed else out


def resize(native: ctypes.CDLL, pixels: Rgb, box: Box, size: Size, is_cubic: bool) -> Rgb:
    """`box` at `size`. A box whose edges are swapped gives a mirror image."""
    if pixels.strides[1:] != (3, 1):
        pixels = np.ascontiguousarray(pixels)
    out = np.empty((size[1], size[0], 3), np.uint8)
    source = pixels.ctypes.data, pixels.shape[1], pixels.shape[0], pixels.strides[0]
    if native.fl_resize(*source, *box, is_cubic, out.ctypes.data, *size):
        raise MemoryError(f"no memory to resize an image to {size[0]} × {size[1]} pixels.")
    return out
