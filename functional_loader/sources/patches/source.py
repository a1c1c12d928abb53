"""`Patches`: checks its arguments, and joins the grids of its volumes into one source."""

import copy
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from functional_loader._util import arguments, hashing
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.sources.patches.grid import Cutter, Grid, Tile
from functional_loader.sources.patches.variables import variables_of
from functional_loader.sources.protocol import Source
from functional_loader.sources.window_axis import Spacing, WindowAxis, dealt, gaps_in, split_into
from functional_loader.storage import checksums
from functional_loader.storage.block_reads import JoinedBlocks, as_blocks, gather, overlaps
from functional_loader.storage.file_source import RecordLayout, checked_index

Lengths = Sequence[int | None] | Mapping[Any, int]


class Patches:
    """Every patch of a grid over several axes. A block is the patches that start in a few chunks.

    A record is a dict. It has `"data"`, or else each variable, and xarray's coordinates. `"start"`
    is the patch's first index on each axis of `size`, and `"volume"` its volume's place in a list.
    Axes that `size` leaves out are kept whole.

    Args:
        data: An array of NumPy, TensorStore, zarr, h5py, netCDF4 or xarray, or the path or URL of
            a zarr array. Or a dict, group or data set of arrays. Or a list of any of these, one for
            each volume.
        size: A patch's length on each of the leading axes, with None for a whole one. Or a dict of
            lengths by the dimensions' names or numbers.
        stride: The distance from one patch to the next, in the same form, or one number for all
            axes. By default, `size`.
        edge: "drop" leaves out a patch that would reach past the end of an axis. "pad" adds the
            patches that cover the rest. They repeat the last values, and `"is_pad"` marks those.
        too_short: What becomes of a volume that is too small for any patch: "error" or "skip".
        gaps: What becomes of a gap in a time coordinate: "error", "split" to treat it as an end of
            the axis, or "ignore".

    Named dimensions are matched by name. Without names, count the axes from the last, as in
    `{-2: 16, -1: 16}`. For packed values, pass a `TensorStore` or a `ChunkedArray` with
    `unpack=True`. The order of the patches depends on the chunks, so a state does not fit a
    rechunked copy.

    In stored order and under a block shuffle, a host decodes a chunk once an epoch, or at most
    twice for each axis on which patches cross its border. A variable that lacks one of the axes is
    read once and kept, if it takes at most 64 MiB.

    Examples:
        >>> patches = Patches(np.arange(12).reshape(3, 4), (2, 2), stride=(1, 2))
        >>> len(patches), patches[3]["data"].tolist(), patches[3]["start"].tolist()
        (4, [[6, 7], [10, 11]], [1, 2])
    """

    def __init__(
        self,
        data: Any,
        size: Lengths,
        *,
        stride: Lengths | int | None = None,
        edge: Literal["drop", "pad"] = "drop",
        too_short: Literal["error", "skip"] = "error",
        gaps: Literal["error", "split", "ignore"] = "error",
    ) -> None:
        self._size = _lengths("size", size)
        self._stride = _strides(stride, self._size)
        self._edge = arguments.one_of("edge", edge, "drop", "pad")
        self._too_short = arguments.one_of("too_short", too_short, "error", "skip")
        arguments.one_of("gaps", gaps, "error", "split", "ignore")
        by_position = not isinstance(size, Mapping)
        if not isinstance(data, list | tuple):
            self._place([self._grid(data, by_position, gaps, {})])
            return
        if not data:
            raise PipelineError("Patches was given an empty list of volumes.")
        grids = []
        for number, volume in enumerate(data):
            try:
                grids.append(self._grid(volume, by_position, gaps, {"volume": number}))
            except PipelineError as error:
                raise PipelineError(f"In volume {number}: {error}") from None
        self._place(grids)

    def _grid(self, data: Any, by_position: bool, gaps: str, extra: dict[str, int]) -> Grid:
        found = variables_of(data, list(self._size), by_position)
        pad = self._edge == "pad"
        for name in ["start", *extra, *["is_pad"] * pad]:
            if name in found.by_name:
                raise PipelineError(f"A patch has a field {name!r} of its own. Rename the array.")
        if gaps == "split" and all(times is None for _, times in found.times):
            raise PipelineError('gaps="split" needs an axis that has a time coordinate of xarray.')
        sizes, axes = [], []
        for key, length, (dim, times) in zip(self._size, found.lengths, found.times, strict=True):
            size = self._size[key] or max(length, 1)
            stride = self._stride[key] or size
            # Padding adds patches only until every index is covered.
            after = max(size - stride, 0) if pad else size - 1
            can_cross = times is not None and size > 1 and self._size[key] is not None
            cuts = gaps_in(times, np.zeros(1, int), gaps if can_cross else "ignore", dim)
            axes.append(WindowAxis([0], [length], Spacing(0, after, stride, int(pad)), cuts))
            sizes.append(size)
        return Grid(Cutter(found.by_name, [0] * len(axes), sizes, pad, extra), axes)

    def _place(self, grids: list[Grid]) -> None:
        """Makes these the patches, unless that would lose whole volumes unasked."""
        empty = [grid for grid in grids if not len(grid)]
        if len(empty) == len(grids) or (empty and self._too_short == "error"):
            lengths = [int(np.diff(axis.segments()).max(initial=0)) for axis in empty[0].axes]
            what = (
                f"{len(empty):,} of the {len(grids):,} volumes are" if grids[1:] else "The data is"
            )
            advice = 'Use a smaller size, or edge="pad".'
            if len(empty) < len(grids):
                advice = 'Pass too_short="skip" to leave them out, or edge="pad".'
            raise PipelineError(
                f"{what} too small for a patch: {empty[0].whole.size} does not fit in {lengths}. "
                f"{advice}"
            )
        self._grids, self._layout = grids, RecordLayout([len(grid) for grid in grids])
        vars(self).pop("read_block", None)
        if any(grid.is_chunked for grid in grids):
            self.read_block = self._read_block

    def __len__(self) -> int:
        return len(self._layout)

    def __getitem__(self, index: int) -> dict[Any, Any]:
        return self.__getitems__([checked_index(index, len(self))])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[Any, Any]]:
        return gather(self._layout, indices, lambda n, own: self._grids[n].read(np.array(own)))

    def __repr__(self) -> str:
        names = list(self._grids[0].whole.variables)
        return f"Patches({names}, size={self._size}, records={len(self)})"

    def locate(self, indices: Sequence[int] | Array | None = None) -> tuple[Array, Array]:
        """The volume and the start of these patches, by default of all, without reading them."""
        grids, places = self._layout.locate_all(
            np.arange(len(self)) if indices is None else indices
        )
        volumes = np.zeros(len(places), np.int64)
        starts = np.zeros((len(places), len(self._size)), np.int64)
        by_grid = grids.argsort(kind="stable")
        numbers, firsts = np.unique(grids[by_grid], return_index=True)
        for number, rows in zip(numbers, np.split(by_grid, firsts)[1:], strict=True):
            volumes[rows] = self._grids[number].whole.extra.get("volume", 0)
            starts[rows] = self._grids[number].locate(places[rows])[0]
        return volumes, starts

    def split(self, fractions: Any, key: int = 0, *, along: Any = None) -> Any:
        """Sources of patches that share no value: a tuple for a list of fractions, or else a dict.

        Args:
            fractions: Each part's share of the volumes, or of an axis.
            key: Decides which volumes fall to which part.
            along: "volume" deals out whole volumes at random. An axis, as `size` names or numbers
                it, is cut into consecutive stretches in every volume. By default "volume" or, if
                there is only one, the first axis that is not kept whole.
        """
        cut_axes = [axis for axis, length in self._size.items() if length]
        if along is None:
            along = "volume" if len(self._grids) > 1 else cut_axes[0]
        if along not in ["volume", *cut_axes]:
            raise arguments.refusal("split's along", along, f"one of {['volume', *cut_axes]}")

        def cut(grid: Grid, low: float, high: float) -> Grid:
            axes, number = list(grid.axes), list(self._size).index(along)
            axes[number] = axes[number].share(low, high)
            return Grid(grid.whole, axes)

        def part_between(low: float, high: float) -> Patches:
            part = copy.copy(self)
            if along in cut_axes:
                part._place([cut(grid, low, high) for grid in self._grids])
            else:
                chosen = dealt(len(self._grids), low, high, key, "volume")
                part._place([self._grids[number] for number in chosen])
            return part

        return split_into(fractions, part_between)

    @property
    def overlaps(self) -> bool:
        """Whether neighbouring patches hold some of the same values."""
        return any(
            len(axis) > 1 and axis.spacing.stride < size
            for grid in self._grids
            for axis, size in zip(grid.axes, grid.whole.size, strict=True)
        )

    @property
    def blocks(self) -> Array | int:
        """The number of patches in each group of chunks. Data without chunks does not have this."""
        if not any(grid.is_chunked for grid in self._grids):
            raise AttributeError("The data of these patches has no chunks.")
        return as_blocks(np.concatenate([grid.block_sizes() for grid in self._grids]))

    @property
    def identity(self) -> str:
        """A digest of where the patches lie, and of their order."""
        described = []
        for grid in self._grids:
            volume = grid.whole.extra.get("volume")
            for axis, size, tiles in zip(grid.axes, grid.whole.size, grid.tiles, strict=True):
                order = hashing.digest_bytes(tiles.astype("<i8").tobytes())
                described.append(
                    [volume, size, axis.spacing.stride, axis.segments().tolist(), order]
                )
        return f"{hashing.digest(self._edge, described):016x}"

    @property
    def remote(self) -> bool:
        """Whether reads wait on a network."""
        variables = (each for grid in self._grids for each in grid.whole.variables.values())
        return any(getattr(variable.array, "remote", False) for variable in variables)

    def record_name(self, index: int) -> str:
        """The patch's start, and its volume if there is a list of them."""
        (volume,), (start,) = self.locate([index])
        within = f" of volume {volume}" if self._grids[0].whole.extra else ""
        return f"patch at {start.tolist()}{within}"

    def _checksums(self) -> list[checksums.Checksum]:
        """Three patches stand for stored data. More could cost a whole volume each."""
        variables = (each for grid in self._grids for each in grid.whole.variables.values())
        if all(isinstance(variable.array, np.ndarray) for variable in variables):
            return []
        return [checksums.of_records(_ThreePatches(self))]

    def _read_block(self, start: int, stop: int) -> Source:
        tiles = list(self._tiles(start, stop))
        return tiles[0] if len(tiles) == 1 else JoinedBlocks(tiles)

    def _tiles(self, start: int, stop: int) -> Iterator[Tile]:
        for number, first, last in overlaps(self._layout, start, stop):
            while first < last:
                tile = self._grids[number].read_tile(first, last)
                first += len(tile)
                yield tile


