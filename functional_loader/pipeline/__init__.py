"""Describes, plans and loads pipelines. The other folders import only the names listed here.

`program_of(pipeline)` is the way in. The `Program` that it returns plans steps, loads them, and
answers questions about the stages. If a caller needs more, give `Program` a method rather than
export a stage or a node. import-linter forbids imports of this package's modules from outside it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functional_loader.pipeline.api import Pipeline, pipeline_of, program_of
    from functional_loader.pipeline.array_steps import ArraySteps
    from functional_loader.pipeline.batches.batch_node import BatchNode
    from functional_loader.pipeline.batches.collate import Padded
    from functional_loader.pipeline.batches.labels import IGNORED
    from functional_loader.pipeline.batches.padding import PadToLongest
    from functional_loader.pipeline.checking import Checker, Fault
    from functional_loader.pipeline.constructors import source
    from functional_loader.pipeline.exchange import Exchange
    from functional_loader.pipeline.explain import Placed
    from functional_loader.pipeline.failures import Fatal, Unfit, verdict
    from functional_loader.pipeline.inline import Horizon, Inline, iterate
    from functional_loader.pipeline.lineage import Handover, Lineage, hand_over
    from functional_loader.pipeline.load import Workspace, log
    from functional_loader.pipeline.node import difference, has_other_ordering
    from functional_loader.pipeline.observer import Observer, Tally
    from functional_loader.pipeline.plan import Planning, Task, Work
    from functional_loader.pipeline.program import Program, Step
    from functional_loader.pipeline.readers import Block
    from functional_loader.pipeline.sample import Address, Record, Sample, bytes_in
    from functional_loader.pipeline.sharding import (
        check_each_record_once,
        flagged,
        is_padded,
        sharded,
        with_shard,
    )
    from functional_loader.pipeline.site import Shard, StageInfo, is_within, part_of
    from functional_loader.pipeline.stages.base import Stage, Stages
    from functional_loader.pipeline.stages.job import Job, RunJobs
    from functional_loader.pipeline.stages.requests import FromRequests, Lent
    from functional_loader.pipeline.stages.sources import FromSource, FromStream
    from functional_loader.pipeline.task_results import Entry, ResultCache, windows_among

__all__ = [
    "IGNORED",
    "Address",
    "ArraySteps",
    "BatchNode",
    "Block",
    "Checker",
    "Entry",
    "Exchange",
    "Fatal",
    "Fault",
    "FromRequests",
    "FromSource",
    "FromStream",
    "Handover",
    "Horizon",
    "Inline",
    "Job",
    "Lent",
    "Lineage",
    "Observer",
    "PadToLongest",
    "Padded",
    "Pipeline",
    "Placed",
    "Planning",
    "Program",
    "Record",
    "ResultCache",
    "RunJobs",
    "Sample",
    "Shard",
    "Stage",
    "StageInfo",
    "Stages",
    "Step",
    "Tally",
    "Task",
    "Unfit",
    "Work",
    "Workspace",
    "bytes_in",
    "check_each_record_once",
    "difference",
    "flagged",
    "hand_over",
    "has_other_ordering",
    "is_padded",
    "is_within",
    "iterate",
    "log",
    "part_of",
    "pipeline_of",
    "program_of",
    "sharded",
    "source",
    "verdict",
    "windows_among",
    "with_shard",
]

# Imported on first use, so that a worker process starts with only the modules that it needs.
_NAMES_BY_MODULE = {
    "api": ["Pipeline", "pipeline_of", "program_of"],
    "array_steps": ["ArraySteps"],
    "batches.batch_node": ["BatchNode"],
    "batches.collate": ["Padded"],
    "batches.labels": ["IGNORED"],
    "batches.padding": ["PadToLongest"],
    "checking": ["Checker", "Fault"],
    "constructors": ["source"],
    "exchange": ["Exchange"],
    "explain": ["Placed"],
    "failures": ["Fatal", "Unfit", "verdict"],
    "inline": ["Horizon", "Inline", "iterate"],
    "lineage": ["Handover", "Lineage", "hand_over"],
    "load": ["Workspace", "log"],
    "node": ["difference", "has_other_ordering"],
    "observer": ["Observer", "Tally"],
    "plan": ["Planning", "Task", "Work"],
    "program": ["Program", "Step"],
    "readers": ["Block"],
    "sample": ["Address", "Record", "Sample", "bytes_in"],
    "sharding": [
        "check_each_record_once",
        "flagged",
        "is_padded",
        "sharded",
        "with_shard",
    ],
    "site": ["Shard", "StageInfo", "is_within", "part_of"],
    "stages.base": ["Stage", "Stages"],
    "stages.job": ["Job", "RunJobs"],
    "stages.requests": ["FromRequests", "Lent"],
    "stages.sources": ["FromSource", "FromStream"],
    "task_results": ["Entry", "ResultCache", "windows_among"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
