"""The patches of one volume: how they are numbered, grouped into tiles, and cut out.

A tile is a box of whole chunks, and owns the patches that start in it. Patches are numbered tile by
tile, so that a tile's patches are one block: a run of records that is decoded together. Tiles, and
the patches within a tile, are in row-major order. The choice of tiles decides the order of the
records, so it is a stored format: see docs/formats.md.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.sources.patches.variables import Variable
from functional_loader.sources.window_axis import WindowAxis

# A tile grows until chunks are decoded at most this often on average, or it would pass this size.
_MOST_DECODES, _MOST_GROWN_BYTES = 2, 2**25
# Variables that are chunked differently share tiles that suit them all, up to this size.
_MOST_SHARED_BYTES = 2**28


class Cutter(NamedTuple):
    """Makes records from the part of a volume that is in memory.

    Attributes:
        origin: Where that part begins, on each axis.
        size: The length of a patch on each axis.
        pad: Whether records have the field "is_pad".
        extra: Fields that all records have.
    """

    variables: dict[Any, Variable]
    origin: list[int]
    size: list[int]
    pad: bool
    extra: dict[str, Any]

    def record(self, start: Sequence[int], stop: Sequence[int]) -> dict[Any, Any]:
        """The patch from `start` to `stop`, padded to its size. Its arrays may be views."""
        bounds = zip(start, stop, self.origin, strict=True)
        slices = [slice(low - origin, high - origin) for low, high, origin in bounds]
        record = {name: each.array[each.box(slices)] for name, each in self.variables.items()}
        if self.pad:
            self._pad(record, [high - low for low, high in zip(start, stop, strict=True)])
        record["start"] = np.array(start, np.int64)
        return record | self.extra

    def _pad(self, record: dict[Any, Any], lengths: list[int]) -> None:
        is_pad = np.ones(self.size, bool)
        is_pad[tuple(map(slice, lengths))] = False
        record["is_pad"] = is_pad
        for name, variable in self.variables.items():
            for axis, length, size in zip(variable.axes, lengths, self.size, strict=True):
                if axis is not None and length < size:
                    record[name] = record[name].take(np.arange(size), axis, mode="clip")


class Tile:
    """A decoded block: some of the patches that start at every combination of `starts`."""

    def __init__(
        self, cutter: Cutter, starts: list[Array], stops: list[Array], patches: range
    ) -> None:
        self._cutter, self._starts, self._stops, self._patches = cutter, starts, stops, patches

    def __len__(self) -> int:
        return len(self._patches)

    def __getitem__(self, index: int) -> dict[Any, Any]:
        rest, start, stop = self._patches[index], [], []
        for starts, stops in zip(self._starts[::-1], self._stops[::-1], strict=True):
            rest, place = divmod(rest, len(starts))
            start.append(starts.item(place))
            stop.append(stops.item(place))
        return self._cutter.record(start[::-1], stop[::-1])


class Grid:
    """The patches of one volume.

    Attributes:
        is_chunked: Whether any variable is decoded by the chunk.
        tiles: For each axis, the number of the first patch of each tile, and then the total.
    """

    def __init__(self, whole: Cutter, axes: list[WindowAxis]) -> None:
        self.whole, self.axes = whole, axes
        chunked = [each for each in whole.variables.values() if _is_chunked(each)]
        self.is_chunked = bool(chunked)
        self.tiles = [np.array([0, len(axis)]) for axis in axes]
        if chunked and len(self):
            self.tiles = self._choose_tiles(chunked)

    def __len__(self) -> int:
        return math.prod(map(len, self.axes))

    def block_sizes(self) -> Array:
        """The number of patches in each tile."""
        sizes: Array = functools.reduce(np.multiply.outer, map(np.diff, self.tiles))
        return sizes.ravel()

    def locate(self, indices: Array) -> tuple[Array, Array, Array]:
        """Where these patches start and stop, as a row for each, and the number of their tiles."""
        tiles, rest = self._tiles_of(indices)
        starts = np.empty((len(indices), len(self.axes)), np.int64)
        stops = np.empty_like(starts)
        for axis in reversed(range(len(self.axes))):
            first, following = self.tiles[axis][tiles[axis]], self.tiles[axis][tiles[axis] + 1]
            rest, place = np.divmod(rest, following - first)
            starts[:, axis], stops[:, axis] = self._extents(axis, first + place)
        counts = [len(bounds) - 1 for bounds in self.tiles]
        return starts, stops, np.asarray(np.ravel_multi_index(tiles, counts))

    def read(self, indices: Array) -> list[dict[Any, Any]]:
        """These patches. Those of one tile come from one read, so they share their chunks."""
        starts, stops, tiles = self.locate(indices)
        together: dict[int, list[int]] = {}
        for row, tile in enumerate(tiles.tolist()):
            together.setdefault(tile if self.is_chunked else row, []).append(row)
        records: list[Any] = [None] * len(indices)
        for rows in together.values():
            cutter = self._load(starts[rows].min(0).tolist(), stops[rows].max(0).tolist())
            for row in rows:
                records[row] = cutter.record(starts[row].tolist(), stops[row].tolist())
        return records

    def read_tile(self, start: int, stop: int) -> Tile:
        """The patches from `start` to `stop`, or to the end of its tile if that comes first."""
        tiles, (first,) = self._tiles_of(np.array([start]))
        starts, stops = [], []
        for axis, (tile,) in enumerate(tiles):
            own_starts, own_stops = self._extents(axis, np.arange(*self.tiles[axis][tile:][:2]))
            starts.append(own_starts)
            stops.append(own_stops)
        cutter = self._load([int(own[0]) for own in starts], [int(own[-1]) for own in stops])
        patches = range(first, math.prod(map(len, starts)))[: stop - start]
        return Tile(cutter, starts, stops, patches)

    def _load(self, start: list[int], stop: list[int]) -> Cutter:
        slices = list(map(slice, start, stop))
        loaded = {name: variable.read(slices) for name, variable in self.whole.variables.items()}
        return self.whole._replace(variables=loaded, origin=start)

    def _extents(self, axis: int, numbers: Array) -> tuple[Array, Array]:
        """Where the patches with these numbers along an axis start and stop, before padding."""
        starts, _, limits = self.axes[axis].places(numbers)
        return starts, np.minimum(starts + self.whole.size[axis], limits)

    def _tiles_of(self, indices: Array) -> tuple[list[Array], Array]:
        """Each patch's tile, as a number on each axis, and its number within that tile."""
        tiles, rest = [], indices
        # The patches that go with one position on this axis: along earlier axes, those of the tile
        # that was found, and along later axes, all of them.
        for_each = np.full(len(indices), len(self))
        for axis, bounds in zip(self.axes, self.tiles, strict=True):
            for_each //= len(axis)
            tile = bounds.searchsorted(rest // for_each, "right") - 1
            rest = rest - bounds[tile] * for_each
            for_each *= bounds[tile + 1] - bounds[tile]
            tiles.append(tile)
        return tiles, rest

    def _choose_tiles(self, chunked: list[Variable]) -> list[Array]:
        """Tiles of enough chunks to hold a patch, grown while their borders are a large cost.

        A patch then reaches at most into the next tile, so on each axis a chunk is decoded for at
        most two tiles.
        """
        chunks = self._deciding_chunks(chunked)
        counts = self._chunks_to_hold_a_patch(chunks)
        tilings = [self._tiling(axis, own, counts[axis]) for axis, own in enumerate(chunks)]
        while math.prod(tiling.decodes for tiling in tilings) > _MOST_DECODES:
            axis = max(range(len(tilings)), key=lambda number: tilings[number].decodes)
            counts[axis] *= 2
            grown = list(tilings)
            grown[axis] = self._tiling(axis, chunks[axis], counts[axis])
            if self._bytes_of(grown) > _MOST_GROWN_BYTES:
                break
            tilings = grown
        return [tiling.bounds for tiling in tilings]

    def _deciding_chunks(self, chunked: list[Variable]) -> list[Array]:
        """Where chunks start on each axis: the coarsest of any variable's, or the largest one's."""
        starts = [[_chunk_starts(each, axis) for axis in each.axes] for each in chunked]
        # A variable that lacks an axis has no say on it.
        coarsest = [
            min((own for own in on_axis if len(own)), key=len, default=np.zeros(1, np.int64))
            for on_axis in zip(*starts, strict=True)
        ]
        counts = self._chunks_to_hold_a_patch(coarsest)
        tilings = [self._tiling(axis, own, counts[axis]) for axis, own in enumerate(coarsest)]
        if self._bytes_of(tilings) <= _MOST_SHARED_BYTES:
            return coarsest
        sizes = [math.prod(each.layout.shape) * each.layout.itemsize for each in chunked]
        largest = starts[sizes.index(max(sizes))]
        return [own if len(own) else other for own, other in zip(largest, coarsest, strict=True)]

    def _chunks_to_hold_a_patch(self, chunks: list[Array]) -> list[int]:
        longest = [int(np.diff(starts).max(initial=0)) for starts in chunks]
        pairs = zip(self.whole.size, longest, strict=True)
        return [math.ceil(size / length) if length else 1 for size, length in pairs]

    def _tiling(self, axis: int, chunks: Array, count: int) -> "_Tiling":
        """Tiles of `count` chunks along one axis. Those in which no patch starts are left out."""
        windows = self.axes[axis]
        bounds = np.union1d(windows.count_before(chunks[::count]), [len(windows)])
        starts, stops = self._extents(axis, bounds[:-1])[0], self._extents(axis, bounds[1:] - 1)[1]
        first, following = chunks.searchsorted(starts, "right") - 1, chunks.searchsorted(stops)
        decoded = int((following - first).sum())
        repeated = int((following[:-1] - first[1:]).clip(0).sum())
        return _Tiling(bounds, Fraction(decoded, decoded - repeated), int((stops - starts).max()))

    def _bytes_of(self, tilings: list["_Tiling"]) -> int:
        lengths = [tiling.length for tiling in tilings]
        return sum(variable.bytes_within(lengths) for variable in self.whole.variables.values())


class _Tiling(NamedTuple):
    """Tiles along one axis.

    Attributes:
        bounds: The number of the first patch of each tile, and then the total.
        decodes: For how many tiles a chunk is decoded, on average.
        length: The longest stretch that one tile's patches cover.
    """

    bounds: Array
    decodes: Fraction
    length: int


def _is_chunked(variable: Variable) -> bool:
    return bool(variable.layout.chunks) and not isinstance(variable.array, np.ndarray)


def _chunk_starts(variable: Variable, axis: int | None) -> Array:
    return np.zeros(0, np.int64) if axis is None else variable.layout.chunk_starts(axis)
