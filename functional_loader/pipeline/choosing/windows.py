"""Chooses the size of each window, from the bytes and tokens of a few of its samples.

The fixed defaults count samples, and suit small ones. A window is one worker's task and is held
whole, so a large one delays the first batch and fills memory. A small one pads and mixes worse. The
samples are measured by running the pipeline itself, inline and with very small windows.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from functional_loader.errors import LoaderError
from functional_loader.pipeline.choosing.blocks import single_blocks, stops_choosing
from functional_loader.pipeline.inline import Inline
from functional_loader.pipeline.load import log
from functional_loader.pipeline.node import every_node, has_other_data
from functional_loader.pipeline.plan import (
    Entries,
    PlanContext,
    Planning,
    Summary,
    summary_of,
)
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.routers.concat import SequenceNode
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.site import (
    Choices,
    as_entries,
    branch_of,
    branch_of_stage,
    without_lane,
)
from functional_loader.pipeline.stages.base import Stage, Stages
from functional_loader.pipeline.stages.batch import never_short
from functional_loader.pipeline.stages.maps import UserStage
from functional_loader.pipeline.stages.pack import Pack
from functional_loader.pipeline.stages.shuffle import Shuffle, in_one_lane
from functional_loader.pipeline.stages.sources import FromStream
from functional_loader.pipeline.streams import StreamFeed
from functional_loader.pipeline.text.tokenize import Tokenize
from functional_loader.pipeline.windows.by_lengths import ByLengthsNode
from functional_loader.pipeline.windows.grouping import Grouping
from functional_loader.pipeline.windows.window_node import WindowNode
from functional_loader.state import State, choices_in

# The bytes that one window may hold. Workers compute a few more ahead.
_PLAIN_BYTES = 2**23
_SHUFFLED_STREAM_BYTES = 2**26
_GROUPED_BYTES = 2**28
_BYTES_IN_ALL = 2**28
"""For the windows of all parts and lanes together."""

_FEWEST_ROWS, _ROWS = 40, 80
"""A packed window's last row is half empty, so these many rows have 1.25% and 0.6% of padding."""
_WINDOWS_IN_A_BATCH = 8
"""Every host plans all of a batch's windows, so a large global batch gets larger ones."""
_TOKENS = 2**17
"""A window of short rows still gets this many tokens, so that its task repays being sent."""
_CHEAP_TOKENS = 2**20
"""The same under a fast tokenizer, beside which the fixed costs of a task weigh far more."""
_SHUFFLED_DOCUMENTS = 64
"""Where rows are shuffled, a window has this many documents to mix, if their bytes allow."""
_MOST_DOCUMENTS = 2**16

_PROBE_WINDOW = 4
_PROBE_WINDOWS, _PACKED_PROBE_WINDOWS = 4, 16
_PROBE_BYTES, _PROBE_TASKS = 2**25, 256
"""Measuring ends sooner if samples are large, or if an upstream filter keeps few of them."""


class _Size(NamedTuple):
    """What a window holds for each sample that enters it."""

    bytes: float
    tokens: float
    """Those that are packed, or 0."""


def choose_windows(program: Program) -> dict[str, int]:
    """The choices `window`. All the parts of a mix, and all lanes, share the budget."""
    windows = _windows(program)
    open_windows = {name: node for name, node in windows.items() if _is_open(node)}
    if not open_windows:
        return {}
    samples = program.batches.samples
    lanes = samples.count if isinstance(samples, LanesNode) else 1
    tokens = _tokens_for_a_task(program)
    rows = max(_ROWS, program.batches.size / len(windows) / _WINDOWS_IN_A_BATCH)
    probe = _probe(program)
    probes = _windows(probe)
    chosen = {}
    for name, node in open_windows.items():
        if name not in probes:  # Such as that of `repeat_each`, which needs one only in lanes.
            continue
        with _no_logging():
            size = _measure(probe, probes[name])
        if size is None:
            continue
        budget = min(_budget(node), _BYTES_IN_ALL / len(windows) / lanes)
        if node.row_length:
            window = _for_packing(node, size, budget, lanes, max(tokens, rows * node.row_length))
        else:
            window = _halved(node.window, budget / size.bytes, _fewest(node))
        if window != node.window:
            chosen[name] = window
    return chosen


