"""Chooses the settings that a pipeline leaves open, for `init` to write into the state.

A choice depends on the pipeline and the data alone: never on the seed, the host, its memory, the
workers, or whether the files are on a disk or at a URL. So all hosts begin with the same choices.
The state remembers them, so a later release may choose otherwise and still go on with an old run.
How they are chosen is therefore no part of the format. docs/formats.md says what each one does.
"""

from functional_loader.pipeline.choosing.blocks import choose_blocks, single_blocks
from functional_loader.pipeline.choosing.windows import choose_windows, with_new_windows
from functional_loader.pipeline.node import every_node
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.site import Choices, as_entries, branch_below, branch_of_stage
from functional_loader.pipeline.stages.maps import DatedFunction, Map
from functional_loader.pipeline.stages.mix import Mix
from functional_loader.pipeline.stages.sources import FromStream
from functional_loader.pipeline.streams import BY_SIZE, EQUAL_PARTS, StreamFeed
from functional_loader.pipeline.windows.window_node import WindowNode
from functional_loader.state import Carry

__all__ = ["choose", "choose_without_reading", "with_new_windows"]

_INTERLEAVE = 8
"""Parts that a shuffled stream mixes. Each has a buffer, and is read again at a resume."""
_MOST_OPEN = 64
"""Parts that may be open in all streams and lanes together, unless there are more of those."""


def choose(program: Program) -> Carry:
    """The entries for a first state. A setting whose fixed default will do gets none.

    A record that fails is left out of the measurements. A timeout or an outage is raised, since
    another host might not meet it, and would then choose otherwise. One that an `on_error` names
    counts as the record's failure.
    """
    chosen = _of_streams(program) | _of_mixes(program) | _days(program)
    return as_entries(chosen | choose_blocks(program) | choose_windows(program))


def choose_without_reading(program: Program) -> Carry:
    """Choices that decode each block once, for a tool that cannot trust any record."""
    return as_entries(single_blocks(program))


def _of_streams(program: Program) -> dict[str, int]:
    """How many parts each shuffled stream interleaves, and how they are dealt to lanes."""
    windows = (node for node in every_node(program.node) if isinstance(node, WindowNode))
    feeds = [node.feed for node in windows if isinstance(node.feed, StreamFeed)]
    shuffled = {feed.info.id: feed for feed in feeds if feed.shuffles}  # One of each's lanes.
    chosen = {}
    for at, stage in program.stages_of(FromStream).items():
        if at not in shuffled:
            continue
        branch, lanes = shuffled[at].info.branch, shuffled[at].parts.lane.count
        interleave = min(_INTERLEAVE, _MOST_OPEN // lanes // len(shuffled), len(stage.inputs))
        if stage.interleave is None and interleave > 1:
            chosen[Choices.name(branch, "interleave")] = interleave
        if dealing := _dealing(stage, lanes):
            chosen[Choices.name(branch, "dealing")] = dealing
    return chosen


def _dealing(stream: FromStream, lanes: int) -> int | None:
    """None where lanes that take the parts in turn get equal shares."""
    parts = len(stream.inputs)
    if lanes == 1 or parts == 1:
        return None
    sizes = stream.part_sizes
    if sizes is not None and sizes.min() != sizes.max():
        return BY_SIZE
    return EQUAL_PARTS if parts % lanes and lanes % parts else None


def _of_mixes(program: Program) -> dict[str, int]:
    """The mean length of each part of a mix by tokens, which `fl.mix` has estimated already."""
    chosen = {}
    for at, mix in program.stages_of(Mix).items():
        for part, mean in mix.tokens.chosen.items() if mix.tokens else ():
            chosen[Choices.name(branch_below(branch_of_stage(at), part), "mean")] = mean
    return chosen


def _days(program: Program) -> dict[str, int]:
    """The day of each function whose results hold the date."""
    chosen: dict[str, int] = {}
    for at, stage in program.stages_of(Map).items():
        if isinstance(stage.fn, DatedFunction) and stage.fn.day:
            chosen[Choices.name(branch_of_stage(at), "day")] = stage.fn.day.toordinal()
    return chosen
