"""Writes each format as its own tools do, and corrupts files in repeatable ways."""

import bz2
import gzip
import io
import lzma
import random
import struct
import tarfile

import google_crc32c
import numpy as np
import pyarrow

COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pyarrow.compress(data, "lz4", asbytes=True),
}


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def touch_all(root, names):
    """Each file holds its own name."""
    for name in names:
        write(root / name, name.encode(errors="surrogateescape"))


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    """A member is (name, bytes), or (name, type, link target)."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=format) as archive:
        for name, *rest in members:
            info = tarfile.TarInfo(name)
            if len(rest) == 1:
                info.size = len(rest[0])
                archive.addfile(info, io.BytesIO(rest[0]))
            else:
                info.type, info.linkname = rest
                archive.addfile(info)
    return output.getvalue()


def tfrecord_checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord_bytes(records):
    parts = [part for record in records for part in (struct.pack("<Q", len(record)), record)]
    return b"".join(part + tfrecord_checksum(part) for part in parts)


def write_megatron(prefix, documents, dtype="<u2", code=8):
    """A document is a list of sentences, each a list of tokens."""
    sentences = [np.array(sentence, dtype) for document in documents for sentence in document]
    sizes = [sentence.nbytes for sentence in sentences]
    index = [
        b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sentences), len(documents) + 1),
        np.array([len(sentence) for sentence in sentences], "<i4").tobytes(),
        np.cumsum([0, *sizes])[:-1].astype("<i8").tobytes(),
        np.cumsum([0, *map(len, documents)]).astype("<i8").tobytes(),
    ]
    write(prefix.with_name(prefix.name + ".idx"), b"".join(index))
    write(prefix.with_name(prefix.name + ".bin"), b"".join(map(bytes, sentences)))
    return prefix


def mutations(data, count):
    """Copies of `data` with bytes flipped, set, dropped or added, or with the end cut off."""
    generator = random.Random(0)
    filled = [at for at, byte in enumerate(data) if byte]
    for _ in range(count):
        at = (
            generator.choice(filled) if generator.random() < 0.7 else generator.randrange(len(data))
        )
        size = generator.choice([1, 1, 4, 8])
        yield generator.choice(
            [
                data[:at] + bytes([data[at] ^ 1 << generator.randrange(8)]) + data[at + 1 :],
                data[:at] + b"\xff" * size + data[at + size :],
                data[:at] + data[at + size :],
                data[:at] + generator.randbytes(size) + data[at:],
                data[:at],
            ]
        )


def chain(error):
    """The error and every error behind it, shown or not."""
    if error is None:
        return []
    return [error, *chain(error.__cause__), *chain(error.__context__)]


def is_skippable(error):
    """Whether `on_error` may take this error for one bad record."""
    while error is not None:
        if isinstance(error, OSError) and error.errno is not None:
            return False
        error = error.__cause__
    return True