def with_new_windows(program: Program, before: State, adopted: State) -> State:
    """`adopted`, with sizes chosen afresh for windows whose stages have changed since `before`.

    A size that suited short rows or a filter would pad long rows badly. An open window keeps its
    size, so no sample is lost or repeated by this. A run with no choices gets none.
    """
    if not choices_in(before.carry):
        return adopted
    old, carry = dict(before.carry), dict(adopted.carry)
    sizes = cache(lambda: choose_windows(program.with_choices(())))
    nodes = [n for n in every_node(program.for_state(adopted).node) if isinstance(n, WindowNode)]
    # An open window is planned again from the windows upstream of it, which must stay as they are.
    begun = [node for node in nodes if node.has_begun(carry)]
    held = {_name(n) for node in begun for n in every_node(node) if n is not node and n in nodes}
    for node in nodes:
        name, branch = _name(node), branch_of(node.id)
        then, now = before.fingerprint, adopted.fingerprint
        if "/" in branch and branch in old:
            then, now = old[branch][0], carry[branch][0]
        if then == now or has_other_data(then, now) or name in held:
            continue
        if node in begun:
            carry.setdefault(node.resized, (node.window,))
        carry.pop(name, None)
        if name in sizes():
            carry[name] = (sizes()[name],)
    return program.adopt(replace(adopted, carry=tuple(sorted(carry.items()))))


def _name(node: Any) -> str:
    """The name of a window node's choice, which all its copies in lanes share."""
    scope, _, mark = without_lane(node.id).rpartition("offset")
    return f"={scope}window{mark}"


def _windows(program: Program) -> dict[str, WindowNode]:
    """The window nodes by the names of their choices. Of several lanes' copies, one stands."""
    return {_name(n): n for n in every_node(program.node) if isinstance(n, WindowNode)}


def _is_open(node: WindowNode) -> bool:
    """Whether the user gave no size, and another size would neither drop nor unmix samples."""
    steps = [step for _, step in node.steps]
    if node.feed.window or any(step.window for step in steps):
        return False
    drops = any(isinstance(step, Grouping) and step.remainder == "drop" for step in steps)
    is_slice = any(isinstance(n, SequenceNode) and n.limit == node.window for n in node.inputs())
    return not drops and not is_slice


def _groups(node: WindowNode) -> bool:
    """Whether it forms batches or rows by a rule that does better on more samples."""
    return any(isinstance(step, Grouping) and not step.row_length for _, step in node.steps)


def _budget(node: WindowNode) -> int:
    if _groups(node):
        return _GROUPED_BYTES
    return _SHUFFLED_STREAM_BYTES if node.feed.shuffles else _PLAIN_BYTES


def _fewest(node: WindowNode) -> float:
    """Each key of a group leaves a short batch in every window, so those shrink only so far."""
    return node.window / 4 if _groups(node) else 1


def _halved(window: int, most: float, fewest: float) -> int:
    """`window`, halved until it is at most `most`, but never to less than `fewest`."""
    while window > most and window // 2 >= max(fewest, 1):
        window //= 2
    return window


def _tokens_for_a_task(program: Program) -> int:
    """More if fast tokenizers are the only functions before the last pack. Others may be slow."""
    stages = list(program.stages_by_id.values())  # A part's come before those that it feeds.
    packs = [number for number, stage in enumerate(stages) if isinstance(stage, Pack)]
    last = max(packs, default=0)
    functions = [stage.fn for stage in stages[:last] if isinstance(stage, UserStage)]
    is_cheap = all(isinstance(fn, Tokenize) and fn.is_fast for fn in functions)
    return _CHEAP_TOKENS if functions and is_cheap else _TOKENS


def _for_packing(node: WindowNode, size: _Size, budget: float, lanes: int, tokens: float) -> int:
    """About as few documents as have `tokens` and fill the rows well: the soonest first batch."""
    if not size.tokens:
        return node.window
    pack = [step for _, step in node.steps if step.row_length][-1]
    assert isinstance(pack, Grouping)
    in_a_row = node.row_length / size.tokens
    fewest = _FEWEST_ROWS * in_a_row
    wanted = fewest if lanes > 1 else tokens / size.tokens
    if pack.salts or node.feed.shuffles:
        wanted = max(wanted, _SHUFFLED_DOCUMENTS)
    if not pack.splits:  # Whole documents that are long for their rows need more to choose among.
        wanted = max(wanted, 1024 if in_a_row < 3 else 512)
    window = _halved(node.window, most=0, fewest=wanted)
    window = _halved(window, budget / size.bytes, fewest)
    if window < node.window and window * 3 // 4 >= wanted:
        window = window * 3 // 4
    length = min(upstream.length or _MOST_DOCUMENTS for upstream in node.inputs() or [node])
    while window < min(fewest, length) and window * 2 <= _MOST_DOCUMENTS:
        window *= 2
    return window


