"""Which failures `on_error` may act on.

A failure travels as a value in its sample's place. So `on_error` below it can deal with it, and
otherwise it is raised by the step that would have held the sample.
"""

from typing import TypeVar

E = TypeVar("E", bound=BaseException)

FAILURES = (Exception, SystemExit)
"""What user code may raise. Ctrl-C is the trainer's, and passes through."""


class Unfit(ValueError):
    """One of the package's own stages cannot use a sample. No traceback would help."""


class Fatal(Exception):
    """Raised in a record's place, since working on it has killed or hung a worker."""


def is_about_the_record(error: BaseException | None) -> bool:
    """Whether `on_error` may act. If another try could succeed, acting would break purity."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        transient = MemoryError | TimeoutError | ConnectionError | ImportError | SystemExit
        if isinstance(error, transient) or (isinstance(error, OSError) and error.errno):
            return False
        if getattr(error, "_final", False):
            return False
        error = error.__cause__
    return True


def final(error: E) -> E:
    """Puts `error` beyond the reach of `on_error`."""
    vars(error)["_final"] = True
    return error
