"""The stage that begins a mix, and the conversion of the user's weights to integer shares.

Shares are integers, so every host and every release draws the same parts.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from numbers import Real
from typing import Any, Literal

from functional_loader._util.arguments import integer
from functional_loader.errors import PipelineError
from functional_loader.order import mixture
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.routers.mix_node import (
    MixNode,
    Schedule,
    Shares,
    names_digest,
)
from functional_loader.pipeline.routers.once import OnceNode
from functional_loader.pipeline.routers.router import CyclingPart
from functional_loader.pipeline.site import Choices, StageInfo, branch_below
from functional_loader.pipeline.stages.base import Stage, Stages, build, fingerprint_of
from functional_loader.pipeline.stages.compose import as_batches, in_lane
from functional_loader.state import Carry

_PARTS_SHOWN = 6

MEAN_UNIT = 1024
"""The choice `mean` counts a part's mean length in these fractions of a token."""


@dataclass
class ByTokens:
    """Weights that are shares of tokens, and the parts' mean lengths that convert them."""

    weights: Any
    estimates: dict[str, float]
    """Each part's mean length, as the data is now."""
    estimate_fixed: Callable[[], Sequence[float]]
    """Gives the means for a state that holds none. It reads data, so it is called only for one."""

    @property
    def chosen(self) -> dict[str, int]:
        """What `init` writes for each part."""
        return {name: max(round(mean * MEAN_UNIT), 1) for name, mean in self.estimates.items()}

    @property
    def present(self) -> list[float]:
        return [number / MEAN_UNIT for number in self.chosen.values()]

    @cached_property
    def _fixed(self) -> Sequence[float]:
        return self.estimate_fixed()

    def means(self, choices: Choices, branch: str) -> Sequence[float]:
        """The means of a state with these choices. A part that is new to it gets its estimate."""
        names = [Choices.name(branch_below(branch, part), "mean") for part in self.estimates]
        held = [choices.get(name) for name in names]
        if not any(held):
            return self._fixed
        return [
            (own or new) / MEAN_UNIT for own, new in zip(held, self.chosen.values(), strict=True)
        ]


class Mix(Stage):
    """Draws from named parts by weight. The parts all give samples, or all give batches."""

    pipelines: dict[str, Stages]
    """Sorted by name, so that the order in which the user wrote them changes nothing."""
    schedule: Schedule
    length: int | Literal["once"] | None
    tokens: ByTokens | None = None
    choose: Callable[[Any], Carry] | None = None
    """What `init` calls on a `Program`. A part that joins a run gets choices without `init`."""
    keyed_by_tokens: bool = False
    """Whether the schedule's keys count tokens rather than samples."""
    verb = "mix"

    def parts(self, branch: str) -> dict[str, Stages]:
        return {branch_below(branch, name): part for name, part in self.pipelines.items()}

    def with_parts(self, change: Callable[[Stages], Stages]) -> Stage:
        return replace(self, pipelines={name: change(p) for name, p in self.pipelines.items()})

    def build(self, upstream: Node, info: StageInfo) -> Node:
        cycles = self.length != "once"
        parts = tuple(_build_part(*part, info, cycles) for part in self.pipelines.items())
        kind = MixNode if cycles else OnceNode
        length = self.length if isinstance(self.length, int) else None
        schedule = _in_lane(self.schedule, info)
        node = kind(info, parts, schedule, length, keyed_by_tokens=self.keyed_by_tokens)
        if not cycles:
            self._check_once(parts, info)
        if self.tokens:
            node = replace(node, find_schedule=partial(self._by_tokens, self.tokens, info))
            node = replace(node, find_means=partial(self.tokens.means, info.choices, info.branch))
        for part in parts:
            if part.node.lanes != node.lanes:
                raise info.refuse(
                    f"needs shuffle(lanes={node.lanes}) in the part {part.name!r} too."
                )
        if len({part.node.gives_batches for part in parts}) > 1:
            raise info.refuse("has parts with batch and parts without. Batch all or none.")
        if (
            node.gives_batches
            and len({(part.node.shard, part.node.own_shards) for part in parts}) > 1
        ):
            raise info.refuse("has parts that are sharded differently. Shard after the mix.")
        return node

    def _check_once(self, parts: Sequence[CyclingPart], info: StageInfo) -> None:
        for number, part in enumerate(parts):
            if part.node.endless:
                why = "is endless. Give its own mix a length="
            elif not any(shares[number] for _, shares in self.schedule):
                why = "has the weight 0. Leave it out"
            else:
                continue
            raise info.refuse(f'has length="once", but its part {part.name!r} {why}.')

    def _by_tokens(self, tokens: ByTokens, info: StageInfo) -> Schedule:
        means = tokens.means(info.choices, info.branch)
        return _in_lane(schedule_of(list(self.pipelines), tokens.weights, means), info)

    def reweighed(self, weights: Any, choices: Choices) -> tuple[int, ...]:
        """The carry's entry for these weights: a digest of the parts' names, and their shares."""
        names = list(self.pipelines)
        means = self.tokens.means(choices, "") if self.tokens else None
        (_, shares), *later = schedule_of(names, weights, means)
        if later:
            raise PipelineError(
                "reweigh takes one weight for each part. Give a schedule to fl.mix."
            )
        return names_digest(names), *shares

    def ordering(self) -> Any:
        return ["mix", self.length]

    def __repr__(self) -> str:
        shares = zip(self.pipelines, self.schedule[0][1], strict=True)
        shown = [f"{name}={share / mixture.TICKETS:.3g}" for name, share in shares]
        if len(shown) > _PARTS_SHOWN:
            shown[_PARTS_SHOWN:] = [f"{len(shown) - _PARTS_SHOWN} more"]
        if len(self.schedule) > 1:
            shown.append(f"{len(self.schedule)} phases")
        if self.length is not None:
            shown.append(f"length={self.length!r}")
        return f"mix({', '.join(shown)})"


