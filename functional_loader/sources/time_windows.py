"""Windows of neighbouring rows, which never cross an episode. Memory grows only with episodes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from functional_loader._util import hashing, trees
from functional_loader._util.arrays import ArrayRows, Columns
from functional_loader._util.tensors import Array, is_tensor, to_numpy
from functional_loader._util.text import progress_bar
from functional_loader.errors import PipelineError
from functional_loader.sources.adapters.adapt import as_source
from functional_loader.sources.adapters.chunked import without_labels
from functional_loader.sources.adapters.description import describe
from functional_loader.sources.protocol import Source
from functional_loader.storage.block_reads import as_blocks, check_range
from functional_loader.storage.file_source import RecordLayout, checked_index

# JOINED: Builds time windows from rows. One read asks for each row, of each column, at most once.


_NUMBERS = (np.ndarray, np.generic, int, float, complex, list)


@dataclass(frozen=True)
class WindowRows:
    """A source of the windows around some rows.

    Attributes:
        rows: The source of the rows.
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
        own, first, last = self.places[np.asarray(indices)].T
        wanted = {name: own[:, None] + offsets for name, offsets in self.offsets.items()}
        rows = {name: at.clip(first[:, None], last[:, None]) for name, at in wanted.items()}
        read = _from_columns if isinstance(self.rows, Columns) else _from_records
        records = read(self.rows, own, rows)
        if self.pad:
            for name, at in wanted.items():
                for record, is_pad in zip(records, at != rows[name], strict=True):
                    record[f"{name}_is_pad"] = is_pad
        return records


class Excerpt:
    """The rows of a source from `start` on, under the indices that they have there."""

    def __init__(self, rows: Source, start: int) -> None:
        self._rows, self._start = rows, start

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return describe(self._rows).read([index - self._start for index in indices])


def _from_columns(source: Columns, own: Array, rows: dict[Any, Array]) -> list[dict[Any, Any]]:
    fields = {}
    for name, branch in source.tree.items():
        at = rows.get(name, own)
        distinct, inverse = np.unique(at.ravel(), return_inverse=True)
        column = branch if trees.children(branch) is None else Columns(branch)
        values, inverse = describe(column).read(distinct.tolist()), inverse.reshape(at.shape)
        if isinstance(values, np.ndarray):
            fields[name] = list(values[inverse])
        elif name in rows:
            fields[name] = [_stack([values[i] for i in window]) for window in inverse.tolist()]
        else:
            fields[name] = [values[i] for i in inverse.tolist()]
    return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]


def _from_records(source: Source, own: Array, rows: dict[Any, Array]) -> list[dict[Any, Any]]:
    distinct = np.unique(np.concatenate([own, *(at.ravel() for at in rows.values())])).tolist()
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


def _stack(values: list[Any]) -> Any:
    """Numbers of one shape become an array with time first. Anything else stays a list."""
    branches = [trees.children(value) for value in values]
    trees_of = [found for found in branches if found is not None]
    if len(trees_of) == len(values) and all(b.keys() == trees_of[0].keys() for b in trees_of):
        stacked = {key: _stack([found[key] for found in trees_of]) for key in trees_of[0]}
        return trees.rebuild(values[0], stacked)
    if not all(isinstance(value, _NUMBERS) or is_tensor(value) for value in values):
        return values
    try:
        array = np.array([to_numpy(value) for value in values])
    except ValueError:
        return values
    return values if array.dtype.kind in "OSUT" else array


# JOINED: Where each episode begins, in memory that grows with the episodes and not with the rows.


_IDS_AT_ONCE, _RECORDS_AT_ONCE = 2**16, 2**10


def episode_bounds(source: Source | Columns, episodes: Any) -> Array:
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


def check_fields(source: Source | Columns, names: list[Any]) -> list[Any]:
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
    check_fields(source, [name])
    step = _IDS_AT_ONCE if isinstance(source, Columns) else _RECORDS_AT_ONCE
    with progress_bar("Finding episodes", len(source), "row") as bar:
        for start in range(0, len(source), step):
            rows = list(range(start, min(start + step, len(source))))
            if isinstance(source, Columns):
                yield describe(source.tree[name]).read(rows)
            else:
                yield [record[name] for record in describe(source).read(rows)]
            bar.update(len(rows))


def _runs(pieces: Iterator[Any], rows: int) -> Array:
    """The bounds of the runs of equal ids."""
    starts, at, last = [], 0, None
    for piece in pieces:
        ids = np.asarray(piece).reshape(len(piece), -1)
        if (ids != ids).any():
            raise PipelineError("An episode's id is NaN. Give every row the id of its episode.")
        begins = last is None or (ids[0] != last).any()
        starts.append(at + np.flatnonzero(np.append(begins, (ids[1:] != ids[:-1]).any(axis=1))))
        at, last = at + len(ids), ids[-1]
    return np.concatenate([*starts, [rows]])


_SMALL_ROW = 4096  # Bytes of an array's row that may be copied into a block beside decoded ones.


