"""Saved states hold these checksums. The expected values follow docs/formats.md alone."""

import hashlib
import itertools
import struct

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.sources import ChunkedArray, Files, ImageFolder, Tokens

BUDGET = 4 * 2**20


def summed(*parts):
    data = b"".join(struct.pack("<q", part) if type(part) is int else part for part in parts)
    return int.from_bytes(hashlib.sha256(data).digest()[:6], "little")


def written(folder, sizes, extension):
    """The files' contents, and the checksum's first two integers."""
    names = [f"c/{n:04}.{extension}".encode() for n in range(len(sizes))]
    contents = [hashlib.shake_128(name).digest(n) for name, n in zip(names, sizes, strict=True)]
    (folder / "c").mkdir()
    for name, content in zip(names, contents, strict=True):
        (folder / name.decode()).write_bytes(content)
    offsets = itertools.accumulate(map(len, names), initial=0)
    listed = b"".join([*(struct.pack("<q", offset) for offset in offsets), *names])
    return contents, (len(names), summed(hashlib.sha256(listed).digest()))


def note(source):
    return dict(fl.source(source).init().carry)["~data"]


def spread(items):
    last = len(items) - 1
    return items if len(items) <= 1024 else [items[i * last // 1023] for i in range(1024)]


@pytest.mark.parametrize("sizes", [[3 * 2**20, 100], [5000] * 1100])
def test_the_checksum_of_files_with_many_records(sizes, tmp_path):
    contents, head = written(tmp_path, sizes, "bin")
    chosen, excerpts = spread(contents), []
    parts = min(max(64 // len(chosen), 1), 16)
    width = BUDGET // len(chosen) // parts
    for data in chosen:
        starts = [(2 * i + 1) * len(data) // (2 * parts) - width // 2 for i in range(parts)]
        excerpts += [data] if len(data) <= parts * width else [data[s : s + width] for s in starts]
    assert note(Tokens(tmp_path, 4, "u1")) == (*head, summed(*sizes, *excerpts))


def test_the_checksum_of_whole_files(tmp_path):
    sizes = [BUDGET + 1, 3 * 2**20, 10, 3 * 2**20]
    contents, head = written(tmp_path, sizes, "jpg")
    expected = summed(*sizes, contents[1], contents[3])
    assert note(Files(tmp_path)) == (*head, expected)
    assert note(ImageFolder(tmp_path, ["b", "c"])) == (*head, summed(expected, 1, 1, 1, 1))


def test_the_checksum_of_an_array_store():
    values = np.arange(300 * 4).reshape(300, 4)
    runs = [values[start : start + 64].tobytes() for start in (0, 118, 236)]
    assert note(ChunkedArray(values)) == (0, 0, summed(values[0].tobytes(), *runs))
