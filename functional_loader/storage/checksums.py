"""Checksums by which a resume tells whether a source's files have been rewritten.

A checksum depends only on the files' relative names and contents, so it is the same for a copy on
another disk or in a bucket. Its cost is bounded: it covers the sizes of up to 16,384 files, and a
few MiB of up to 1,024. Saved states hold checksums, so docs/formats.md fixes every number here.
"""

import errno
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util import trees
from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.storage import recording
from functional_loader.storage.fetching import lacks_ranges
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.io_threads import concurrently
from functional_loader.storage.listing import list_files
from functional_loader.storage.locations import is_url, unsigned

_MOST_SIZES, _MOST_FILES, _MOST_BYTES = 16384, 1024, 2**22
_EXCERPTS, _MOST_EXCERPTS_OF_A_FILE = 64, 16
_RUNS, _LONGEST_RUN = 3, 64


class Checksum(NamedTuple):
    """Three integers that stand for the first files of a source.

    To tell added files from changed ones, compute it again for a saved number of `files`.

    Attributes:
        files: How many files it covers.
        names: A digest of their names. Only checksums of the same names can be compared.
        contents: A digest of their sizes and of some of their bytes.
    """

    files: int
    names: int
    contents: int


def of_files(files: FileSet, count: int | None = None) -> Checksum:
    """The checksum of the first `count` files, from excerpts of them. By default, of all."""
    return _checksum(files, count, _excerpts)


def of_urls(parts: Sequence[Any]) -> Checksum | None:
    """The checksum of evenly spaced files of a list. None unless these are all URLs."""
    chosen = [parts[at] for at in _spread(len(parts), _MOST_FILES)]
    if not all(isinstance(part, str) and is_url(part) for part in chosen):
        return None
    return of_files(list_files(chosen))


def of_whole_files(files: FileSet, count: int | None = None) -> Checksum:
    """As `of_files`, for a source whose records are files, and which can only read them whole."""
    return _checksum(files, count, _some_whole)


def of_records(source: Any) -> Checksum:
    """The checksum of an array whose files only its library knows, from some of its records.

    It is kept on the source, since each read may decode a large chunk.
    """
    if "_checksum" not in vars(source):
        source._checksum = of_first_records(source, len(source))
    return Checksum(*source._checksum)


def of_first_records(source: Any, length: int) -> Checksum:
    """What `of_records` gave when the array had only this many records."""
    parts = _record_bytes(source, [0]) if length else []
    run = min(max(_MOST_BYTES // _RUNS // max(sum(map(len, parts)), 1), 1), _LONGEST_RUN, length)
    for start in _spread(length - run + 1, _RUNS) if length else ():
        parts += _record_bytes(source, list(range(start, start + run)))
    return Checksum(0, 0, _digest(parts))


def with_values(checksum: Checksum, values: Array) -> Checksum:
    """`checksum`, also covering integers that the records depend on, such as their labels."""
    parts = [_integers([checksum.contents]), _integers(values)]
    return checksum._replace(contents=_digest(parts))


def share(files: FileSet, compute: Callable[[FileSet], Checksum]) -> None:
    """Puts remote files' checksum in a manifest that is being written, or takes it from one."""
    if not files.remote or not (recording.being_read() or recording.being_written()):
        return
    versions = [unsigned(files.location(file)) for file in range(len(files))], files.versions()
    question = json.dumps([compute.__name__, versions])
    if recording.being_written():
        recording.record("checksum", question, json.dumps(compute(files)).encode())
        return
    stored = recording.recall("checksum", question)
    if stored:
        files.checksums[len(files)] = Checksum(*json.loads(stored))


def _checksum(
    files: FileSet, count: int | None, read: Callable[[FileSet, list[int]], list[bytes]]
) -> Checksum:
    count = len(files) if count is None else count
    if count not in files.checksums:
        names = files.names_digest(count)
        sizes = files.sizes_of(_spread(count, _MOST_SIZES))
        try:
            with recording.using(None):
                samples = read(files.uncached(), _spread(count, _MOST_FILES)) if count else []
            contents = _digest([_integers(sizes), *samples])
        except SourceError as error:
            if not lacks_ranges(error):
                raise
            names, contents = b"no ranges" + names, _digest([_integers(sizes)])
        files.checksums[count] = Checksum(count, _digest([names]), contents)
    return Checksum(*files.checksums[count])


def _excerpts(files: FileSet, chosen: list[int]) -> list[bytes]:
    """Each file's share of the bytes, as excerpts from the middles of equal parts of it."""
    parts = min(max(_EXCERPTS // len(chosen), 1), _MOST_EXCERPTS_OF_A_FILE)
    width = _MOST_BYTES // len(chosen) // parts
    ranges = []
    for file in chosen:
        size = files.size(file)
        if size <= parts * width:
            ranges.append((file, 0, size))
            continue
        for part in range(parts):
            start = (2 * part + 1) * size // (2 * parts) - width // 2
            ranges.append((file, start, start + width))
    return files.read_ranges(*zip(*ranges, strict=True))


def _some_whole(files: FileSet, chosen: list[int]) -> list[bytes]:
    """Evenly spaced ones of the files, as many as the bytes allow."""
    sizes = dict(zip(chosen, files.sizes_of(chosen), strict=True))
    small = [file for file, size in sizes.items() if 0 <= size <= _MOST_BYTES]
    stride = sum(sizes[file] for file in small) // _MOST_BYTES + 1

    def content(file: int) -> bytes:
        return _unless_corrupt(lambda: [files.content(file)])[0]

    return list((concurrently if files.remote else map)(content, small[::stride]))


def _record_bytes(source: Any, indices: list[int]) -> list[bytes]:
    def read() -> list[bytes]:
        records = source.__getitems__(indices)
        arrays = (np.asarray(leaf) for record in records for _, leaf in trees.leaves(record))
        return [repr(a.tolist()).encode() if a.dtype.kind in "OT" else a.tobytes() for a in arrays]

    return _unless_corrupt(read)


def _unless_corrupt(read: Callable[[], list[bytes]]) -> list[bytes]:
    """A bad record must fail in its own step, where `on_error` or a subset can leave it out."""
    try:
        return read()
    except SourceError as error:
        if getattr(error.__cause__, "errno", None) not in (None, errno.ENOENT):
            raise
        return [b""]


def _spread(count: int, most: int) -> list[int]:
    """Up to `most` evenly spaced numbers below `count`, with the first and the last."""
    if count <= most:
        return list(range(count))
    return [step * (count - 1) // (most - 1) for step in range(most)]


def _integers(values: Iterable[int] | Array) -> bytes:
    return np.asarray(values, "<i8").tobytes()


def _digest(parts: Iterable[bytes]) -> int:
    """48 bits, which any JSON reader keeps."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest()[:6], "little")