def _in_lane(schedule: Schedule, info: StageInfo) -> Schedule:
    """A schedule's keys count what all lanes give, and each lane draws an equal share."""
    lanes = info.lane.own.count if info.lane else 1
    return tuple((-(-start // lanes), shares) for start, shares in schedule)


def _build_part(name: str, stages: Stages, info: StageInfo, cycles: bool) -> CyclingPart:
    branch = branch_below(info.branch, name)
    try:
        built = build(stages, branch, info.lane, info.choices)
        if built.gives_batches:
            node: Node = replace(as_batches(built), cycles=cycles)
        else:
            node = in_lane(built, info)
    except PipelineError as error:
        raise PipelineError(f"In the part {name!r}: {error}") from None
    if isinstance(built, BatchNode) and isinstance(built.samples, LanesNode):
        raise info.refuse(f"cannot take the batches of lanes in {name!r}. Batch after the mix.")
    fingerprint = cache(partial(fingerprint_of, stages, built))
    key = branch_below(info.scope, name)
    part = CyclingPart(name, key, node, fingerprint, in_lane=info.lane is not None)
    if node.length == 0:
        raise part.empty()
    return part


def schedule_of(names: list[str], weights: Any, tokens: Sequence[float] | None = None) -> Schedule:
    """Checks the weights that the user gave to `mix`, and converts them to shares.

    Args:
        names: The parts, sorted.
        weights: A weight for each part, or a schedule of such dicts. A phase of a schedule may
            leave out a part that it does not draw.
        tokens: Each part's mean length, if the weights are shares of tokens.
    """
    if not isinstance(weights, Mapping) or not weights:
        raise PipelineError(f"mix's weights must be a dict with a weight for each of {names}.")
    is_schedule = all(isinstance(phase, Mapping) for phase in weights.values())
    phases = weights if is_schedule else {0: weights}
    starts = {_key(start): w for start, w in phases.items()}
    if 0 not in starts:
        raise PipelineError(f"mix's schedule must begin at sample 0, not at {min(starts)}.")
    weighted = {name for phase in starts.values() for name in phase}
    if unknown := weighted - set(names):
        raise PipelineError(f"mix has a weight for {unknown.pop()!r}, but its parts are {names}.")
    if missing := set(names) - weighted:
        raise PipelineError(f"mix has no weight for the part {min(missing)!r}. It may be 0.")
    return tuple((start, _shares(names, starts[start], tokens)) for start in sorted(starts))


def _key(start: Any) -> int:
    """Counts of tokens are often written as 2e9."""
    is_whole = isinstance(start, float) and start.is_integer()
    return integer("A key of mix's schedule", int(start) if is_whole else start, 0)


def _shares(names: list[str], weights: Mapping[str, Any], tokens: Sequence[float] | None) -> Shares:
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise PipelineError(f"mix's weight for {name!r} is {weight!r}, not a number from 0 up.")
    if not any(weights.values()):
        raise PipelineError("mix's weights are all 0, so it has nothing to draw.")
    means = dict(zip(names, tokens or [1] * len(names), strict=True))
    return mixture.shares([float(weights.get(name, 0)) / means[name] for name in names])
