"""Windows of neighbouring rows, which never cross an episode or a gap in time.

`TimeWindows` decides where the windows lie, in memory that grows with the episodes and not with the
rows. `WindowRows` builds them: arrays in one gather, and any other column with one read that asks
for each row at most once.
"""

import copy
import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from functional_loader._util import arguments, hashing, trees
from functional_loader._util.arrays import ArrayRows, Columns, stacks
from functional_loader._util.columns import Ragged, from_records, values_of
from functional_loader._util.tensors import Array, is_tensor, to_numpy
from functional_loader._util.text import progress_bar
from functional_loader.errors import PipelineError
from functional_loader.sources.adapters.adapt import as_source
from functional_loader.sources.adapters.chunked import XarrayRows, derives_from, without_labels
from functional_loader.sources.adapters.description import describe, unchunked
from functional_loader.sources.protocol import Source
from functional_loader.sources.window_axis import (
    Spacing,
    WindowAxis,
    dealt,
    gaps_in,
    split_into,
    time_coordinate,
)
from functional_loader.storage.block_reads import as_blocks, check_range
from functional_loader.storage.file_source import checked_index

Edge = Literal["drop", "pad"]

_NUMBERS = (np.ndarray, np.generic, int, float, complex, list)
_IDS_AT_ONCE, _RECORDS_AT_ONCE = 2**16, 2**10
_SMALL_ROW = 4096  # An array with rows up to this many bytes is copied into each decoded block.


