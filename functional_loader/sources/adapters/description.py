"""Finds out what a source offers beyond `__len__` and `__getitem__`.

The optional members of `fl.Source` are looked up here and nowhere else. A member counts only if it
is sure to give what `__getitem__` gives, so wrapping or subclassing a source is always safe.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from functional_loader._util import trees
from functional_loader._util.arrays import Columns
from functional_loader._util.columns import from_records
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Description:
    """The optional members of `fl.Source`, each `None` where the source lacks it."""

    source: Any
    columns: tuple["Description", ...] = ()
    """For a dict or a tuple of sources, each one's own description."""
    getitems: Callable[[Any], Any] | None = None
    read_block: Callable[[int, int], Any] | None = None
    blocks: int | Array | None = None
    record_name: Callable[[int], Any] | None = None
    identities: tuple[str, ...] = ()
    remote: bool = False
    is_array: bool = False
    """Whether a bulk read runs no user code, and gives a new array that nothing else refers to."""
    read_columns: Callable[[Array], Any] | None = None
    """Gives records as in `_util/columns.py`. An array has it too: its rows are a column."""
    reads_alone: bool = False
    """Whether `__getitem__` gives a large record that nothing else refers to. Read just before its
    use, such a record needs no copy, and is still in the processor's cache."""

    stored_ranges: Callable[[Array], Iterator[Any]] | None = None
    """For our own readers of uncompressed records at a URL: see `storage/prefetching.py`."""

    @property
    def leaves(self) -> list["Description"]:
        """The sources that are read: this one, or all its columns, however they are nested."""
        return [leaf for column in self.columns for leaf in column.leaves] or [self]

    @property
    def lengths(self) -> Any:
        """Each record's length, if a leaf states it. That may be slow, so it is not stored here."""
        offered = (getattr(leaf.source, "lengths", None) for leaf in self.leaves)
        return next((lengths for lengths in offered if lengths is not None), None)

    @property
    def overlaps(self) -> bool:
        """Whether any leaf says that its neighbouring records share data."""
        return any(getattr(leaf.source, "overlaps", False) is True for leaf in self.leaves)

    @property
    def fetches_blocks(self) -> bool:
        """Whether this leaf has `read_block` at a URL, to save requests, and not on a disk."""
        readers = list(self._own_readers())
        fetching = [getattr(reader, "_fetches_blocks", False) for reader in readers]
        pairs = zip(readers, fetching, strict=True)
        return any(fetching) and all(own or not hasattr(r, "read_block") for r, own in pairs)

    @property
    def is_compressed(self) -> bool:
        """Whether this leaf must decode a block to give a record, wherever its files are."""
        return self.read_block is not None and not self.fetches_blocks

    def lengths_of(self, field: Any) -> Any:
        """`lengths` for a stage that measures only this field. None stands for any field."""
        measure = _method(self.source, "lengths_of")
        return measure(field) if measure and field is not None else self.lengths

    def file_sets(self) -> list[Any]:
        """The `FileSet`s that the package's own readers keep in `_files`, alone or in a list."""
        found = []
        for reader in self._own_readers():
            files = getattr(reader, "_files", [])
            found += files if isinstance(files, list) else [files]
        return found

    def checksums(self) -> list[tuple[int, int, int]]:
        """What stands for the contents of the package's own readers. This reads a few MiB.

        A reader that has no `_checksums()` gets the checksums of its `_files`.
        """
        found = []
        for reader in self._own_readers():
            if hasattr(reader, "_checksums"):
                found += reader._checksums()
            elif hasattr(reader, "_files"):
                from functional_loader.storage.checksums import of_files

                found += map(of_files, Description(reader).file_sets())
        return found

    def earlier_checksums(self, files: Sequence[int], records: int) -> list[Any] | None:
        """What `checksums` gave with only so many `files` in each reader, and so many `records`.

        None if a reader cannot tell, as one that makes its records of another source's.
        """
        readers = [leaf.source for leaf in self.leaves if leaf.checksums()]
        if len(readers) != len(files) or not all(hasattr(r, "_earlier_checksum") for r in readers):
            return None
        pairs = zip(readers, files, strict=True)
        return [reader._earlier_checksum(count, records) for reader, count in pairs]

    def earlier_identities(self) -> dict[int, str]:
        """A cache's identity after each of its deliveries, by its number of records then."""
        known = _method(self.source, "_earlier_identities")
        return dict(known()) if known else {}

    def resume_advice(self) -> list[str]:
        """What the readers and their files say of arguments that give an earlier release's records.

        Finding out may read the files, so it is asked only for an error's message.
        """
        askable = [*self._own_readers(), *self.file_sets()]
        advice = (getattr(each, "_resume_advice", None) for each in askable)
        return [text for text in advice if text]

    def _own_readers(self) -> Iterator[Any]:
        """The package's own sources among the leaves. A wrapper keeps its source in `_source`."""
        for leaf in self.leaves:
            modules = (kind.__module__ for kind in type(leaf.source).__mro__)
            if not any(module.startswith("functional_loader.") for module in modules):
                continue
            if hasattr(leaf.source, "_source"):
                yield from describe(leaf.source._source)._own_readers()
            else:
                yield leaf.source

    def join(self, values: Iterator[Any]) -> Any:
        """A record or a batch, from a value for each leaf."""
        if not isinstance(self.source, Columns):
            return next(values)
        return trees.with_leaves(self.source.tree, [column.join(values) for column in self.columns])

    def read_rows(self, indices: Any) -> Any:
        """A leaf's records from one read, or `None` if it must be asked for each alone."""
        records = self.getitems(indices) if self.getitems else None
        if records is None or self.is_array:
            return records
        if isinstance(records, dict | tuple) or len(records) != len(indices):
            return None  # Some libraries give columns here, and not records.
        if not isinstance(records, np.ndarray):
            records = [records[row] for row in range(len(indices))]
        return trees.fresh(records)  # The source may use this memory again for its next read.

    def read(self, indices: Sequence[int]) -> Any:
        """The records at `indices`, with one read for each leaf that can do that."""
        if self.columns:
            rows = zip(*(leaf.read(indices) for leaf in self.leaves), strict=True)
            return [self.join(iter(row)) for row in rows]
        records = self.read_rows(indices)
        return [trees.fresh(self.source[i]) for i in indices] if records is None else records


