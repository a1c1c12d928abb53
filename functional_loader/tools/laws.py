"""`check_pipeline`: tries the laws on a user's pipeline, and names the stage that breaks one.

It runs the first steps in several ways and compares digests of the batches. Only batches that
differ count as a fault. To find the stage, each run also records a *trace*, with a digest of every
stage's outputs: a step's load and a task are pure, so each must always leave the same trace.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util import trees
from functional_loader._util.arguments import integer
from functional_loader._util.generators import global_generators, seeded
from functional_loader._util.hashing import entropy
from functional_loader._util.tensors import Array, is_tensor, to_numpy
from functional_loader.errors import LoaderError, PipelineError, SampleError, SourceError, printable
from functional_loader.pipeline import (
    Address,
    Observer,
    Pipeline,
    Program,
    Sample,
    StageInfo,
    Task,
    is_within,
    part_of,
    pipeline_of,
    program_of,
)
from functional_loader.runtime.loader import Loader
from functional_loader.state import State

_PLAIN = (type(None), bool, int, float, complex, str, range)
_DEEPEST = 24


def digest(value: Any, parents: tuple[int, ...] = ()) -> bytes:
    """A digest of what a value holds, which is the same in every process.

    NaN equals NaN, and the order of a dict's keys or a set's items does not count. `parents` has
    the ids of the containers around the value, so that a cycle ends.
    """
    hashed = blake2b(digest_size=12)
    if id(value) not in parents and len(parents) < _DEEPEST:
        try:
            for data in _contents(value, (*parents, id(value))):
                hashed.update(data)
        except Exception:  # An open file or a lock has no contents to compare.
            hashed.update(type(value).__name__.encode())
    return hashed.digest()


def _contents(value: Any, parents: tuple[int, ...]) -> Iterator[bytes]:
    """The bytes that `digest` hashes."""
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        yield from _array(to_numpy(value), parents)
        return
    yield type(value).__name__.encode()
    if isinstance(value, _PLAIN):
        yield ascii(value).encode()
    elif isinstance(value, bytes | bytearray | memoryview):
        yield bytes(value)
    elif isinstance(value, list | tuple):
        plain = set(map(type, value)) <= set(_PLAIN)
        yield from [ascii(value).encode()] if plain else (digest(v, parents) for v in value)
    elif isinstance(value, set | frozenset):
        yield from sorted(digest(item, parents) for item in value)
    elif (branches := trees.children(value)) is not None:
        yield from _mapping(branches, parents)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        yield from _array(np.asarray(value), parents)
    elif callable(value):
        yield getattr(value, "__qualname__", "").encode()
    else:
        # What pickling would keep: arguments, state, and iterators over items.
        parts = value.__reduce_ex__(4)[1:]
        yield from (digest(list(p) if isinstance(p, Iterator) else p, parents) for p in parts)


def _mapping(branches: Mapping[Any, Any], parents: tuple[int, ...]) -> list[bytes]:
    return sorted(digest(key, parents) + digest(item, parents) for key, item in branches.items())


def _array(array: Array, parents: tuple[int, ...]) -> Iterator[bytes]:
    yield f"{array.dtype}{array.shape}".encode()
    if array.dtype.names:  # The padding between fields, like a long double's, holds anything.
        yield from (digest(array[name], parents) for name in array.dtype.names)
    elif array.dtype.hasobject:
        yield digest(array.tolist(), parents)
    else:
        yield (array.astype(complex) if array.dtype.char in "gG" else array).tobytes()


class Output(NamedTuple):
    """One thing that a stage gave."""

    at: str
    """The stage's id."""
    digest: bytes
    address: Address | None
    """The record, if the output is one sample."""


class Trace(NamedTuple):
    """All the outputs within one step's load or one task."""

    unit: tuple[Any, ...]
    """Names a step's load or a task alike in every run."""
    outputs: list[Output]


