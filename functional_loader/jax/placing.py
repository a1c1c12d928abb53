"""Divides a global batch among JAX's processes, and puts each one's rows on its devices.

`divided` shards the pipeline so that a process loads only the rows that its devices hold. It
refuses, before anything is loaded, what cannot be divided. `placed` starts the transfer of one
batch, and wraps the rows as global arrays.

A batch is not copied first. JAX keeps a reference to each NumPy array for as long as it uses that
memory, and a loader reuses a buffer only when no view of it is left.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from functional_loader._util import trees
from functional_loader._util.tensors import Array, is_tensor, to_numpy
from functional_loader.errors import PipelineError, SampleError
from functional_loader.jax.dtypes import field, is_numeric, narrowed
from functional_loader.jax.shardings import DEFAULT, for_rank, matched, runs_along, runs_by_process
from functional_loader.pipeline import (
    BatchNode,
    PadToLongest,
    Pipeline,
    Program,
    pipeline_of,
    program_of,
    with_shard,
)

_USE_MICROBATCHES = "Make the first axis with batch(size, microbatches=k) instead"


class Share(NamedTuple):
    """The global batch has `count` equal runs of rows. This process loads those in `own`."""

    own: tuple[int, ...] = (0,)
    count: int = 1  # type: ignore[assignment]
    microbatches: int | None = None
    """The size of the first axis, if the rows lie along the second."""
    is_undivided: bool = False
    """Whether every process loads every row, although the sharding divides the second axis."""

    @property
    def axis(self) -> int:
        return 1 if self.microbatches else 0

    def __str__(self) -> str:
        return f"shard({self.own[0] if len(self.own) == 1 else list(self.own)}, {self.count})"


def divided(pipeline: Pipeline, shardings: list[Any]) -> tuple[Pipeline, Share]:
    """The pipeline that this process should run, and which rows of the global arrays it gives."""
    program = program_of(pipeline, "Loader")
    batches, processes = program.batches, jax.process_count()
    partitioned = batches.partition.count > 1
    whole = Share(microbatches=_microbatches(batches) if shardings else None)
    runs = math.lcm(*(runs_along(sharding, whole.axis) for sharding in shardings))
    if all(sharding.is_fully_addressable for sharding in shardings):
        if processes > 1 and not batches.shard and not partitioned:
            raise PipelineError(
                f"Nothing shards this pipeline, so all {processes} processes would load the same "
                "rows. Pass a sharding over all their devices, or add .shard(index, count) after "
                "batch. With .shard(0, 1), every process gets every row."
            )
        _check_divides(batches, runs * (batches.shard.count if batches.shard else 1))
        return pipeline, whole

    if not batches.gives_batches:
        raise PipelineError("A sharding across processes divides batches. Add .batch(size).")
    if not all(sharding.addressable_devices for sharding in shardings):
        raise PipelineError(
            f"Process {jax.process_index()} has no device in the sharding, so it has nothing to "
            "load. Make the loader only in the processes of the mesh."
        )
    held, count = runs_by_process(shardings, whole.axis)
    share = whole._replace(own=held[jax.process_index()], count=count)
    if partitioned:
        _check_partition(batches, share, list(held.values()))
        _check_divides(batches, runs * len(share.own) // count)
    else:
        _check_divides(batches, runs)
        if batches.shard and batches.shard.count == 1:
            return pipeline, whole
        if count == 1 and runs_by_process(shardings, 1 - share.axis)[1] > 1:
            _check_rows_are_on_the_first_axis(batches, share)
            share = share._replace(is_undivided=True)
        pipeline = _sharded(program, share)
    if count > 1 and batches.is_plain and isinstance(batches.collate, PadToLongest):
        raise uneven_shapes("PadToLongest pads to the longest row that a process has")
    return pipeline, share


def uneven_shapes(why: str) -> PipelineError:
    """The error for batches whose shapes would differ between processes."""
    return PipelineError(
        f"{why}, so the processes' parts of a batch would differ in shape. Use bucket or pack, or "
        "pad each sample to a fixed length with fl.PadTo."
    )


def _microbatches(batches: BatchNode) -> int | None:
    counts = {maker.microbatches for maker in batches.makers()}
    if len(counts) > 1:
        raise PipelineError(
            "One sharding cannot divide batches that differ in their microbatches. Give every "
            "part of the mix the same microbatches=."
        )
    return next(iter(counts), None)


def _check_rows_are_on_the_first_axis(batches: BatchNode, share: Share) -> None:
    """For a sharding that divides one of the first two axes among processes, but not the rows."""
    if share.microbatches:
        raise _loads_everything(
            "The sharding divides the microbatches, which are the first axis, and not their rows",
            'Divide the second axis, as in P(None, "data")',
        )
    if any(maker.samples.gives_batches for maker in batches.makers()):
        raise _loads_everything(
            "The sharding divides the rows of batches that are batched again", _USE_MICROBATCHES
        )


def _loads_everything(why: str, advice: str) -> PipelineError:
    return PipelineError(
        f"{why}, so every process would load every row. {advice}, or accept that with "
        ".shard(0, 1) after batch."
    )


def _check_divides(batches: BatchNode, runs: int) -> None:
    batches.check_divides(runs, f"The sharding, with {runs} runs of rows, cannot split")


def _check_partition(batches: BatchNode, share: Share, held: list[tuple[int, ...]]) -> None:
    """Refuses a `partition` that does not match the runs of rows that each process holds."""
    groups = sorted(set(held))
    index, count = batches.partition
    needed = groups.index(share.own)
    even = all(len(group) * len(groups) == share.count for group in groups)
    # Processes that hold the same rows must read the same stream.
    if not even or count != len(groups) or (len(groups) < len(held) and index != needed):
        advice = f"Use partition({needed}, {len(groups)}) here, or none." if even else "Use none."
        raise PipelineError(
            f"partition({index}, {count}) does not match the rows that the sharding gives process "
            f"{jax.process_index()}. {advice}"
        )
    short = batches.remainder == "keep" and not batches.samples.endless
    if short or not batches.is_plain:
        raise PipelineError(
            "After partition, each process makes its own batches, and these may differ in shape. "
            'Use batch with remainder="drop", "wrap" or "pad".'
        )


def _sharded(program: Program, share: Share) -> Pipeline:
    """The pipeline with a `shard` for `share`. One that it has already must be that one."""
    batches = program.batches
    if not batches.shard:
        return Pipeline(with_shard(program, share.own, share.count))
    given = share._replace(own=batches.own_shards, count=batches.shard.count)
    if given != share:
        raise PipelineError(
            f"The pipeline has {given}, but the devices of process {jax.process_index()} hold the "
            f"rows of {share}. Leave out shard: the loader adds the right one."
        )
    return pipeline_of(program)


def placed(batch: Any, shardings: Any, share: Share, rows: int) -> Any:
    """`batch` with its numeric fields on their devices. It holds the `rows` rows of `share`."""
    leaves = []
    for path, leaf, sharding in matched(batch, shardings, share.axis):
        array = None if sharding is None else _numbers(leaf)
        if array is None:
            leaves.append(leaf)
        elif sharding is DEFAULT:
            leaves.append(jax.device_put(narrowed(array, path, SampleError)))
        else:
            array, sharding = narrowed(array, path, SampleError), for_rank(sharding, array.ndim)
            leaves.append(_put(array, path, sharding, share, rows))
    return trees.with_leaves(batch, leaves)


def _numbers(leaf: Any) -> Array | None:
    """`leaf` as an array that a device can hold, or `None` if it must stay on the host."""
    if isinstance(leaf, bool):  # A setting for the whole batch, such as `use_cache`, and not data.
        return None
    numeric = isinstance(leaf, np.ndarray | np.generic | int | float | complex | jax.Array)
    if not numeric and not is_tensor(leaf):
        return None
    array = to_numpy(leaf)
    return array if is_numeric(array.dtype) else None


def _put(array: Array, path: str, sharding: Any, share: Share, rows: int) -> Any:
    """A global array, of which `array` is this process's rows."""
    shape, axis = array.shape, share.axis
    leading = (share.microbatches, rows // share.microbatches) if share.microbatches else (rows,)
    run_length = leading[axis] // len(share.own)
    if share.is_undivided and shape[:1] != leading and runs_along(sharding, 1) > 1:
        why = f"{field(path)} has been reshaped from {rows} rows to {shape}"
        raise _loads_everything(why, _USE_MICROBATCHES)
    if share.count > 1:
        if shape[: axis + 1] != leading:
            raise PipelineError(
                f"{field(path)} has the shape {shape}, and this process has "
                f"{' x '.join(map(str, leading))} rows. Processes can join a field only along its "
                "rows: give it a row for each sample, or keep it on the host with None in "
                "sharding=."
            )
        shape = (*shape[:axis], run_length * share.count, *shape[axis + 1 :])
    try:
        sharding.shard_shape(shape)
    except ValueError:
        raise PipelineError(
            f"{field(path)} has the shape {shape}, which {sharding.spec} cannot divide evenly on "
            f"the mesh {dict(sharding.mesh.shape)}. Pad it, or give it a sharding of its own."
        ) from None

    def part(index: tuple[slice, ...]) -> Any:
        """What one device holds, given its index into the global array."""
        if share.count == 1:
            return array[index]
        start, stop, _ = index[axis].indices(shape[axis])
        run, offset = divmod(start, run_length)
        first = share.own.index(run) * run_length + offset
        return array[(*index[:axis], slice(first, first + stop - start), *index[axis + 1 :])]

    if share.count == 1 and sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(shape, sharding, part)