class TimeWindows:
    """For each row of a source, a dict in which some fields hold their neighbouring rows too.

    Args:
        source: Anything that `fl.source` takes whose records are dicts, in order of time.
        offsets: For each field to stack, the distances of its rows from the window's own row.
            Other fields keep the value of that row.
        episodes: The name of a field that identifies each row's episode, such an id for each row,
            or the length of each episode. By default, all rows are one episode.
        edge: "drop" leaves out a window that would reach past its episode. "pad" repeats the
            episode's first or last row, and marks the repeats in `<field>_is_pad`.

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
        edge: Literal["drop", "pad"] = "drop",
    ) -> None:
        if edge not in ("drop", "pad"):
            raise PipelineError(f'edge must be "drop" or "pad", not {edge!r}.')
        self._source = without_labels(as_source(source))
        self._offsets, self._edge = checked_offsets(offsets), edge
        columns = describe(self._source).leaves
        fields = check_fields(self._source, list(offsets))
        if edge == "pad" and (taken := [n for n in offsets if f"{n}_is_pad" in fields]):
            raise PipelineError(f'edge="pad" would replace the field {taken[0]}_is_pad. Rename it.')
        self._bounds = episode_bounds(self._source, episodes)
        reach = np.concatenate([[0], *(self._offsets.values() if edge == "drop" else ())])
        self._skipped, lengths = -int(reach.min()), np.diff(self._bounds)
        self._layout = RecordLayout(np.maximum(lengths - np.ptp(reach), 0))
        if not len(self) and len(self._source):
            raise PipelineError(
                f"No window fits: the offsets span {np.ptp(reach) + 1} rows, and the longest "
                f'episode has {lengths.max()}. Use nearer offsets, or edge="pad".'
            )
        others = [column.source for column in columns if not column.read_block]
        small = (isinstance(c, ArrayRows) and c.array[:1].nbytes <= _SMALL_ROW for c in others)
        if len(others) < len(columns) and all(small):
            self.read_block = self._read_block

    def __len__(self) -> int:
        return len(self._layout)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([checked_index(index, len(self))])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return self._windows(self._source, self._places(indices)).__getitems__(range(len(indices)))

    def __repr__(self) -> str:
        return f"TimeWindows({list(self._offsets)}, edge={self._edge!r}, records={len(self)})"

    @property
    def blocks(self) -> Array | int:
        """How many windows have their own row in each of the source's blocks, if it has any."""
        rows = len(self._source)
        columns = [column for column in describe(self._source).leaves if column.blocks is not None]
        decoded = [column for column in columns if column.read_block]
        if not columns:
            raise AttributeError("The source of these windows has no blocks.")
        # The finest blocks: those of a column of small rows could hold gigabytes of another.
        size: Any = max((c.blocks for c in decoded or columns), key=lambda b: _count(b, rows))
        if np.ndim(size) == 0 and (size == 1 or len(self) == rows):
            return int(size)
        edges = np.arange(0, rows, size) if np.ndim(size) == 0 else np.cumsum(size) - size
        episode = self._bounds[:-1].searchsorted(edges, "right") - 1
        within = edges - self._bounds[episode] - self._skipped
        before = self._layout.bounds[episode] + within.clip(0, self._layout.counts[episode])
        return as_blocks(np.diff(before, append=len(self)))

    @property
    def identity(self) -> str:
        """A digest of the source's identity, the episodes, the offsets and the edge."""
        sources = sorted(describe(self._source).identities)
        offsets = sorted((str(name), at.tolist()) for name, at in self._offsets.items())
        bounds = hashing.digest_bytes(np.unique(self._bounds).astype("<i8").tobytes())
        return f"{hashing.digest(sources, offsets, bounds, self._edge):016x}"

    @property
    def remote(self) -> bool:
        """Whether reads wait on a network."""
        return describe(self._source).remote

    def record_name(self, index: int) -> str:
        """The name of the window's own row."""
        row = int(self._places([index])[0, 0])
        return f"window at {(describe(self._source).record_name or 'row {}'.format)(row)}"

    def _places(self, indices: Sequence[int]) -> Array:
        episode, place = self._layout.locate_all(indices)
        first, stop = self._bounds[episode], self._bounds[episode + 1]
        return np.stack([first + self._skipped + place, first, stop - 1], axis=1)

    def _windows(self, rows: Any, places: Array) -> WindowRows:
        return WindowRows(rows, self._offsets, self._edge == "pad", places)

    def _read_block(self, start: int, stop: int) -> WindowRows:
        check_range(start, stop, len(self))
        places = self._places(range(start, stop))

        def excerpt(column: Any, offsets: Any) -> Excerpt:
            first = int(np.clip(places[0, 0] + np.min(offsets), *places[0, 1:]))
            last = int(np.clip(places[-1, 0] + np.max(offsets), *places[-1, 1:]))
            if isinstance(column, ArrayRows):
                rows: Any = column.array[first : last + 1].copy()
            else:
                rows = column.read_block(first, last + 1)
            return Excerpt(ArrayRows(rows) if isinstance(rows, np.ndarray) else rows, first)

        if not isinstance(self._source, Columns):
            reach = np.concatenate([[0], *self._offsets.values()])
            return self._windows(excerpt(self._source, reach), places)
        excerpts = [
            excerpt(column, self._offsets.get(name, 0))
            for name, branch in self._source.tree.items()
            for _, column in trees.leaves(branch)
        ]
        return self._windows(Columns(trees.with_leaves(self._source.tree, excerpts)), places)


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
