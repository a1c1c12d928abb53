"""What a source offers beyond `__len__` and `__getitem__`. Nothing else looks for its members."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader._util.arrays import Columns
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError


@dataclass(frozen=True, eq=False)
class Description:
    """The optional members of `fl.Source`, each `None` where the source lacks it."""

    source: Any
    columns: tuple["Description", ...] = ()
    """For a dict or a tuple of sources, each one's own description."""
    bulk_read: Callable[[Any], Any] | None = None
    read_block: Callable[[int, int], Any] | None = None
    blocks: int | Array | None = None
    record_name: Callable[[int], Any] | None = None
    identities: tuple[str, ...] = ()
    remote: bool = False
    is_array: bool = False
    """Whether a bulk read runs no user code, and gives a new array that nothing else refers to."""
    read_columns: Callable[[Array], Any] | None = None

    @property
    def leaves(self) -> list["Description"]:
        """The sources that are read: this one, or all its columns, however they are nested."""
        return [leaf for column in self.columns for leaf in column.leaves] or [self]

    @property
    def lengths(self) -> Any:
        """Asked for only when it is needed, since a reader may have to count."""
        offered = (getattr(leaf.source, "lengths", None) for leaf in self.leaves)
        return next((lengths for lengths in offered if lengths is not None), None)

    def join(self, values: Iterator[Any]) -> Any:
        """A record or a batch, from a value for each leaf."""
        if not isinstance(self.source, Columns):
            return next(values)
        return trees.with_leaves(self.source.tree, [c.join(values) for c in self.columns])

    def read_in_bulk(self, indices: Any) -> Any:
        """A leaf's records from one read, or `None` if it must be asked for each alone."""
        records = self.bulk_read(indices) if self.bulk_read else None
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
        records = self.read_in_bulk(indices)
        return [trees.fresh(self.source[i]) for i in indices] if records is None else records


def describe(source: Any) -> Description:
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
    bulk_read, read_block = _reader(source, "__getitems__"), _reader(source, "read_block")
    blocks, identity = _blocks(source, read_block is not None), getattr(source, "identity", None)
    return Description(
        source,
        (),
        bulk_read,
        None if blocks is None else read_block,
        blocks,
        _method(source, "record_name"),
        (identity,) if isinstance(identity, str) else (),
        getattr(source, "remote", False) is True,
        bulk_read is not None and _gathers(source),
        _reader(source, "read_columns"),
    )


def _depth(source: Any, name: str) -> int | None:
    """How far up from the object, through its classes, this attribute is defined."""
    spaces = (getattr(owner, "__dict__", {}) for owner in (source, *type(source).__mro__))
    return next((depth for depth, space in enumerate(spaces) if name in space), None)


def _method(source: Any, name: str) -> Callable[..., Any] | None:
    """Not one that `__getattr__` forwards: that would bypass a wrapper's own indexing."""
    found = None if _depth(source, name) is None else getattr(source, name)
    return found if callable(found) else None


def _reader(source: Any, name: str) -> Callable[..., Any] | None:
    """Nor an inherited one, where a subclass has changed `__getitem__` alone."""
    indexing = _depth(source, "__getitem__")
    overridden = indexing is not None and indexing < (_depth(source, name) or 0)
    return None if overridden else _method(source, name)


def _gathers(source: Any) -> bool:
    """The promise counts only from the class whose `__getitems__` is in use."""
    promised = _depth(source, "_is_array") == _depth(source, "__getitems__")
    return promised and source._is_array is True


def _blocks(source: Any, required: bool) -> int | Array | None:
    """A data set may have a `blocks` that means something else: only one that adds up counts."""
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
            f"source has blocks whose sizes do not add up to its {len(source)} records."
        )
    return None