class TimeWindows:
    """For each row of a source, a dict in which some fields hold their neighbouring rows too.

    Args:
        source: Anything that `fl.source` takes whose records are dicts, in order of time.
        offsets: For each field to stack, the distances of its rows from the window's own row.
            Other fields keep the value of that row.
        episodes: The name of a field that identifies each row's episode, such an id for each row,
            or the length of each episode. By default, all rows are one episode.
        edge: "drop" leaves out a window that would reach past its episode. "pad" repeats the
            episode's first or last row, and marks the repeats in `<field>_is_pad`. A pair gives
            the past's and the future's, as in `("pad", "drop")`.
        stride: The distance from one window's own row to the next one's.
        too_short: What becomes of an episode that is too short for any window: "error" or "skip".
        gaps: What becomes of a gap in the rows' times: "error", "split" to treat it as the end of
            an episode, or "ignore".

    A gap is a step backwards, or one of over 1.5 times the median step. The times are an xarray
    time coordinate, a data frame's `DatetimeIndex`, or a table's only column of dates. With times
    in any other form, mark the gaps with `episodes`. For long windows over an array in short
    chunks, `Patches` decodes far less.

    Examples:
        >>> windows = TimeWindows({"x": np.arange(5), "y": np.arange(5) * 10}, {"x": [-1, 0]})
        >>> len(windows), windows[0]["x"].tolist(), int(windows[0]["y"])
        (4, [0, 1], 10)
    """

    def __init__(
        self,
        source: Any,
        offsets: Mapping[str, Iterable[int]],
        episodes: Any = None,
        edge: Edge | tuple[Edge, Edge] = "drop",
        *,
        stride: int = 1,
        too_short: Literal["error", "skip"] = "error",
        gaps: Literal["error", "split", "ignore"] = "error",
    ) -> None:
        sides = edge if arguments.is_pair(edge) else (edge, edge)
        past, future = (arguments.one_of("edge", side, "drop", "pad") for side in sides)
        self._edge = past if past == future else (past, future)
        self._too_short = arguments.one_of("too_short", too_short, "error", "skip")
        labelled = as_source(source)
        self._source, self._offsets = without_labels(labelled), checked_offsets(offsets)
        fields = _checked_fields(self._source, list(offsets))
        taken = [f"{name}_is_pad" for name in offsets if f"{name}_is_pad" in fields]
        if taken and self._edge != "drop":
            raise PipelineError(f'edge="pad" would replace the field {taken[0]}. Rename it.')

        self._reach = np.concatenate([[0], *self._offsets.values()])
        spacing = Spacing(
            before=-int(self._reach.min()) if past == "drop" else 0,
            after=int(self._reach.max()) if future == "drop" else 0,
            stride=arguments.integer("stride", stride),
        )
        bounds = _episode_bounds(self._source, episodes)
        bounds = np.unique(bounds) if len(self._source) else np.zeros(2, np.int64)
        # A window of one row crosses no gap.
        needs_times = gaps == "split" or (gaps == "error" and self._reach.any())
        name, times = _times_of(source, labelled) if needs_times else (None, None)
        cuts = gaps_in(times, bounds[:-1], gaps, name)
        self._place(WindowAxis(bounds[:-1], bounds[1:], spacing, cuts))

    def _place(self, axis: WindowAxis) -> None:
        """Makes these the windows, unless that would lose whole episodes unasked."""
        self._axis = axis
        span = axis.spacing.before + axis.spacing.after + 1
        if not len(axis) and len(self._source):
            longest = np.diff(axis.segments()).max(initial=0)
            raise PipelineError(
                f"No window fits: the offsets span {span} rows, and the longest episode has "
                f'{longest}. Use nearer offsets, or edge="pad".'
            )
        if self._too_short == "error" and axis.count_short():
            raise PipelineError(
                f"{axis.count_short():,} of the {len(axis.firsts):,} episodes are too short for a "
                f'window of {span} rows. Pass too_short="skip" to leave them out, or pad them: '
                'edge="pad", or edge=("pad", "drop") for the past alone.'
            )
        self._offer_read_block()

    def _offer_read_block(self) -> None:
        """Sets `read_block` if the source decodes blocks, and its other columns are small."""
        columns = describe(self._source).leaves
        others = [column.source for column in columns if not column.read_block]
        if len(others) < len(columns) and all(map(_has_small_rows, others)):
            self.read_block = self._read_block

    def __len__(self) -> int:
        return len(self._axis)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([checked_index(index, len(self))])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return self._windows(self._source, self._places(indices)).__getitems__(range(len(indices)))

    def __repr__(self) -> str:
        short = self._axis.count_short()
        dropped = f", short episodes dropped={short}" if short else ""
        fields = list(self._offsets)
        return f"TimeWindows({fields}, edge={self._edge!r}, records={len(self)}{dropped})"

    def split(
        self, fractions: Any, key: int = 0, *, along: Literal["episode", "time"] | None = None
    ) -> Any:
        """Sources of windows that share no row: a tuple for a list of fractions, or else a dict.

        Args:
            fractions: Each part's share of the episodes, or of each episode's rows.
            key: Decides which episodes fall to which part.
            along: "episode" deals out whole episodes at random. "time" cuts every episode into
                consecutive stretches. By default "episode", unless there is only one.
        """
        count = len(self._axis.firsts)
        along = along or ("episode" if count > 1 else "time")
        arguments.one_of("split's along", along, "episode", "time")

        def part_between(low: float, high: float) -> TimeWindows:
            part = copy.copy(self)
            if along == "time":
                part._place(self._axis.share(low, high))
            else:
                part._place(self._axis.only(dealt(count, low, high, key, "episode")))
            return part

        return split_into(fractions, part_between)

    @property
    def overlaps(self) -> bool:
        """Whether neighbouring windows reach over the same rows."""
        return bool(np.ptp(self._reach) >= self._axis.spacing.stride)

    @property
    def blocks(self) -> Array | int:
        """How many windows have their own row in each of the source's blocks, if it has any."""
        rows = len(self._source)
        columns = [column for column in describe(self._source).leaves if column.blocks is not None]
        decoded = [column for column in columns if column.read_block]
        if not columns:
            raise AttributeError("The source of these windows has no blocks.")
        # The finest blocks: those of a column of small rows could hold gigabytes of another.
        offered = [column.blocks for column in decoded or columns]
        size: Any = max(offered, key=lambda blocks: _count(blocks, rows))
        if np.ndim(size) == 0 and (size == 1 or len(self) == rows):
            return int(size)
        starts = np.arange(0, rows, size) if np.ndim(size) == 0 else np.cumsum(size) - size
        return as_blocks(np.diff(self._axis.count_before(starts), append=len(self)))

    @property
    def identity(self) -> str:
        """A digest of the source's identity, the episodes, the offsets, the edge and the stride."""
        sources = sorted(describe(self._source).identities)
        offsets = sorted((str(name), at.tolist()) for name, at in self._offsets.items())
        segments, stride = self._axis.segments(), self._axis.spacing.stride
        described = [sources, offsets, _digest(np.union1d(segments, [0])), self._edge]
        # These enter only where they matter, so that states saved without them still fit.
        if stride > 1 or np.diff(segments).sum() < len(self._source):
            described += [stride, _digest(segments)]
        return f"{hashing.digest(*described):016x}"

    @property
    def remote(self) -> bool:
        """Whether reads wait on a network."""
        return describe(self._source).remote

    def read_columns(self, indices: Array) -> Any:
        """The windows at `indices` as columns, or None where they must be read one by one."""
        return self._windows(self._source, self._places(indices)).read_columns(slice(None))

    def record_name(self, index: int) -> str:
        """The name of the window's own row."""
        row = int(self._places([index])[0, 0])
        name_of = describe(self._source).record_name
        return f"window at {name_of(row) if name_of else f'row {row}'}"

    def _places(self, indices: Sequence[int] | Array) -> Array:
        own, first, stop = self._axis.places(indices)
        return np.array([own, first, stop - 1]).T

    def _windows(self, rows: Any, places: Array) -> "WindowRows":
        return WindowRows(rows, self._offsets, self._edge != "drop", places)

    def _unchunked(self) -> "TimeWindows":
        source = unchunked(self._source)
        if source is self._source:
            return self
        other = copy.copy(self)
        other._source = source
        vars(other).pop("read_block", None)
        other._offer_read_block()
        return other

    def _read_block(self, start: int, stop: int) -> "WindowRows":
        """These windows, over a decoded copy of just the rows that they reach."""
        check_range(start, stop, len(self))
        places = np.ascontiguousarray(self._places(np.arange(start, stop)))

        def excerpt(column: Any, offsets: Any) -> Excerpt:
            first = int(np.clip(places[0, 0] + np.min(offsets), *places[0, 1:]))
            last = int(np.clip(places[-1, 0] + np.max(offsets), *places[-1, 1:]))
            if isinstance(column, ArrayRows):
                rows: Any = column.array[first : last + 1].copy()
            else:
                rows = column.read_block(first, last + 1)
            return Excerpt(ArrayRows(rows) if isinstance(rows, np.ndarray) else rows, first)

        if not isinstance(self._source, Columns):
            records = excerpt(self._source, self._reach)
            records.columns = _table_columns(
                records.rows, np.arange(len(records.rows)), self._offsets
            )
            return self._windows(records, places)
        excerpts = [
            excerpt(column, self._offsets.get(name, 0))
            for name, branch in self._source.tree.items()
            for _, column in trees.leaves(branch)
        ]
        return self._windows(Columns(trees.with_leaves(self._source.tree, excerpts)), places)


