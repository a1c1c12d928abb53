"""Rewrites a pipeline as the finite ones that together load one epoch of it, for every host."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from functional_loader.pipeline.core.site import branch_below
from functional_loader.pipeline.stages.base import Stages
from functional_loader.pipeline.stages.maps import Profile
from functional_loader.pipeline.stages.mix import Mix
from functional_loader.pipeline.stages.on_error import Replace, Skip
from functional_loader.pipeline.stages.ordering import Partition, Pick, Slice, Split, WeightedSample

_BY_POSITION = Pick, Slice, Split, WeightedSample


def exposed(stages: Stages) -> Stages:
    """Without the stages that keep records, or their failures, from this host."""
    kept = []
    for number, stage in enumerate(stages):
        # Weights or indices below a partition were made for this host's records alone.
        is_needed = any(isinstance(below, _BY_POSITION) for below in stages[number:])
        hides = isinstance(stage, Partition) and not is_needed
        if not hides and not isinstance(stage, Skip | Replace | Profile):
            kept.append(stage.with_parts(exposed))
    return tuple(kept)


def passes(stages: Stages, branch: str = "") -> Iterator[tuple[Stages, str]]:
    """Each with the branch that it stands for. An endless mix gives one for each part it draws."""
    mix, *below = stages
    if not isinstance(mix, Mix) or mix.length is not None:
        yield stages, branch
        return
    for number, (name, part) in enumerate(mix.pipelines.items()):
        if any(shares[number] for _, shares in mix.schedule):
            own = (_for_part(stage, name) for stage in below)
            yield from passes((*part, *own), branch_below(branch, name))


def _for_part(stage: Any, name: str) -> Any:
    lengths = getattr(stage, "lengths", None)
    return replace(stage, lengths=lengths[name]) if isinstance(lengths, Mapping) else stage
