"""What a window node does besides, if its windows are cut from a mix.

A window keeps the weights that it opened with, and the mix's own entries stand still until it
closes. So this module counts what each part has given meanwhile, and the tokens that a schedule
goes by. It also ends a window early where other weights are due. That never changes an output that
has been given, and the samples that are cut off are drawn again by later windows.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from functional_loader.pipeline.node import PROMPTLY
from functional_loader.pipeline.plan import Entries, Origins, Summary
from functional_loader.pipeline.routers.mix_node import MixNode
from functional_loader.pipeline.routers.router import CyclingPart
from functional_loader.pipeline.windows.feeds import RangeFeed
from functional_loader.pipeline.windows.grouping import Grouping
from functional_loader.pipeline.windows.outputs import WindowStep

_FEW_OUTPUTS = 16
"""New weights leave a window at least this many, and cut off no fewer. A window's last row is half
padding, and a shortened window is computed again."""


class Given(NamedTuple):
    """The carry's note of what a part has given through the windows."""

    samples: int
    """Of the open window. The part's own entry counts those before it."""
    tokens: int
    """In packed rows since `init`."""


def given_by(part: CyclingPart, carry: Entries) -> Given | None:
    found = carry.get(_note(part), ())
    return Given(*found) if len(found) == len(Given._fields) else None


def _note(part: CyclingPart) -> str:
    return f"~{part.key}:given"


def _every_part(mix: MixNode) -> Iterator[CyclingPart]:
    for part in mix.parts:
        yield part
        if isinstance(part.node, MixNode):
            yield from _every_part(part.node)


class MixedWindows:
    """The helper of one window node, whose stages do `steps` and give rows of `row_length`."""

    def __init__(
        self, feed: RangeFeed, mix: MixNode, steps: Sequence[WindowStep], row_length: int
    ) -> None:
        self._feed, self._mix, self._row_length = feed, mix, row_length
        self._counts_tokens = mix.keyed_by_tokens and mix.is_packed
        laid_out = [step for step in steps if isinstance(step, Grouping)]
        self._keeps_order = all(step.splits and step is steps[-1] for step in laid_out)

    @cached_property
    def _notes_by_source(self) -> dict[int | str, list[str]]:
        notes: dict[int | str, list[str]] = {}
        for part in _every_part(self._mix):
            for member in part.node.members():
                notes.setdefault(member.id, []).append(_note(part))
        return notes

    def admit(self, carry: Entries, outputs: int, begun: bool, has_notes: bool) -> None:
        """Adds the entries that are missing. The node has given `outputs` since `init`."""
        if self._counts_tokens:
            carry.setdefault(self._mix.tokens, (outputs * self._row_length,))
            carry.setdefault(self._feed.limit, (0,))
        for part in _every_part(self._mix) if has_notes else ():
            _, epoch, cursor, share = part.place(carry)
            if not (epoch or cursor or (begun and share)):  # Otherwise its past is not known.
                carry.setdefault(_note(part), (0, 0))

    def count(self, carry: Entries, summary: Summary, offset: int, count: int) -> None:
        """Notes that the open window has given `count` outputs from `offset` on."""
        if self._counts_tokens:
            carry[self._mix.tokens] = (carry[self._mix.tokens][0] + count * self._row_length,)
        if summary.origins is None:
            return
        origins = summary.origins.between(offset, count)
        columns = origins.sources.tolist(), origins.is_new.tolist(), origins.tokens.tolist()
        for source, is_new, tokens in zip(*columns, strict=True):
            for name in self._notes_by_source.get(source, ()):
                if name in carry:
                    carry[name] = carry[name][0] + is_new, carry[name][-1] + tokens

    def close(self, carry: Entries, size: int) -> None:
        """Readies the carry for the next window, while the mix's entries are still the old ones."""
        for part in _every_part(self._mix):
            if given := given_by(part, carry):
                carry[_note(part)] = 0, given.tokens
        (limit,) = carry.get(self._feed.limit, (0,))
        # While new weights keep coming, windows stay short, so that little is cut off.
        if limit and not self._has_new_weights(carry):
            grows = PROMPTLY in carry and 2 * limit < size
            carry[self._feed.limit] = (2 * limit if grows else 0,)

    def shorten(self, carry: Entries, summary: Summary, offset: int, begun: bool) -> bool:
        """Makes the open window end where other weights are due. Returns whether it has."""
        if summary.origins is None or summary.failures:
            return False
        if not begun:
            last = self._last_before_key(carry, summary, summary.origins)
        elif self._keeps_order and self._has_new_weights(carry):
            last = _last_needed(summary, summary.origins, offset)
        else:
            return False
        start, stop = carry[self._feed.name]
        if last is None or last + 1 >= stop:
            return False
        carry[self._feed.name] = start, last + 1
        carry[self._feed.limit] = (last + 1 - start,)
        return True

    def _has_new_weights(self, carry: Entries) -> bool:
        is_steered = PROMPTLY in carry and not self._mix.info.branch
        return is_steered and self._mix.has_new_weights(carry)

    def _last_before_key(self, carry: Entries, summary: Summary, origins: Origins) -> int | None:
        """The position of the document with which the window's tokens reach the next key."""
        left = self._mix.tokens_to_next_phase(carry) if self._counts_tokens else None
        if left is None or summary.size * self._row_length <= left:
            return None
        in_order = origins.positions.argsort(kind="stable")
        reaching = np.cumsum(origins.tokens[in_order]).searchsorted(left)
        return int(origins.positions[in_order[reaching]]) if reaching < len(in_order) else None


def _last_needed(summary: Summary, origins: Origins, offset: int) -> int | None:
    """The last position that the outputs given so far need, if it is worth stopping there."""
    kept = max(offset, _FEW_OUTPUTS)
    if summary.size <= kept + _FEW_OUTPUTS or (np.diff(origins.positions) < 0).any():
        return None
    return int(origins.between(0, kept).positions[-1])
