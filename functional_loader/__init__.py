"""A data loader whose whole state is a few integers."""

from typing import TYPE_CHECKING, Any

from functional_loader.errors import (
    LoaderError,
    PipelineError,
    SampleError,
    SourceError,
    StateError,
    StateMismatch,
    WorkerError,
)
from functional_loader.seeds import Seeds
from functional_loader.sources.protocol import Source
from functional_loader.state import State

if TYPE_CHECKING:
    from functional_loader.caching.build import cache
    from functional_loader.pipeline.api import Pipeline
    from functional_loader.pipeline.batches.causal_lm import causal_lm
    from functional_loader.pipeline.batches.collate import Padded
    from functional_loader.pipeline.batches.pad_to import PadTo
    from functional_loader.pipeline.batches.padding import PadToLongest
    from functional_loader.pipeline.constructors import concat, mix, source, stream, zip
    from functional_loader.pipeline.draws import Context
    from functional_loader.pipeline.text.chat import chat
    from functional_loader.pipeline.text.tokenize import tokenize
    from functional_loader.runtime.grain_iterator import GrainIterator
    from functional_loader.runtime.loader import Loader
    from functional_loader.runtime.preemption import Preemption
    from functional_loader.runtime.settings import WorkerInfo

__all__ = [
    "Context",
    "GrainIterator",
    "Loader",
    "LoaderError",
    "PadTo",
    "PadToLongest",
    "Padded",
    "Pipeline",
    "PipelineError",
    "Preemption",
    "SampleError",
    "Seeds",
    "Source",
    "SourceError",
    "State",
    "StateError",
    "StateMismatch",
    "WorkerError",
    "WorkerInfo",
    "cache",
    "causal_lm",
    "chat",
    "concat",
    "mix",
    "source",
    "stream",
    "tokenize",
    "zip",
]

# Imported on first use: a worker process then starts with only the modules that it needs.
_HOMES = {
    **dict.fromkeys(["concat", "mix", "source", "stream", "zip"], "pipeline.constructors"),
    "cache": "caching.build",
    "causal_lm": "pipeline.batches.causal_lm",
    "chat": "pipeline.text.chat",
    "Context": "pipeline.draws",
    "GrainIterator": "runtime.grain_iterator",
    "Loader": "runtime.loader",
    "PadTo": "pipeline.batches.pad_to",
    "PadToLongest": "pipeline.batches.padding",
    "Padded": "pipeline.batches.collate",
    "Pipeline": "pipeline.api",
    "Preemption": "runtime.preemption",
    "tokenize": "pipeline.text.tokenize",
    "WorkerInfo": "runtime.settings",
}
_TRAINERS = ("accelerate", "lightning", "transformers", "trl")
_SUBPACKAGES = ("audio", "images", "jax", "tools", "torch", "video", *_TRAINERS)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        from importlib import import_module

        if name in _SUBPACKAGES:
            return import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)