class Excerpt:
    """The rows of a source from `start` on, under the indices that they have there.

    Attributes:
        columns: If the rows are a table's, perhaps the same rows as `_table_columns` gives them.
    """

    def __init__(self, rows: Any, start: int) -> None:
        self.rows, self.start = rows, start
        self.columns: dict[Any, Any] | None = None

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return describe(self.rows).read([index - self.start for index in indices])


@dataclass(frozen=True)
class WindowRows:
    """A source of the windows around some rows.

    Attributes:
        rows: The source of the rows.
        pad: Whether a window may reach past its episode.
        places: For each window: its own row, and the first and the last row of its episode.
    """

    rows: Any
    offsets: Mapping[Any, Array]
    pad: bool
    places: Array

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> dict[Any, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[Any, Any]]:
        if not len(indices):
            return []
        own, rows, pad_marks = self._rows_of(np.asarray(indices))
        if isinstance(self.rows, Columns):
            fields = _read_fields(self.rows, own, rows)
            by_record = zip(*fields.values(), strict=True)
            records = [dict(zip(fields, values, strict=True)) for values in by_record]
        elif isinstance(self.rows, Excerpt) and self.rows.columns:
            records = _gather_records(self.rows, self.rows.columns, own, rows)
        else:
            records = _read_records(self.rows, own, rows)
        for name, marks in pad_marks.items():
            for record, is_pad in zip(records, marks, strict=True):
                record[name] = is_pad
        return records

    def read_columns(self, indices: Array | slice) -> Any:
        """These windows as columns, or None where they must be read one by one."""
        own, rows, pad_marks = self._rows_of(indices)
        if isinstance(self.rows, Columns):
            fields = _read_fields(self.rows, own, rows)
            columns = {name: from_records(values) for name, values in fields.items()}
            return None if any(each is None for each in columns.values()) else columns | pad_marks
        if isinstance(self.rows, Excerpt):
            table, start = self.rows.columns, self.rows.start
            own, rows = own - start, {name: at - start for name, at in rows.items()}
        else:
            distinct = _distinct(own, rows)
            table = _table_columns(self.rows, distinct, self.offsets)
            own = distinct.searchsorted(own)
            rows = {name: distinct.searchsorted(at) for name, at in rows.items()}
        if table is None:
            return None
        return {name: _take(table[name], rows.get(name, own)) for name in table} | pad_marks

    def _rows_of(self, indices: Any) -> tuple[Array, dict[Any, Array], dict[str, Array]]:
        """The windows' own rows, each stacked field's rows, and the `<field>_is_pad` fields."""
        own, first, last = self.places[indices].T
        wanted = {name: own[:, None] + offsets for name, offsets in self.offsets.items()}
        if not self.pad:
            return own, wanted, {}
        rows = {name: at.clip(first[:, None], last[:, None]) for name, at in wanted.items()}
        return own, rows, {f"{name}_is_pad": at != rows[name] for name, at in wanted.items()}


