"""Helpers for readers whose records are decoded a block at a time, such as Parquet's."""

import contextlib
import errno
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from functional_loader._util.columns import from_blocks
from functional_loader._util.tensors import Array
from functional_loader._util.text import progress_bar
from functional_loader.errors import LoaderError, SourceError
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.file_source import RecordLayout
from functional_loader.storage.io_threads import concurrently


def survey(files: FileSet, inspect: Callable[[FileSet, int], Any]) -> list[Any]:
    """What `inspect` finds in each file. Remote files are inspected concurrently."""
    if len(files) == 1:
        return [inspect(files, 0)]
    with progress_bar("Counting records", len(files), "file") as bar:

        def one(file: int) -> Any:
            found = inspect(files, file)
            bar.update(1)
            return found

        return list((concurrently if files.remote else map)(one, range(len(files))))


def as_blocks(sizes: Array) -> Array | int:
    """A source's `blocks`: these sizes without zeros, or one integer if they are all equal."""
    sizes = sizes[sizes > 0]
    if len(sizes) and (sizes[:-1] == sizes[0]).all() and sizes[-1] <= sizes[0]:
        return int(sizes[0])
    return sizes


def check_range(start: int, stop: int, length: int) -> None:
    if not 0 <= start < stop <= length:
        raise IndexError(f"Records {start} to {stop} are no range of a source of {length} records.")


def overlaps(layout: RecordLayout, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each part that holds some of records `start` to `stop`, with the range of them in it."""
    check_range(start, stop, len(layout))
    while start < stop:
        part, place = layout.locate(start)
        count = min(stop - start, int(layout.counts[part]) - place)
        yield part, place, place + count
        start += count


def gather(
    layout: RecordLayout,
    indices: Sequence[int],
    read: Callable[[int, list[int]], Sequence[Any]],
    each: Callable[[Callable[[Any], Any], Sequence[Any]], Any] = map,
) -> list[Any]:
    """The records at `indices`, from one `read(part, places)` for each part that holds any."""
    parts, places = (array.tolist() for array in layout.locate_all(indices))
    rows_of = defaultdict(list)
    for row, part in enumerate(parts):
        rows_of[part].append(row)
    records: list[Any] = [None] * len(parts)
    found = each(lambda part: read(part, [places[row] for row in rows_of[part]]), list(rows_of))
    for rows, some in zip(rows_of.values(), found, strict=True):
        for row, record in zip(rows, some, strict=True):
            records[row] = record
    return records


class JoinedBlocks:
    """Several decoded blocks, indexed as one sequence of records."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts, self._layout = parts, RecordLayout([len(part) for part in parts])

    def __len__(self) -> int:
        return len(self._layout)

    def __getitem__(self, index: int) -> Any:
        part, place = self._layout.locate(index)
        return self._parts[part][place]

    def read_columns(self, indices: Array) -> Any:
        """The records at `indices` as columns, or None unless every block offers that."""
        if not all(hasattr(part, "read_columns") for part in self._parts):
            return None
        parts = self._parts
        return from_blocks(self._layout.bounds, indices, lambda n, own: parts[n].read_columns(own))


@contextlib.contextmanager
def blaming(what: Callable[[], str]) -> Iterator[None]:
    """Turns a format library's failure, whatever its type, into a `SourceError` about `what()`."""
    try:
        yield
    except LoaderError:
        raise
    except MemoryError as error:  # The data may be intact, so `on_error` must not skip it.
        raise SourceError(f"{what()}, or is too large for memory: {error}") from OSError(
            errno.ENOMEM, "out of memory"
        )
    except Exception as error:
        raise SourceError(f"{what()}: {str(error).strip()}") from error
