"""The package's errors. Each says what went wrong, where, and what to do about it.

No message shows a URL's password or query, even where it quotes an error of the user's own code.
"""

import re

# The second form is a password that holds a slash, or one that was shortened before its "@".
_LOGIN = re.compile(
    r"""(?<=://)(?:[^\s/?#"']*@|[^\s/:@\["']*:(?!\d*(?:[^\w%@!$*+=~-]|$))[^\s@"']*@?)"""
)
_QUERY = re.compile(r"""(://[^\s?"']{0,2048}|url: /[^\s?"']*)\?[^\s="']*=[^\s"']*""")


def without_secrets(text: str) -> str:
    """`text` without the logins and the queries of the URLs in it."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))


def printable(text: str) -> str:
    """`text` on one line, without URLs' secrets, and with control codes spelled out.

    A file's name may hold codes that a terminal would obey, or bytes that are not UTF-8.
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in without_secrets(text))


def is_transient_status(status: int) -> bool:
    """Whether a request that got this HTTP status may succeed when it is sent again.

    Reads retry these statuses, and `on_error` never skips a record for one of them.
    """
    if status in (501, 505):  # The server lacks a feature, and will lack it next time too.
        return False
    return status in (408, 425, 429) or 500 <= status < 600


class LoaderError(Exception):
    """The base of every error that this package raises."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class PipelineError(LoaderError):
    """A pipeline's description is bad. Raised as it is built, unless only the data can tell."""


class EmptyEpoch(PipelineError):
    """A whole epoch of a pipeline gives no batch."""


class SourceError(LoaderError):
    """A file is missing, unreadable or corrupt."""


class StateError(LoaderError):
    """A state is corrupt, or was written in a newer format."""


class StateMismatch(StateError):
    """A state belongs to other data or another ordering. `Pipeline.adopt` overrides it."""


class SampleError(LoaderError):
    """User code failed on a record, or a record does not fit its batch.

    Attributes:
        stage: The name of the stage that failed, where one did.
        record: The record's index in its source, where one record is to blame.
    """

    stage: str | None = None
    record: int | None = None


class WorkerError(LoaderError):
    """A worker cannot start, hangs or keeps dying, or the system refuses it a resource."""


class FatalRecord(WorkerError):
    """Workers keep dying, or hang, on one record.

    Attributes:
        record: The record's index in its source.
        fate: What happened to the last worker. It completes "A worker ...".
        evidence: That worker's last output, or its stack.
    """

    record: int
    fate: str
    evidence: str


class MissingExtra(LoaderError, ImportError):
    """A feature needs a library that is not installed."""
