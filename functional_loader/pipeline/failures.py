"""Decides which failures `on_error` may act on.

A failure travels as a value in its sample's place, so that an `on_error` downstream can handle it.
Otherwise the step that would have held the sample raises it. A transient failure is always raised:
a retry might succeed, so skipping the record would make the batch depend on luck.
"""

import errno
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from functional_loader.errors import WorkerError, is_transient_status

E = TypeVar("E", bound=BaseException)

FAILURES = (Exception, SystemExit)
"""What is caught from user code. `KeyboardInterrupt` is left for the training loop."""

# HTTP clients and `subprocess` define their own error classes, which derive from none of Python's.
# They are recognised by name, so that those libraries need not be imported.
_OUTAGE_WORDS = ("Timeout", "ConnectionError", "ConnectError", "IncompleteRead", "gaierror")
_OUTAGE_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH}


class Unfit(ValueError):
    """One of the package's own stages cannot use a sample. No traceback would help."""


class Fatal(Exception):
    """Raised in a record's place, since working on it has killed or hung a worker."""


class Verdict(NamedTuple):
    """What an error and its causes say about a failure.

    It is stored on the error, because the causes may be lost when the error is pickled.

    Attributes:
        outage: Whether a network or a server is down.
        transient: Whether the failure is transient: an outage, or a fault of this machine.
        final: Whether `on_error` must not act on it, whatever its `errors=` says.
        kinds: The full names of the classes of the error and its causes, with their bases.
    """

    outage: bool
    transient: bool
    final: bool
    kinds: frozenset[str]


def verdict(error: BaseException) -> Verdict:
    """The error's verdict, which is worked out once."""
    if "_verdict" not in vars(error):
        vars(error)["_verdict"] = _judge(error)
    found: Verdict = vars(error)["_verdict"]
    return found


def _judge(error: BaseException) -> Verdict:
    causes = list(_causes(error, handled=False))
    earlier: list[Verdict] = [vars(e)["_verdict"] for e in causes if "_verdict" in vars(e)]
    outage = any(map(_is_outage, _causes(error, handled=True))) or any(v.outage for v in earlier)
    transient = outage or any(map(_is_machine_fault, causes)) or any(v.transient for v in earlier)
    kinds = frozenset(_name(kind) for cause in causes for kind in type(cause).__mro__)
    is_final = "builtins.SystemExit" in kinds or any(v.final for v in earlier)
    return Verdict(outage, transient, is_final, kinds.union(*(v.kinds for v in earlier)))


def is_about_the_record(error: BaseException, also: Sequence[type] = ()) -> bool:
    """Whether `on_error` may act. It takes a transient failure only of a class in `also`."""
    found = verdict(error)
    if found.final:
        return False
    return not found.transient or any(_name(kind) in found.kinds for kind in also)


def final(error: E) -> E:
    """Marks `error` as one that `on_error` must not act on."""
    vars(error)["_verdict"] = verdict(error)._replace(final=True)
    return error


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _causes(error: BaseException, handled: bool) -> Iterator[BaseException]:
    """`error` and every error that it wraps. With `handled`, each one's `__context__` too."""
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
    status = _status_of(error)
    return (
        any(word in names for word in _OUTAGE_WORDS)
        or (isinstance(error, OSError) and error.errno in _OUTAGE_ERRNOS)
        or (isinstance(status, int) and is_transient_status(status))
    )


def _status_of(error: BaseException) -> object:
    """The HTTP status that a client's error carries, if it has one."""
    reply = vars(error).get("response", error)  # urllib's error is its own reply.
    if isinstance(reply, dict):  # botocore's.
        return reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(reply, "status_code", None) or getattr(reply, "status", None)


def _is_machine_fault(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return bool(error.errno)
    return isinstance(error, MemoryError | ImportError | WorkerError)
