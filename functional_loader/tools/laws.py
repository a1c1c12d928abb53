"""Tries the laws on a user's pipeline, and names the stage that breaks one.

Only batches that differ, or draws from a global generator, count as a breach. Traces say where.
"""

from dataclasses import dataclass, field

from functional_loader.arguments import integer
from functional_loader.errors import LoaderError, PipelineError, SampleError, SourceError
from functional_loader.pipeline.api import Pipeline, pipeline_of, program_of
from functional_loader.pipeline.core.draws import entropy, with_seeded_globals
from functional_loader.pipeline.run.program import Program
from functional_loader.runtime.loader import Loader
from functional_loader.state import State
from functional_loader.tools import blame
from functional_loader.tools.contents import digest
from functional_loader.tools.tracing import OneByOne, Trace, Tracer


@dataclass
class _Run:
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
        >>> import random
        >>> import functional_loader as fl
        >>> numbers = fl.source(range(99))
        >>> check_pipeline(numbers.random_map(lambda n, rng: n + rng.random()).batch(4))
        >>> check_pipeline(numbers.map(lambda n: n + random.random(), name="jitter").batch(4))
        ... # doctest: +ELLIPSIS
        Traceback (most recent call last):
        functional_loader.errors.PipelineError: stage 'jitter' draws from the global generator...
    """
    program = program_of(pipeline, "check_pipeline")
    steps = integer("check_pipeline's steps", steps)
    workers = integer("check_pipeline's workers", workers, 0)
    stages, start = program.stages, pipeline.init(seed)

    first = _run(Program(stages, Tracer), [start], steps, 0)
    if first.error:
        raise first.error

    def compare(run: _Run, expected: list[bytes], how: blame.Trial) -> None:
        if run.digests != expected:
            raise blame.difference(program, first.traces, run.traces, how, run.error) from run.error

    again = _run(Program(stages, Tracer), [start], steps, 1)
    if error := blame.global_draws(program, first.traces, again.traces):
        raise error
    compare(again, first.digests, blame.AGAIN)
    saved = [State.from_dict(state.to_dict()) for state in [start, *first.states[:-1]]]
    compare(_run(Program(stages, Tracer), saved[::-1], 1, 2), first.digests[::-1], blame.BACKWARDS)
    compare(_run(Program(stages, OneByOne), [start], steps, 3), first.digests, blame.ALONE)
    if workers:
        compare(
            _run(Program(stages, Tracer), [start], steps, 4, workers), first.digests, blame.WORKERS
        )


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
            with_seeded_globals(entropy(number), take_steps)
        except (PipelineError, SampleError, SourceError) as error:
            run.error = error
        run.traces = loader._tally().take(Trace)
    return run