def _read_fields(source: Columns, own: Array, rows: dict[Any, Array]) -> dict[Any, Any]:
    """Each field's value in every window, as an array or a list."""
    fields = {}
    for name, branch in source.tree.items():
        at = rows.get(name, own)
        held, start = (branch.rows, branch.start) if type(branch) is Excerpt else (branch, 0)
        if isinstance(held, ArrayRows) and stacks(held.array):
            fields[name] = held.__getitems__(at - start if start else at)  # type: ignore[arg-type]
            continue
        distinct, inverse = np.unique(at.ravel(), return_inverse=True)
        column = branch if trees.children(branch) is None else Columns(branch)
        values, inverse = describe(column).read(distinct.tolist()), inverse.reshape(at.shape)
        if isinstance(values, np.ndarray):
            fields[name] = values[inverse]
        elif name in rows:
            fields[name] = [_stack([values[i] for i in window]) for window in inverse.tolist()]
        else:
            fields[name] = [values[i] for i in inverse.tolist()]
    return fields


def _read_records(source: Source, own: Array, rows: dict[Any, Array]) -> list[dict[Any, Any]]:
    """The windows over a source whose records are dicts."""
    distinct = _distinct(own, rows).tolist()
    read = describe(source).read(distinct)
    found = {row: read[number] for number, row in enumerate(distinct)}
    records = [dict(found[row]) for row in own.tolist()]
    for name, at in rows.items():
        for row, record in found.items():
            if name not in record and row in at:
                raise PipelineError(f"Row {row} has no field {name!r}, which offsets names.")
        for record, window in zip(records, at.tolist(), strict=True):
            record[name] = _stack([found[row][name] for row in window])
    return records


