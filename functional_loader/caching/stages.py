"""Which pipelines can be cached: those that give the same samples for every seed and host, and
that give them whether they run on all their inputs at once or on one run after another.
"""

from itertools import takewhile

from functional_loader.errors import PipelineError
from functional_loader.pipeline.api import Pipeline
from functional_loader.pipeline.stages.base import Stage, Stages, every_stage
from functional_loader.pipeline.stages.exclude import Exclude
from functional_loader.pipeline.stages.filters import Filter, FlatMap
from functional_loader.pipeline.stages.map_many import MapMany
from functional_loader.pipeline.stages.maps import Map, MapWithContext, Profile, RandomMap
from functional_loader.pipeline.stages.mix import Mix
from functional_loader.pipeline.stages.on_error import Replace, Skip
from functional_loader.pipeline.stages.ordering import (
    Pick,
    RepeatEach,
    Slice,
    Split,
    WeightedSample,
)
from functional_loader.pipeline.stages.pack import Pack
from functional_loader.pipeline.stages.shuffle import Shuffle
from functional_loader.pipeline.stages.sources import Concat, FromSource, FromStream, Zip

_INDEXED = FromSource, Concat, Zip, Slice, Pick, Split, RepeatEach, Map, Profile
_DIVISIBLE = Map, MapMany, Filter, FlatMap, Skip, RepeatEach, Profile, Pack
_SEEDED = Shuffle, WeightedSample, RandomMap, MapWithContext, Exclude
_BELOW = "Put it below fl.cache, on the pipeline that this returns."


def divide(stages: Stages) -> tuple[Stages, Stages]:
    """The stages that give the inputs, and those that run on them."""
    for _, stage in every_stage(stages):
        _check_unseeded(stage)
    is_stream = isinstance(stages[0], FromStream)
    top = stages[:1] if is_stream else tuple(takewhile(lambda s: isinstance(s, _INDEXED), stages))
    if getattr(stages[0], "interleave", 1) > 1:
        why = "it stores one part after another"
        raise _refuse("stream(interleave=)", why, "Leave that out, and shuffle the cache.")
    if not is_stream and (not top or Pipeline(top).steps_per_epoch is None):
        why = "its parts are built apart"
        raise _refuse(stages[0].label, why, "Cache each part at its own path, and join those.")
    for stage in stages[len(top) :]:
        if isinstance(stage, Pack) and is_stream:
            raise _refuse("pack below a stream", "its windows would cross the parts", _BELOW)
        if not isinstance(stage, _DIVISIBLE):
            raise _refuse(stage.label, "a cache holds single samples, built in any order", _BELOW)
    return top, stages[len(top) :]


def _check_unseeded(stage: Stage) -> None:
    why = "the samples would depend on the seed"
    if isinstance(stage, _SEEDED):
        raise _refuse(stage.label, why, _BELOW)
    if isinstance(stage, Mix):
        raise _refuse("mix", why, "Cache each part at its own path, and mix those.")
    if isinstance(stage, Replace):
        raise _refuse('on_error("replace")', why, 'Use on_error("skip").')
    if stage.uses_globals:
        advice = "If it draws nothing, pass seed_globals=False. Otherwise draw below fl.cache."
        raise _refuse(f"{stage.label} with seed_globals", why, advice)


def _refuse(what: str, why: str, advice: str) -> PipelineError:
    return PipelineError(f"fl.cache cannot store {what}: {why}. {advice}")
