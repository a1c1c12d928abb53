"""The package's errors. Each says what went wrong, where, and what to do about it."""


def printable(text: str) -> str:
    """`text` on one line, with control codes and undecodable bytes spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class LoaderError(Exception):
    """The base of every error that this package raises."""

    def __str__(self) -> str:
        # A file's name may hold codes that a terminal would obey.
        return "\n".join(map(printable, super().__str__().split("\n")))


class PipelineError(LoaderError):
    """A pipeline's description is bad. Raised as it is built, unless only the data can tell."""


class SourceError(LoaderError):
    """A file is missing, unreadable or damaged."""


class StateError(LoaderError):
    """A state is damaged, or was written in a newer format."""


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


class MissingExtra(LoaderError, ImportError):
    """A feature needs a library that is not installed."""
