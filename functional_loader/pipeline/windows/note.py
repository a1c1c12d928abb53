"""A window's entry of checks and counts in the carry."""

from typing import NamedTuple

from functional_loader.errors import StateMismatch
from functional_loader.pipeline.core.plan import Summary


class Note(NamedTuple):
    """What a state knows of its windows beside its place. Those of the first release lack it."""

    digest: int
    """Of the open window, or 0."""
    window: int
    row_length: int
    outputs: int
    """Given since `init`."""
    tokens: int

    def after(self, summary: Summary, offset: int, stop: int, label: str) -> "Note":
        """The note once a window has given its outputs from `offset` to `stop`."""
        if offset and self.digest and summary.digest not in (self.digest, 0):
            raise StateMismatch(
                f"The open window of {label} has other outputs than when the state was "
                "saved, so samples would be lost and repeated: a function or the data changed. To "
                "leave records out, undo that and use pipeline.exclude(records). To go on all the "
                "same, use pipeline.adopt(state)."
            )
        before, given = summary.tokens, max(stop - offset, 0)
        tokens = 0 if before is None or not given else before.item(stop) - before.item(offset)
        return self._replace(
            digest=summary.digest, outputs=self.outputs + given, tokens=self.tokens + tokens
        )
