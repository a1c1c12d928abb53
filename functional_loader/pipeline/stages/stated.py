"""Measures that the user states in advance: `lengths=`, or an array in place of a function.

They have one entry for each record of the sources upstream. This module checks them, and hands them
to the indexed nodes, whose `survey` then gives each sample's measure without reading it.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from functional_loader._util.arguments import refusal
from functional_loader._util.tensors import Array, to_numpy
from functional_loader.errors import PipelineError
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.routers.mix_node import MixNode
from functional_loader.pipeline.stages.base import Stages
from functional_loader.pipeline.windows.grouping import Grouping


def function_or_arrays(what: str, value: Any) -> Any:
    """An argument that is a function, or else an array or dicts of arrays, which are converted."""
    return value if callable(value) else _arrays(what, value)


def _arrays(what: str, value: Any) -> Any:
    if isinstance(value, Mapping) and value:
        return {key: _arrays(what, each) for key, each in value.items()}
    rule = "a function, an array with an entry for each record, or a dict of such arrays"
    try:
        array = np.asarray(to_numpy(value))
    except ValueError:  # The entries differ in length.
        raise refusal(what, value, rule) from None
    if not array.ndim:
        raise refusal(what, value, rule)
    return array


def cannot_state(step: Grouping, where: str) -> PipelineError:
    """The error for stated measures at a place where the plan cannot use them."""
    return step.info.refuse(f"cannot use {step.stated_as} {where}. {step.stated_advice}")


def check_no_substitutes(step: Grouping) -> None:
    """Refuses an upstream `on_error("replace")`, for a step that cannot check what was stated."""
    if _has_on_error(step.info.upstream):
        advice = "Put on_error downstream" if step.makes_batches else "Use exclude"
        raise step.info.refuse(
            f"cannot use {step.stated_as} downstream of on_error, since a substitute has another "
            f"entry than the record that it replaces. {advice}, or give a function instead."
        )


def _has_on_error(stages: Stages) -> bool:
    """An attached pipeline does not count, since its records have no stated entries."""
    own = [stage for stage in stages if stage.verb != "attach"]
    parts = (part for stage in own for part in stage.parts("").values())
    return any(stage.verb == "on_error" for stage in own) or any(map(_has_on_error, parts))


def with_stated(upstream: Node, step: Grouping, stated: Any) -> Node:
    """`upstream`, with `survey` giving the measures that the user stated."""
    if isinstance(upstream, MixNode):
        names = [part.name for part in upstream.parts]
        if stated is True:
            stated = dict.fromkeys(names, True)
        if not isinstance(stated, Mapping) or set(stated) != set(names):
            what = "lengths= must be True or" if step.measures_lengths else "its arrays must be in"
            raise step.info.refuse(f"follows a mix, so {what} a dict for {names}.")
        return upstream.with_parts(lambda part: with_stated(part.node, step, stated[part.name]))
    if not isinstance(upstream, IndexedNode):
        raise cannot_state(step, "on samples that have no index")
    columns = step.info.once(partial(columns_for, upstream, step, stated), upstream.info.id)
    return replace(upstream, stated=partial(entries, columns))


def columns_for(records: IndexedNode, step: Grouping, stated: Any) -> Array | dict[Any, Array]:
    """The stated array, or dict of arrays, once it is known to fit these records."""
    fields = step.separate_fields
    if fields and stated is True:
        stated = dict.fromkeys(fields, True)
    if fields and not (isinstance(stated, Mapping) and set(stated) == set(fields)):
        raise step.info.refuse(f"needs lengths= to be True, or a dict for {list(fields)}.")
    if isinstance(stated, Mapping) and (fields or not step.measures_lengths):
        return {field: _column(records, step, own, (field,)) for field, own in stated.items()}
    return _column(records, step, stated, step.measured_fields)


def _column(records: IndexedNode, step: Grouping, stated: Any, fields: tuple[Any, ...]) -> Array:
    if stated is True:
        offered = [records.offered_lengths(field) for field in fields or [None]]
        if any(lengths is None for lengths in offered):
            raise step.info.refuse(
                "has lengths=True, but a source offers no `lengths`. Give an array of them."
            )
        stated = reduce(np.maximum, offered)
    column = np.asarray(None if isinstance(stated, Mapping) else stated)
    count = records.firsts[-1]
    if step.measures_lengths:
        fits = column.shape == (count,) and column.dtype.kind in "iu"
        wanted = "lengths= to be True, or one integer"
    else:
        fits, wanted = column.shape[:1] == (count,), "a function, or one entry"
    if not fits:
        raise step.info.refuse(
            f"needs {wanted} for each of the {count} records in its sources, in stored order. "
            f"It has {column.dtype}{list(column.shape)}."
        )
    return column


def entries(columns: Array | dict[Any, Array], records: Array) -> list[Any]:
    """These records' measures, in Python's own types. A dict of arrays gives dicts."""
    if not isinstance(columns, dict):
        return list(columns[records].tolist())
    rows = zip(*(column[records].tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