def _gather_records(
    table: Excerpt, columns: dict[Any, Any], own: Array, rows: dict[Any, Array]
) -> list[dict[Any, Any]]:
    """The same as `_read_records`, where the stacked fields can be taken from arrays."""
    records = list(map(dict, table.__getitems__(own.tolist())))
    for name, at in rows.items():
        for record, window in zip(records, at - table.start, strict=True):
            record[name] = _take(columns[name], window)
    return records


def _distinct(own: Array, rows: dict[Any, Array]) -> Array:
    return np.unique(np.concatenate([own, *(at.ravel() for at in rows.values())]))


def _table_columns(table: Any, rows: Array, stacked: Iterable[Any]) -> dict[Any, Any] | None:
    """Rows of a table as arrays and lists, from which windows can be gathered.

    None unless the table offers columns and the `stacked` ones are numbers. A table of encoded
    files is refused too, since this would be a second copy of them.
    """
    read_columns = describe(table).read_columns
    columns = read_columns(rows) if read_columns else None
    if not isinstance(columns, dict):
        return None
    columns = trees.map_leaves(_array_or_list, columns)
    for name in stacked:
        for _, column in trees.leaves(columns.get(name)):
            if not isinstance(column, np.ndarray) or column.dtype.kind not in "biufc":
                return None
    has_files = any(isinstance(column[0], bytes) for _, column in trees.leaves(columns))
    return None if has_files else dict(columns)


def _array_or_list(column: Any) -> Array | list[Any]:
    if isinstance(column, Ragged) and (column.lengths == column.lengths[0]).all():
        return column.values.reshape(len(column.lengths), column.lengths[0])
    return column if isinstance(column, np.ndarray) else values_of(column)


def _take(column: Any, at: Array) -> Any:
    if isinstance(column, np.ndarray):
        return column.take(at, axis=0)
    if isinstance(column, list):
        return list(map(column.__getitem__, at.tolist()))
    return trees.map_leaves(lambda leaf: _take(leaf, at), column)


def _stack(values: list[Any]) -> Any:
    """Numbers of one shape become an array with time first. Anything else stays a list."""
    branches = [trees.children(value) for value in values]
    nested = [found for found in branches if found is not None]
    if len(nested) == len(values) and all(each.keys() == nested[0].keys() for each in nested):
        stacked = {key: _stack([found[key] for found in nested]) for key in nested[0]}
        return trees.rebuild(values[0], stacked)
    if not all(isinstance(value, _NUMBERS) or is_tensor(value) for value in values):
        return values
    try:
        array = np.array([to_numpy(value) for value in values])
    except ValueError:
        return values
    return values if array.dtype.kind in "OSUT" else array


def _times_of(given: Any, source: Any) -> tuple[Any, Array | None]:
    """The name and the values of the rows' times, or Nones if the source does not show them."""
    index = getattr(given, "index", None)
    if derives_from(index, "pandas", "DatetimeIndex"):
        return index.name or "the index", index.values  # type: ignore[union-attr]
    if not isinstance(source, Columns):
        return _time_column(source)
    dates = []
    for name, column in source.tree.items():
        if isinstance(column, XarrayRows):
            dim = column.layout.dims[0]
            times = time_coordinate(column.labelled, dim)
            if times is not None:
                return dim, times
        elif isinstance(column, ArrayRows) and column.array.dtype.kind == "M":
            dates.append((name, column.array))
    return dates[0] if len(dates) == 1 and dates[0][1].ndim == 1 else (None, None)


def _time_column(table: Any) -> tuple[Any, Array | None]:
    """The only column of dates in a table that can read one column alone, as `Parquet` can."""
    if not callable(getattr(type(table), "column", None)) or not len(table):
        return None, None
    first = table[0]
    names = [name for name in first if isinstance(first[name], datetime.date | np.datetime64)]
    return (names[0], table.column(names[0])) if len(names) == 1 else (None, None)


