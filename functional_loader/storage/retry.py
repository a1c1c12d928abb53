"""Decides which failed requests are retried, and for how long. No other module retries a read.

Each client turns its library's errors into a `Failure`, whose text holds no secret. A library's own
error may quote a signed URL or a key, so it is never chained to ours.
"""

import contextlib
import errno
import itertools
import logging
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from functional_loader.errors import PipelineError, SourceError, is_transient_status
from functional_loader.storage import io_threads
from functional_loader.storage.locations import cloud_settings, is_http, is_secret, is_url, shown

T = TypeVar("T")

SETTING = "FUNCTIONAL_LOADER_OUTAGE_SECONDS"
TIMEOUT, CONNECT_TIMEOUT = 60, 5
# The transient failures. Each is an errno, and `on_error` skips no error that has one.
UNREACHABLE = errno.ECONNREFUSED  # Only an outage if the server has answered before.
INTERRUPTED = errno.ECONNABORTED
WRONG_REPLY = errno.EPROTO  # A server that keeps doing this is broken, not down.

_DEFAULT_SECONDS = 600
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10
_FEW_TRIES = 5
_MOST_SERVERS = 1000  # A scraped list of URLs may name a million servers.
_BETWEEN_WARNINGS = 30
# S3 reports these transient failures with status 400 or 409.
_TRANSIENT_CODES = ("RequestTimeout", "IncompleteBody", "OperationAborted")
_log = logging.getLogger("functional_loader")
_jitter = random.SystemRandom()  # The global generator belongs to the user's seeded code.
_warned: dict[str, float] = {}
_reached: set[str] = set()


@dataclass(eq=False)
class Failure(Exception):
    """One failed request, described without any secret.

    Attributes:
        code: The errno of the `OSError` that becomes the cause of the user's error.
        wait: The seconds that the server asked to wait before a retry.
        status: The reply's HTTP status, or 0 if the failure is not a status.
    """

    code: int
    reason: str
    advice: str = "Check the URL, the network and the server."
    wait: float = 0
    status: int = 0


def of_status(status: int, keys_advice: str, detail: str = "", wait: float = 0) -> Failure:
    """The failure that an HTTP status stands for. `detail` is the error code in the reply."""
    reason = f"the server answered {status} {detail}".rstrip()
    if status in (404, 410):
        failure = Failure(errno.ENOENT, f"it does not exist ({status})", "Check the URL.")
    elif status in (401, 403):
        failure = Failure(errno.EACCES, reason, keys_advice)
    elif status == 416:
        failure = Failure(errno.ERANGE, reason)
    elif is_transient_status(status) or detail in _TRANSIENT_CODES:
        failure = Failure(INTERRUPTED, reason, wait=wait)
    else:
        failure = Failure(errno.EIO, reason)
    failure.status = status
    return failure


def outlast(
    url: str,
    action: Callable[[], T],
    *,
    listed: bool = False,
    what: Callable[[], str] | None = None,
) -> T:
    """Calls `action`, and retries it after each transient `Failure` until the time is up.

    Args:
        listed: Whether `url` is known to be right, because its source has been opened. A refused
            connection is then an outage, and not a mistake in the URL.
        what: Returns the start of a message, in place of "Cannot read <url>".

    Raises:
        SourceError: The last failure. Its cause is an `OSError` with the failure's code.
    """
    patience, spent = _patience(), 0.0
    for tries in itertools.count(1):
        start = time.monotonic()
        try:
            result = action()
        except Failure as raised:
            failure = raised
        else:
            if not listed and is_url(url):
                note_reached(url)
            return result
        spent += time.monotonic() - start
        subject = what() if what else f"Cannot read {shown(url)}"
        message = f"{subject}: {failure.reason}."
        is_outage = _is_outage(url, failure, listed)
        is_doubtful = failure.code in (UNREACHABLE, WRONG_REPLY)
        is_retried = is_outage or (is_doubtful and tries < _FEW_TRIES)
        if not is_retried or spent + failure.wait >= patience:
            break
        if is_outage and (tries > 1 or failure.wait):  # Stores fail single requests all the time.
            _warn(url, f"{message} Trying again for up to {patience - spent:.0f} more seconds.")
        backoff = min(_FIRST_PAUSE * 2 ** min(tries - 1, 16), _LONGEST_PAUSE)
        seconds = min(failure.wait + backoff * _jitter.uniform(0.5, 1), patience - spent)
        io_threads.pause(seconds)
        spent += seconds
    if is_outage:
        if failure.wait:
            message += f" It asks for a wait of {failure.wait:.0f} seconds."
        message += f" Gave up after {spent:.0f} seconds: set {SETTING} to wait longer."
    cause = OSError(failure.code, failure.reason)
    raise SourceError(f"{message} {failure.advice}".rstrip()) from cause


def _patience() -> float:
    """How many seconds to wait for an outage to end."""
    text = os.environ.get(SETTING) or _DEFAULT_SECONDS
    with contextlib.suppress(ValueError):
        seconds = float(text)
        if seconds >= 0:
            return seconds
    raise PipelineError(f"{SETTING} is {text!r}. Set it to a number of seconds, 0 or more.")


def _is_outage(url: str, failure: Failure, listed: bool) -> bool:
    if failure.code == UNREACHABLE:
        return listed or _server(url) in _reached
    return failure.code in (INTERRUPTED, errno.ETIMEDOUT)


def _warn(url: str, message: str) -> None:
    server, now = _server(url), time.monotonic()
    if now >= _warned.get(server, -_BETWEEN_WARNINGS) + _BETWEEN_WARNINGS:
        _warned[server] = now
        _log.warning("%s", message)


def note_reached(url: str) -> None:
    """Tells this process that the server exists, so that no answer from it means an outage."""
    if len(_reached) < _MOST_SERVERS:
        _reached.add(_server(url))


def _server(url: str) -> str:
    """The host, or the bucket with the settings that say where it is and how to log in."""
    origin = "/".join(shown(url).split("/")[:3])
    if is_http(url):
        return origin
    settings = cloud_settings().items()
    return repr((origin, [(name, is_secret(name) or value) for name, value in settings]))
