"""Which failures `on_error` may act on.

A failure travels as a value in its sample's place. So `on_error` below it can deal with it, and
otherwise it is raised by the step that would have held the sample. If another try might succeed,
skipping would make a batch depend on luck, so such a failure is always raised.
"""

import errno
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from functional_loader.errors import WorkerError

E = TypeVar("E", bound=BaseException)

FAILURES = (Exception, SystemExit)
"""What user code may raise. Ctrl-C is the trainer's, and passes through."""

# The HTTP clients and `subprocess` have classes of their own, which derive from none of Python's.
_OUTAGE_WORDS = ("Timeout", "ConnectionError", "ConnectError", "IncompleteRead", "gaierror")
_OUTAGE_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH}
_OUTAGE_STATUSES = {408, 425, 429, 500, 502, 503, 504}


class Unfit(ValueError):
    """One of the package's own stages cannot use a sample. No traceback would help."""


class Fatal(Exception):
    """Raised in a record's place, since working on it has killed or hung a worker."""


class Verdict(NamedTuple):
    """What matters about an error's causes. Unlike those, it can always go to another process."""

    outage: bool
    may_pass: bool
    """Whether another try might not fail: an outage, or any fault of the machine."""
    final: bool
    kinds: frozenset[str]


def verdict(error: BaseException) -> Verdict:
    found: Verdict | None = vars(error).get("_verdict")
    if found is None:
        causes = list(_causes(error, handled=False))
        known: list[Verdict] = [vars(e)["_verdict"] for e in causes if "_verdict" in vars(e)]
        outage = any(map(_is_outage, _causes(error, handled=True))) or any(v.outage for v in known)
        kinds = {_name(kind) for cause in causes for kind in type(cause).__mro__}
        found = vars(error)["_verdict"] = Verdict(
            outage,
            outage or any(map(_is_the_machines, causes)) or any(v.may_pass for v in known),
            any(v.final for v in known) or "builtins.SystemExit" in kinds,
            frozenset(kinds).union(*(v.kinds for v in known)),
        )
    return found


def is_about_the_record(error: BaseException, also: Sequence[type] = ()) -> bool:
    """Whether `on_error` may act. `also` has the classes that the user told it to take."""
    _, may_pass, is_final, kinds = verdict(error)
    return not is_final and (not may_pass or any(_name(kind) in kinds for kind in also))


def final(error: E) -> E:
    """Puts `error` beyond the reach of `on_error`."""
    vars(error)["_verdict"] = verdict(error)._replace(final=True)
    return error


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _causes(error: BaseException, handled: bool) -> Iterator[BaseException]:
    """`error`, all that it wraps and, if asked, whatever was being `handled` when it was raised."""
    found, seen = [error], {id(error)}
    for each in found:
        yield each
        wrapped = [each.__cause__, *each.args, vars(each).get("reason")]
        wrapped += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for other in [*wrapped, each.__context__] if handled else wrapped:
            if isinstance(other, BaseException) and id(other) not in seen:
                seen.add(id(other))
                found.append(other)


def _is_outage(error: BaseException) -> bool:
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    reply = vars(error).get("response", error)  # urllib's error is its own reply.
    status = getattr(reply, "status_code", None) or getattr(reply, "status", None)
    return (
        any(word in names for word in _OUTAGE_WORDS)
        or (isinstance(error, OSError) and error.errno in _OUTAGE_ERRNOS)
        or (isinstance(status, int) and status in _OUTAGE_STATUSES)
    )


def _is_the_machines(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return bool(error.errno)
    return isinstance(error, MemoryError | ImportError | WorkerError)
