"""Gives a build of the image module corrupt files and odd boxes. Usage: library, seed, rounds."""

import ctypes
import io
import sys
from collections import Counter
from unittest import mock

import numpy as np
from PIL import Image

from functional_loader.images import compiled
from tests.images.pictures import JPEGS, encode, photo

FILES = [*JPEGS.values(), encode(photo(), quality=100, optimize=True), encode(photo(), quality=3)]
FILES += [encode(photo(40, 30), restart_marker_blocks=1, optimize=True), encode(photo(1, 1))]
TELLING = [*b"\x00\x01\x02\x03\x0f\x10\x11\x21\x41\x44\xc0\xc2\xc4\xc9\xd0\xd3\xd9\xda\xdd\xf0\xff"]


def corrupt(data, rng):
    """Returns the file, and whether its header is as it was."""
    data, scan = bytearray(data), data.rindex(b"\xff\xda") + 14
    first, stop = (2, scan) if rng.random() < 0.5 else (scan, len(data))
    for _ in range(rng.integers(4)):
        at, length = rng.integers(first, stop), rng.choice([1, 1, 1, 2, 40])
        new = rng.bytes(length) if rng.random() < 0.5 else bytes([rng.choice(TELLING)]) * length
        data[at : at + (length if rng.random() < 0.8 else rng.integers(50))] = new
    if rng.random() < 0.1:
        data[rng.integers(first, stop) :] = b"\xff\xd9"[: rng.integers(3)]
    return bytes(data), first == scan


def by_pillow(data, shrink):
    width, height = (image := Image.open(io.BytesIO(data))).size
    size = -(-width // shrink), -(-height // shrink)
    whole = Image.frombytes(image.mode, size, data, "jpeg", image.mode, "", shrink, 0)
    return np.asarray(whole.convert("RGB"))


def decode_one(native, rng):
    data, has_its_header = corrupt(FILES[rng.integers(len(FILES))], rng)
    shrink = int(rng.choice([1, 1, 2, 4, 8]))
    (left, right), (top, bottom) = np.sort(rng.integers(0, 90 // shrink, (2, 2))).tolist()
    pixels = compiled.decode(native, data, (left, top, right + 1, bottom + 1), shrink)
    if pixels is None:
        return "left to Pillow"
    if not has_its_header or not data.endswith(b"\xff\xd9") or b"\xff\xc2" in data:
        return "decoded"
    try:
        expected = by_pillow(data, shrink)[top : bottom + 1, left : right + 1]
    except ValueError:  # Corruption below the window.
        return "decoded"
    assert np.array_equal(pixels, expected), (data.hex(), left, top, right, bottom, shrink)
    return "equal"


def resize_one(native, rng):
    height, width, *size = rng.choice([1, 2, 3, 5, 6, 7, 8, 9, 33, 150], 4).tolist()
    box = rng.choice([0, 1, *rng.random(3)], 4) * [width, height, width, height]
    pixels = np.full((height, width, 3), 255, np.uint8)[:: rng.choice([1, -1])]
    resized = compiled.resize(native, pixels, box.tolist(), size, bool(rng.integers(2)))
    assert (resized == 255).all()


if __name__ == "__main__":
    with mock.patch("ctypes.CDLL", return_value=ctypes.CDLL(sys.argv[1])):
        native = compiled.library()
    rng, outcomes = np.random.default_rng(int(sys.argv[2])), Counter()
    for _ in range(int(sys.argv[3])):
        outcomes[decode_one(native, rng)] += 1
        resize_one(native, rng)
    print(min(outcomes[kind] for kind in ("left to Pillow", "decoded", "equal")))