def describe(source: Any) -> Description:
    """The description of a source, or of a dict or tuple of sources."""
    if isinstance(source, Columns):
        columns = tuple(map(describe, source.columns))
        return Description(
            source,
            columns,
            record_name=next(filter(None, (column.record_name for column in columns)), None),
            identities=tuple(identity for column in columns for identity in column.identities),
            remote=any(column.remote for column in columns),
            is_array=all(column.is_array for column in columns),
        )
    getitems, read_block = _reader(source, "__getitems__"), _reader(source, "read_block")
    read_columns = _reader(source, "read_columns")
    blocks = _blocks(source, required=read_block is not None)
    identity = getattr(source, "identity", None)
    is_array = getitems is not None and _is_array(source)
    if is_array and read_columns is None:
        read_columns = partial(_rows_as_columns, getitems)
    return Description(
        source,
        getitems=getitems,
        read_block=None if blocks is None else read_block,
        blocks=blocks,
        record_name=_method(source, "record_name"),
        identities=(identity,) if isinstance(identity, str) else (),
        remote=getattr(source, "remote", False) is True,
        is_array=is_array,
        read_columns=read_columns,
        stored_ranges=_stored_ranges(source),
        reads_alone=_reads_alone(source),
    )


def unchunked(source: Any) -> Any:
    """The source with no blocks from netCDF4 variables, as the choice `unchunked` reads it.

    A source that holds no chunked netCDF4 variable is returned itself.
    """
    if isinstance(source, Columns):
        columns = list(map(unchunked, source.columns))
        is_same = all(new is old for new, old in zip(columns, source.columns, strict=True))
        return source if is_same else Columns(trees.with_leaves(source.tree, columns))
    convert = _method(source, "_unchunked")
    return convert() if convert else source