def _has_small_rows(column: Any) -> bool:
    return isinstance(column, ArrayRows) and column.array[:1].nbytes <= _SMALL_ROW


def _digest(rows: Array) -> int:
    return hashing.digest_bytes(rows.astype("<i8").tobytes())


def _episode_bounds(source: Source | Columns, episodes: Any) -> Array:
    """Each episode's first row, and then the number of rows."""
    rows = len(source)
    if episodes is None:
        return np.array([0, rows])
    if isinstance(episodes, str):
        return _runs(_field(source, episodes), rows)
    given = to_numpy(episodes)
    if given.shape[:1] == (rows,):
        return _runs((given[at : at + _IDS_AT_ONCE] for at in range(0, rows, _IDS_AT_ONCE)), rows)
    if given.ndim == 1 and given.dtype.kind in "iu" and (given >= 0).all() and given.sum() == rows:
        return np.concatenate([[0], np.cumsum(given, dtype=np.int64)])
    raise PipelineError(
        f"episodes must be a field's name, an id for each of the {rows} rows, or lengths that add "
        f"up to {rows}, not {given.dtype} values of shape {given.shape}. "
        "If they are where the episodes end, pass np.diff(ends, prepend=0)."
    )


def _checked_fields(source: Source | Columns, names: list[Any]) -> list[Any]:
    """The fields of the source's records, which must include `names`."""
    if not isinstance(source, Columns) and not len(source):
        return names
    record = source.tree if isinstance(source, Columns) else source[0]
    if not isinstance(record, Mapping):
        raise PipelineError(
            f"TimeWindows needs records that are dicts, not {type(record).__name__}. "
            'Name the fields by passing a dict of columns, as in {"x": array}.'
        )
    for name in names:
        if name not in record:
            raise PipelineError(f"The records have no field {name!r}, only {list(record)}.")
    return list(record)


def _field(source: Source | Columns, name: str) -> Iterator[Any]:
    """A field's value in every row, in batches."""
    _checked_fields(source, [name])
    step = _IDS_AT_ONCE if isinstance(source, Columns) else _RECORDS_AT_ONCE
    with progress_bar("Finding episodes", len(source), "row") as bar:
        for start in range(0, len(source), step):
            rows = list(range(start, min(start + step, len(source))))
            if isinstance(source, Columns):
                yield describe(source.tree[name]).read(rows)
            else:
                yield [record[name] for record in describe(source).read(rows)]
            bar.update(len(rows))


def _runs(batches: Iterator[Any], rows: int) -> Array:
    """The bounds of the runs of equal ids."""
    starts, at, last = [], 0, None
    for batch in batches:
        ids = np.asarray(batch).reshape(len(batch), -1)
        if (ids != ids).any():
            raise PipelineError("An episode's id is NaN. Give every row the id of its episode.")
        begins = last is None or (ids[0] != last).any()
        changes = (ids[1:] != ids[:-1]).any(axis=1)
        starts.append(at + np.flatnonzero(np.append(begins, changes)))
        at, last = at + len(ids), ids[-1]
    return np.concatenate([*starts, [rows]])


def _count(blocks: Any, rows: int) -> float:
    return len(blocks) if np.ndim(blocks) else rows / int(blocks)


def checked_offsets(
    offsets: Mapping[str, Iterable[int]], argument: str = "offsets"
) -> dict[str, Array]:
    example = 'as in {"state": [-1, 0], "action": range(8)}'
    if not isinstance(offsets, Mapping) or not offsets:
        raise PipelineError(f"{argument} must give each field's distances in rows, {example}.")
    checked = {}
    for name, given in offsets.items():
        steps = list(given) if isinstance(given, Iterable) and not isinstance(given, set) else []
        if not steps or not all(isinstance(n, int | np.integer) and abs(n) < 2**61 for n in steps):
            raise PipelineError(
                f"The offsets of {name!r} must be a list of whole numbers of rows, {example}, "
                f"not {given!r:.80}."
            )
        checked[name] = np.array(steps, np.int64)
    return checked
