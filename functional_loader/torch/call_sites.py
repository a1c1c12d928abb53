"""Tells `next(iter(loader))` from a loop that happens to take only one batch.

A run that resumes with one batch left in its epoch makes the same calls in both cases: `iter`, one
`next`, and no more. Taking a look for a loop would lose that batch, and taking a loop for a look
would train on it twice. Only the caller's code differs, so this module reads its jumps. Nothing
else in the loader depends on the caller's code.
"""

import dis
from types import CodeType
from typing import NamedTuple

from functional_loader._util.callers import outside_frame


class CallSite(NamedTuple):
    """An instruction in the user's program."""

    code: CodeType
    offset: int


def call_site() -> CallSite:
    """Where the program has called this package."""
    frame, _ = outside_frame()
    return CallSite(frame.f_code, frame.f_lasti)


def is_in_no_loop(of_iter: CallSite, of_next: CallSite) -> bool:
    """Whether this call of `next` can run only once for each run of that call of `iter`."""
    if of_iter.code is not of_next.code:
        return False
    for jump in dis.get_instructions(of_next.code):
        is_back = "JUMP_BACKWARD" in jump.opname and jump.offset >= of_next.offset
        if is_back and of_iter.offset < jump.argval <= of_next.offset:
            return False
    return True