def _rows_as_columns(getitems: Any, indices: Array) -> Any:
    return from_records(getitems(indices))


def _depth(source: Any, name: str) -> int | None:
    """Where an attribute is defined: 0 on the object, 1 on its class, and more on a base."""
    namespaces = (getattr(owner, "__dict__", {}) for owner in (source, *type(source).__mro__))
    return next((depth for depth, names in enumerate(namespaces) if name in names), None)


def _method(source: Any, name: str) -> Callable[..., Any] | None:
    """The source's own method. One from `__getattr__` would bypass a wrapper's indexing."""
    found = None if _depth(source, name) is None else getattr(source, name)
    return found if callable(found) else None


def _reader(source: Any, name: str) -> Callable[..., Any] | None:
    """A method that reads records, unless a subclass overrides only `__getitem__`."""
    indexing = _depth(source, "__getitem__")
    is_overridden = indexing is not None and indexing < (_depth(source, name) or 0)
    return None if is_overridden else _method(source, name)


def _is_array(source: Any) -> bool:
    """Whether the class whose `__getitems__` is in use promises what `is_array` means."""
    is_same_class = _depth(source, "_is_array") == _depth(source, "__getitems__")
    return is_same_class and source._is_array is True


def _reads_alone(source: Any) -> bool:
    """Whether the source promises what `reads_alone` means. A subclass may read otherwise."""
    is_own = type(source).__module__.startswith("functional_loader.")
    return is_own and getattr(source, "__dict__", {}).get("_reads_alone") is True


def _stored_ranges(source: Any) -> Callable[..., Any] | None:
    """The method of that name, if the source is remote and its records need no block decoded."""
    if getattr(source, "remote", False) is not True:
        return None
    is_compressed = hasattr(source, "read_block") and not getattr(source, "_fetches_blocks", False)
    return None if is_compressed else _reader(source, "_stored_ranges")


def _blocks(source: Any, required: bool) -> int | Array | None:
    """The size of every block, or of each one.

    A data set's `blocks` may mean something else, so sizes that do not add up are ignored, unless
    they are `required` because the source has `read_block`.
    """
    stated = getattr(source, "blocks", None)
    if isinstance(stated, int | np.integer) and stated > 0:
        return int(stated)
    is_array = isinstance(stated, np.ndarray) and stated.ndim == 1 and stated.dtype.kind in "iu"
    is_list = isinstance(stated, list | tuple) and all(hasattr(n, "__index__") for n in stated)
    if is_array or is_list:
        sizes = np.asarray(stated, np.int64)
        if (sizes >= 0).all() and sizes.sum() == len(source):
            return sizes
    if stated is not None and required:
        raise PipelineError(
            f"source has blocks whose sizes do not add up to its {len(source)} records. Set blocks "
            "to the records in every block, or to a list with the records in each."
        )
    return None


_YIELDING_FAILURES: dict[int, Callable[..., Any]] = {}
"""By the id of a function of `stream_reader`. A wrapper around it is not found, as it must run."""


def stream_reader(
    suffixes: Sequence[str], yielding_failures: Callable[..., Any] | None = None
) -> Callable[[F], F]:
    """Decorates one of the package's `read` functions for `fl.stream`.

    Args:
        suffixes: The files that it takes from a folder. Users set this attribute on their own.
        yielding_failures: What a stream calls in its place. It yields a `SourceError` for a bad
            sample, since a generator that has raised cannot go on to the next.
    """

    def register(read: F) -> F:
        vars(read)["suffixes"] = suffixes
        if yielding_failures:
            _YIELDING_FAILURES[id(read)] = yielding_failures
        return read

    return register


def yielding_failures(read: Callable[..., Any]) -> Callable[..., Any]:
    """The form of `read` that goes on after a bad sample, or else `read` itself."""
    return _YIELDING_FAILURES.get(id(read), read)