class _ThreePatches:
    """A source of the first, the middle and the last patch, each read at most once."""

    def __init__(self, patches: Patches) -> None:
        self._read = functools.cache(lambda index: patches[index * (len(patches) - 1) // 2])

    def __len__(self) -> int:
        return 3

    def __getitems__(self, indices: Sequence[int]) -> list[dict[Any, Any]]:
        return list(map(self._read, indices))


def _lengths(what: str, given: Any) -> dict[Any, int | None]:
    """A length for each axis, by its name or number. None stands for the whole axis."""
    rule = 'a tuple of lengths, as in (64, 64), or a dict of them, as in {"time": 4}'
    if not isinstance(given, Mapping | tuple | list):
        raise arguments.refusal(what, given, rule)
    lengths = {}
    for key, length in given.items() if isinstance(given, Mapping) else enumerate(given):
        axis = operator.index(key) if isinstance(key, np.integer) else key
        lengths[axis] = arguments.optional_integer(f"{what} on axis {axis!r}", length)
    if not any(lengths.values()):
        raise arguments.refusal(what, given, rule)
    return lengths


def _strides(stride: Any, size: dict[Any, int | None]) -> dict[Any, int | None]:
    """The stride on each of the axes of `size`, or None where it is the patch's own length."""
    if isinstance(stride, int | np.integer):
        stride = {axis: stride for axis, length in size.items() if length}
    given = {} if stride is None else _lengths("stride", stride)
    if isinstance(stride, tuple | list) and len(stride) == len(size):
        return dict(zip(size, given.values(), strict=True))
    if isinstance(stride, tuple | list) or not given.keys() <= size.keys():
        raise arguments.refusal("stride", stride, f"for the axes of size, {list(size)}")
    return {axis: given.get(axis) for axis in size}
