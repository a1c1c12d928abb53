"""From two runs' traces to an error that names a stage, what it does wrong, and the remedy."""

import random
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from functional_loader.errors import LoaderError, PipelineError, printable
from functional_loader.pipeline.core.site import is_within, part_of
from functional_loader.pipeline.run.program import Program
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.traps import referred_to
from functional_loader.sources.adapters.adapt import derives_from
from functional_loader.tools.tracing import Output, Trace


class Trial(NamedTuple):
    when: str
    cause: str


_STATEFUL = "It keeps something between calls, or reads a clock, a file or an unseeded generator."
AGAIN = Trial("the second time", _STATEFUL)
BACKWARDS = Trial("after a resume", "Its result depends on the calls that came before.")
ALONE = Trial(
    "when records are read one by one",
    "__getitems__ must give what __getitem__ gives, whichever records are read together.",
)
WORKERS = Trial(
    "in a worker process",
    "It depends on its process: on hash() or a set's order, on a module's variable or a cache "
    "that was filled here, or on something that pickling loses.",
)


def global_draws(program: Program, first: list[Trace], second: list[Trace]) -> LoaderError | None:
    """The runs began with different global seeds, so a stage that sets its own is not found."""
    for one, other in _side_by_side(first, second):
        left = dict(one.drew) if other and one.at == other.at else {}
        for name, state in other.drew if other else ():
            if left.get(name, state) != state:
                stage = program.stages_by_id[at := one.at]
                return PipelineError(
                    f"{_named(program, at)} draws from the global generator of {name}, so its "
                    f"results change with the workers and after a resume. {_remedy(stage, True)}"
                )
    return None


def difference(
    program: Program,
    first: list[Trace],
    second: list[Trace],
    trial: Trial,
    error: LoaderError | None,
) -> LoaderError:
    failure = f"\n\nThat run failed: {error}" if error else ""
    if (output := _culprit(program, first, second)) is None:
        return PipelineError(f"The pipeline gives other batches {trial.when}.{failure}")
    stage = program.stages_by_id[at := output.at]
    record = f" for {printable(str(program.record(output.address)))}" if output.address else ""
    what = "answers differently" if at.endswith(":0") else "gives another result"
    cause = trial.cause
    if trial is not ALONE and any(map(_is_generator, _held_by(stage))):
        cause = f"It holds a random generator of its own. {_remedy(stage, False)}"
    return PipelineError(f"{_named(program, at)} {what}{record} {trial.when}. {cause}{failure}")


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
    """The highest stage whose difference no stage below it drops, as it might a timestamp."""
    differing: dict[str, Output] = {}
    compared = set()
    for one, other in _side_by_side(first, second):
        compared.add(at := one.at)
        if other is None or other.digest != one.digest:
            differing.setdefault(at, one)
    order = [at for at in program.stages_by_id if at in compared]
    for at, output in differing.items():
        below = order[order.index(at) :]
        if all(s in differing for s in below if is_within(at, s)):
            return output
    return next(iter(differing.values()), None)


def _named(program: Program, at: str) -> str:
    stage, part = program.stages_by_id[at], part_of(at)
    return f"stage {stage.name or stage.label!r}" + (f" of the part {part!r}" if part else "")


def _remedy(stage: Stage, is_global: bool) -> str:
    advice = "Draw in a random_map, from the rng that it passes"
    can_seed = is_global and hasattr(stage, "seed_globals")
    return advice + (", or give this stage seed_globals=True." if can_seed else ".")


def _is_generator(value: Any) -> bool:
    is_known = isinstance(value, random.Random | np.random.Generator | np.random.RandomState)
    return is_known or derives_from(value, "torch", "Generator")


def _held_by(stage: Stage) -> list[Any]:
    """What a stage's functions and objects refer to, a few steps deep."""
    held: list[Any] = [stage]
    for value in islice(held, 2000):
        with suppress(Exception):  # A proxy may refuse to be looked into.
            held += islice(referred_to(value), 100)
    return held