def _probe(program: Program) -> Program:
    """The pipeline, set to read as little as it can for a few samples."""
    stages = _for_probing(in_one_lane(program.stages))
    if any(shuffle.lanes > 1 for shuffle in program.stages_of(Shuffle).values()):
        stages = tuple(map(never_short, stages))  # Lanes have no last batch, but one lane has.
    plain = Program(stages, branch=program.branch)
    choices = single_blocks(plain) | dict.fromkeys(_windows(plain), _PROBE_WINDOW)
    for at in plain.stages_of(FromStream):
        choices[Choices.name(branch_of_stage(at), "interleave")] = _PROBE_WINDOW
    return plain.with_choices(as_entries(choices))


def _for_probing(stages: Stages) -> Stages:
    """Without `lengths=` too, which must change no choice since it changes no batch."""

    def changed(stage: Stage) -> Stage:
        names = ("window", "interleave", "lengths")
        cleared = {name: None for name in names if getattr(stage, name, None) is not None}
        if isinstance(stage, Shuffle) and stage.blocks:
            return replace(stage, blocks=1)
        if isinstance(stage, Pack):
            stage = replace(stage, spare=0)
        return replace(stage, **cleared) if cleared else stage

    return tuple(changed(stage.with_parts(_for_probing)) for stage in stages)


def _measure(probe: Program, node: WindowNode) -> _Size | None:
    """The mean size of the node's first samples, or None if none of them can be loaded."""
    if isinstance(node, ByLengthsNode):
        return None  # Its windows hold no data.
    if node.row_length:  # Only a window's last step counts tokens.
        packs = [number for number, (_, step) in enumerate(node.steps) if step.row_length]
        node = probe.members[node.id] = replace(node, steps=node.steps[: packs[-1] + 1])
    sizes: list[_Size] = []
    wanted = _PACKED_PROBE_WINDOWS if node.row_length else _PROBE_WINDOWS
    for summary, read in islice(_first_windows(probe, node), wanted):
        if not summary.failures:
            tokens = 0 if summary.tokens is None else int(summary.tokens[-1])
            sizes.append(_Size(summary.bytes + read, tokens))
        if sum(size.bytes for size in sizes) > _PROBE_BYTES:
            break
    if not sizes:
        return None
    # One very long document must not make the windows too small for all the others.
    usual = sorted(size.tokens for size in sizes)[: -1 if len(sizes) >= 8 else None]
    mean_bytes = sum(size.bytes for size in sizes) / len(sizes)
    return _Size(max(mean_bytes / _PROBE_WINDOW, 1), sum(usual) / len(usual) / _PROBE_WINDOW)


def _first_windows(probe: Program, node: WindowNode) -> Iterator[tuple[Summary, int]]:
    """Each window's summary, and the bytes that a stream has read for it and holds beside it."""
    inline, carry = Inline(probe), Entries()
    node.admit(carry, 0, adopt=True)
    inline.cache.plan_with(probe.choices)
    context = PlanContext(0, carry, inline.cache, strict=False)
    allowed = iter(range(_PROBE_TASKS))
    with _only_outages_raised(probe):
        while found := inline.drive(_limited(_next_window(node, context), allowed)):
            for error in found[0].failures.values():
                if stops_choosing(probe, error):
                    raise error
            yield found
            inline.cache.forget()


def _next_window(node: WindowNode, context: PlanContext) -> Planning[tuple[Summary, int] | None]:
    window = yield from node.feed.open(context, 0, node.spec, begun=False)
    if window is None:
        return None
    read = 0
    if isinstance(node.feed, StreamFeed) and node.steps:
        read = (yield from summary_of(window.args, context.results)).bytes
    summary = yield from summary_of(node._task(context.seed, window), context.results)
    node.feed.close(context.carry, window, summary)
    return summary, read


def _limited(
    plan: Planning[tuple[Summary, int] | None], allowed: Iterator[int]
) -> Planning[tuple[Summary, int] | None]:
    """The plan's result, or None once it has waited for more tasks than `allowed` has items."""
    try:
        for _ in allowed:
            yield next(plan)
    except StopIteration as end:
        found: tuple[Summary, int] | None = end.value
        return found
    return None


@contextmanager
def _only_outages_raised(probe: Program) -> Iterator[None]:
    """Any other error is left for the step that meets it."""
    try:
        yield
    except LoaderError as error:
        if stops_choosing(probe, error):
            raise


@contextmanager
def _no_logging() -> Iterator[None]:
    """Keeps `on_error` from reporting records here that the run will report again."""
    thread = threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        log.removeFilter(is_from_another_thread)
