"""Windows of neighbouring rows, which never cross an episode. Memory grows only with episodes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from functional_loader import hashing, trees
from functional_loader.errors import PipelineError
from functional_loader.sources.adapters.adapt import as_source
from functional_loader.sources.adapters.arrays import ArrayRows, Columns
from functional_loader.sources.adapters.chunked import without_labels
from functional_loader.sources.adapters.description import describe
from functional_loader.sources.formats.episodes import check_fields, episode_bounds
from functional_loader.sources.formats.window_rows import Excerpt, WindowRows
from functional_loader.sources.storage.block_reads import as_blocks, check_range
from functional_loader.sources.storage.layout import RecordLayout, checked_index
from functional_loader.tensors import Array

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