class Tracer(Observer):
    """Records a unit's `Trace`, wherever the unit runs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.unit, Task):
            # The rest of the key may depend on where the run began, which changes no output.
            name = self.unit.key[:4]
        else:
            name = ("step", *self.unit.spans[0][:3])
        trace = Trace(name, [])
        self.tally.findings.append(trace)  # Now, in case the unit fails.
        self._outputs = trace.outputs

    def worked(self, info: StageInfo, seconds: float, calls: int, output: Sample | None) -> None:
        if output:
            address = output.records[0] if output.records else None
            self._outputs.append(Output(info.id, digest(output.value), address))


class OneByOne(Tracer):
    """Reads each record alone, as a host does whose shard is one row."""

    one_by_one = True


class Trial(NamedTuple):
    """One way to run the steps again, with the likely cause if it gives other batches."""

    when: str
    cause: str


_STATEFUL = "It keeps something between calls, or reads a clock, a file or an unseeded generator."
AGAIN = Trial("the second time", _STATEFUL)
BACKWARDS = Trial("after a resume", "Its result depends on the calls that came before.")
ALONE = Trial(
    "when records are read one by one",
    "__getitems__ must give what __getitem__ gives, whichever records are read together. "
    "A batched map must give each sample what it would give it alone.",
)
WORKERS = Trial(
    "in a worker process",
    "It depends on its process: on hash() or a set's order, on a module's variable or a cache "
    "that was filled here, or on something that pickling loses.",
)


def difference(
    program: Program,
    first: list[Trace],
    second: list[Trace],
    trial: Trial,
    error: LoaderError | None,
) -> LoaderError:
    """The error for two runs whose batches differ. `error` is what ended the second, if any."""
    failure = f"\n\nThat run failed: {error}" if error else ""
    output = _culprit(program, first, second)
    if output is None:
        return PipelineError(f"The pipeline gives other batches {trial.when}.{failure}")
    at = output.at
    record = f" for {printable(str(program.record(output.address)))}" if output.address else ""
    what = "answers differently" if at.endswith(":0") else "gives another result"
    return PipelineError(
        f"{_named(program, at)} {what}{record} {trial.when}. {trial.cause}{failure}"
    )


def _side_by_side(first: list[Trace], second: list[Trace]) -> Iterator[tuple[Output, Any]]:
    """Each output of the first run, with the one in its place in the second, if there is one."""
    known = dict(first)
    for unit, outputs in second:
        if unit in known:
            by_stage: dict[str, list[Output]] = {}
            for output in reversed(outputs):
                by_stage.setdefault(output.at, []).append(output)
            for output in known[unit]:
                others = by_stage.get(output.at)
                yield output, others.pop() if others else None


def _culprit(program: Program, first: list[Trace], second: list[Trace]) -> Output | None:
    """The first differing output of the earliest stage whose difference reaches the batch.

    A difference that a stage downstream drops, such as a timestamp, is not to blame.
    """
    differing: dict[str, Output] = {}
    compared = set()
    for one, other in _side_by_side(first, second):
        compared.add(one.at)
        if other is None or other.digest != one.digest:
            differing.setdefault(one.at, one)
    order = [at for at in program.stages_by_id if at in compared]
    for at, output in differing.items():
        downstream = [later for later in order[order.index(at) :] if is_within(at, later)]
        if all(later in differing for later in downstream):
            return output
    return next(iter(differing.values()), None)


def _named(program: Program, at: str) -> str:
    stage, part = program.stages_by_id[at], part_of(at)
    return f"stage {stage.name or stage.label!r}" + (f" of the part {part!r}" if part else "")


@dataclass
class _Run:
    """What one run gave: a digest of each batch, and the state after it."""

    digests: list[bytes] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    error: LoaderError | None = None


def check_pipeline(pipeline: Pipeline, steps: int = 4, *, seed: int = 0, workers: int = 2) -> None:
    """Raises unless the first steps give the same batches however they are run. For test suites.

    They are run twice, then backwards from saved states, then with each record read alone, and
    then on worker processes. The global generators are left as they were.

    Args:
        pipeline: What to check.
        steps: How many steps to try. A fault that shows only in later ones is not found.
        seed: The seed of the first state.
        workers: How many processes to try it on, or 0 to leave that out.

    Raises:
        PipelineError: A stage breaks a law, or cannot be sent to workers. It is named.
        SampleError: A record fails the first time that it is loaded.

    Examples:
        >>> import time
        >>> import functional_loader as fl
        >>> numbers = fl.source(range(99))
        >>> check_pipeline(numbers.random_map(lambda n, rng: n + rng.random()).batch(4))
        >>> check_pipeline(numbers.map(lambda n: time.perf_counter(), name="clock").batch(4))
        ... # doctest: +ELLIPSIS
        Traceback (most recent call last):
        functional_loader.errors.PipelineError: stage 'clock' gives another result for record 0...
    """
    program = program_of(pipeline, "check_pipeline")
    steps = integer("check_pipeline's steps", steps)
    workers = integer("check_pipeline's workers", workers, 0)
    stages, start = program.stages, pipeline.init(seed)

    first = _run(Program(stages, Tracer), [start], steps, 0)
    if first.error:
        raise first.error

    def compare(run: _Run, expected: list[bytes], how: Trial) -> None:
        if run.digests != expected:
            raise difference(program, first.traces, run.traces, how, run.error) from run.error

    compare(_run(Program(stages, Tracer), [start], steps, 1), first.digests, AGAIN)
    saved = [State.from_dict(state.to_dict()) for state in [start, *first.states[:-1]]]
    compare(_run(Program(stages, Tracer), saved[::-1], 1, 2), first.digests[::-1], BACKWARDS)
    compare(_run(Program(stages, OneByOne), [start], steps, 3), first.digests, ALONE)
    if workers:
        compare(_run(Program(stages, Tracer), [start], steps, 4, workers), first.digests, WORKERS)


def _run(program: Program, starts: list[State], steps: int, number: int, workers: int = 0) -> _Run:
    """`steps` steps from each start, with the global generators seeded anew for each `number`."""
    run = _Run()

    def take_steps() -> None:
        for start in starts:
            for batch, state in loader.iterate(start, steps=steps):
                run.digests.append(digest(batch))
                run.states.append(state)

    with Loader(pipeline_of(program), workers) as loader:
        try:
            with seeded(global_generators(), entropy(number)):
                take_steps()
        except (PipelineError, SampleError, SourceError) as error:
            run.error = error
        run.traces = loader._tally().take(Trace)
    return run
