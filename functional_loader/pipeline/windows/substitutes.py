"""Which of a window's outputs stands in for one that `exclude` leaves out."""

from collections.abc import Callable

from functional_loader.errors import PipelineError
from functional_loader.pipeline.core.draws import entropy
from functional_loader.pipeline.core.load import LoadContext
from functional_loader.pipeline.core.sample import Address


def substitute(
    row: int,
    among: range,
    records: Callable[[int], tuple[Address, ...]],
    epoch: int,
    pads: bool,
    load: LoadContext,
) -> int:
    """The row or, if it is excluded, another `among` those of its window or group."""
    if not load.excludes(own := records(row)):
        return row
    first = int.from_bytes(entropy(load.seed, epoch, *own[0])[:8], "little")
    for number in range(first, first + len(among)):
        if not load.excludes(records(other := among[number % len(among)])):
            return other
    if pads:
        return row  # It is marked invalid.
    raise PipelineError(
        f"exclude finds no substitute for {load.catalogue(own[0])}, since its window or "
        "group holds nothing else. Leave it out with a filter and go on with "
        'pipeline.adopt(state), or use remainder="pad" in a group.'
    )
