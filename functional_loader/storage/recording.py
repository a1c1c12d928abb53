"""The answers that opening a source gets from storage, recorded so that other hosts need not ask.

While `with_manifest` runs, answers are either recorded or taken from a recording. At any other
time, nothing here has an effect. An answer is found by its kind and by the text of its question.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from functional_loader._util.strings import encode


@dataclass(frozen=True)
class Recording:
    """Answers by their names in the manifest.

    Attributes:
        where: The manifest's location, for messages.
        written: When it was written, or None while it is being recorded.
    """

    where: str
    written: str | None
    answers: dict[str, bytes]


_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextlib.contextmanager
def using(recording: Recording | None) -> Iterator[None]:
    """Makes this the current recording within the block. None switches recording off."""
    token = _current.set(recording)
    try:
        yield
    finally:
        _current.reset(token)


def being_read() -> Recording | None:
    recording = _current.get()
    return recording if recording and recording.written else None


def being_written() -> bool:
    recording = _current.get()
    return recording is not None and not recording.written


def recall(kind: str, question: str) -> bytes | None:
    """The recorded answer, if a manifest is being read and has one."""
    recording = being_read()
    return recording.answers.get(_entry(kind, question)) if recording else None


def record(kind: str, question: str, answer: bytes) -> None:
    """Keeps an answer, if a manifest is being written."""
    recording = _current.get()
    if recording and not recording.written:
        recording.answers[_entry(kind, question)] = answer


def _entry(kind: str, question: str) -> str:
    return f"{kind}/{hashlib.sha256(encode(question)).hexdigest()[:40]}"
