"""A small data set in each format, for the tests of what all readers promise."""

from typing import NamedTuple

import numpy as np

from functional_loader import sources
from tests.sources.writers import tar_bytes, tfrecord_bytes, write, write_megatron

GROUPS = {"a": [0, 1, 2], "b": [], "c": [3, 4]}
NUMBERS = range(5)


class Example(NamedTuple):
    """`open(paths, **options)` gives `records`. `names` are the files, in order."""

    open: object
    names: list
    records: list


def plain(records):
    return [record.tolist() if isinstance(record, np.ndarray) else record for record in records]


def grouped(folder, extension, encode):
    return [write(folder / f"{name}.{extension}", encode(GROUPS[name])).name for name in GROUPS]


def files(folder):
    names = [write(folder / f"{n} %.txt", b"x" * n).name for n in NUMBERS]
    return Example(sources.Files, names, [{"path": names[n], "data": b"x" * n} for n in NUMBERS])


def tokens(folder):
    names = grouped(folder, "bin", lambda group: np.repeat(group, 2).astype("<u2").tobytes())
    return Example(
        lambda paths, **options: sources.Tokens(paths, 2, "<u2", **options),
        names,
        [[n, n] for n in NUMBERS],
    )


def documents(folder):
    write_megatron(folder / "a", [[[n] * (n + 1)] for n in NUMBERS])
    return Example(
        lambda paths, **options: sources.Documents(paths[0], **options),
        ["a.bin", "a.idx"],
        [[n] * (n + 1) for n in NUMBERS],
    )


def tar(folder):
    names = grouped(folder, "tar", lambda group: tar_bytes([(f"{n}.x", b"x" * n) for n in group]))
    return Example(sources.Tar, names, [{"__key__": str(n), "x": b"x" * n} for n in NUMBERS])


def json_lines(folder):
    names = grouped(folder, "jsonl", lambda group: b"".join(b'{"n": %d}\n' % n for n in group))
    return Example(sources.JsonLines, names, [{"n": n} for n in NUMBERS])


def text_lines(folder):
    names = grouped(folder, "txt", lambda group: b"".join(b"line %d\n" % n for n in group))
    return Example(sources.TextLines, names, [f"line {n}" for n in NUMBERS])


def tfrecord(folder):
    names = grouped(folder, "tfrecord", lambda group: tfrecord_bytes([b"x" * n for n in group]))
    return Example(sources.TFRecord, names, [b"x" * n for n in NUMBERS])


def image_folder(folder):
    for n in NUMBERS:
        write(folder / f"{n // 3}/{n}.jpg", b"x" * n)
    return Example(
        lambda paths, **options: sources.ImageFolder(str(paths[0])[: -len("0/0.jpg")], **options),
        [f"{n // 3}/{n}.jpg" for n in NUMBERS],
        [{"image": b"x" * n, "label": n // 3} for n in NUMBERS],
    )


WITHOUT_LISTING = [files, tokens, documents, tar, json_lines, text_lines, tfrecord]
FORMATS = [*WITHOUT_LISTING, image_folder]
