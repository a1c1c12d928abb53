"""Decides which failed requests are tried again, and for how long. No other module retries a read.

A library's error may quote a signed URL or a key, so it is never chained to one of ours.
"""

import contextlib
import errno
import hashlib
import itertools
import logging
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from functional_loader.errors import PipelineError, SourceError
from functional_loader.storage import io_threads
from functional_loader.storage.local import cache_folder
from functional_loader.storage.locations import cloud_settings, is_http, is_secret, is_url, shown

T = TypeVar("T")

SETTING = "FUNCTIONAL_LOADER_OUTAGE_SECONDS"
TIMEOUT, CONNECT_TIMEOUT = 60, 5
# The kinds of failure that another try may mend. Each is an errno, so `on_error` takes none.
UNREACHABLE = errno.ECONNREFUSED  # Only an outage if the server has answered before.
INTERRUPTED = errno.ECONNABORTED
WRONG_REPLY = errno.EPROTO  # A server that keeps doing this is broken, not down.

_DEFAULT_SECONDS = 600
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10
_FEW_TRIES = 5
_MOST_NOTED = 1000  # A scraped list of URLs may name a million servers.
_BETWEEN_WARNINGS = 30
_log = logging.getLogger("functional_loader")
_jitter = random.SystemRandom()  # The global generator belongs to the user's seeded code.
_warned: dict[str, float] = {}
_reached: set[str] = set()


@dataclass(eq=False)
class Failure(Exception):
    """One failed try, in words that hold no secret.

    Attributes:
        code: The errno of the cause of the error that the user gets.
        wait: The seconds after which the server asked to be tried again.
    """

    code: int
    reason: str
    advice: str = "Check the URL, the network and the server."
    wait: float = 0


def of_status(status: int, keys_advice: str, detail: str = "", wait: float = 0) -> Failure:
    """What an HTTP status stands for."""
    reason = f"the server answered {status} {detail}".rstrip()
    if status in (404, 410):
        return Failure(errno.ENOENT, f"it does not exist ({status})", "Check the URL.")
    if status in (401, 403):
        return Failure(errno.EACCES, reason, keys_advice)
    if status == 416:
        return Failure(errno.ERANGE, reason)
    passing = status in (408, 429) or (status >= 500 and status not in (501, 505))
    return Failure(INTERRUPTED if passing else errno.EIO, reason, wait=wait)


def outlast(
    url: str,
    action: Callable[[], T],
    *,
    listed: bool = False,
    what: Callable[[], str] | None = None,
) -> T:
    """Calls `action` until it raises no `Failure`, or until there is no point in going on.

    Args:
        listed: Whether `url` is known to be right, because its source has been opened.
        what: Gives the start of a message, in place of "Cannot read <url>".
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
                _note_reached(url)
            return result
        spent += time.monotonic() - start
        message = f"{what() if what else f'Cannot read {shown(url)}'}: {failure.reason}."
        is_outage = _is_outage(url, failure, listed)
        may_pass = is_outage or (failure.code in (UNREACHABLE, WRONG_REPLY) and tries < _FEW_TRIES)
        if not may_pass or spent + failure.wait >= patience:
            break
        if is_outage and (tries > 1 or failure.wait):  # Stores fail single requests all the time.
            _warn(url, f"{message} Trying again for up to {patience - spent:.0f} more seconds.")
        backoff = min(_FIRST_PAUSE * 2 ** min(tries - 1, 16), _LONGEST_PAUSE)
        seconds = min(failure.wait + backoff * _jitter.uniform(0.5, 1), patience - spent)
        io_threads.pause(seconds)
        spent += seconds
    if is_outage:
        message += f" It asks for a wait of {failure.wait:.0f} seconds." * (failure.wait > 0)
        message += f" Gave up after {spent:.0f} seconds: set {SETTING} to wait longer."
    cause = OSError(failure.code, failure.reason)
    raise SourceError(f"{message} {failure.advice}".rstrip()) from cause


def _patience() -> float:
    text = os.environ.get(SETTING) or _DEFAULT_SECONDS
    with contextlib.suppress(ValueError):
        if (seconds := float(text)) >= 0:
            return seconds
    raise PipelineError(f"{SETTING} is {text!r}. Set it to a number of seconds, 0 or more.")


def _is_outage(url: str, failure: Failure, listed: bool) -> bool:
    if failure.code == UNREACHABLE:
        return listed or _server(url) in _reached or os.path.exists(_marker(url))
    return failure.code in (INTERRUPTED, errno.ETIMEDOUT)


def _warn(url: str, message: str) -> None:
    server, now = _server(url), time.monotonic()
    if now >= _warned.get(server, -_BETWEEN_WARNINGS) + _BETWEEN_WARNINGS:
        _warned[server] = now
        _log.warning("%s", message)


def _note_reached(url: str) -> None:
    """Records that this server exists, so that its silence is an outage and not a wrong URL.

    The note is also a file, for workers that start while the server is down.
    """
    if (server := _server(url)) not in _reached and len(_reached) < _MOST_NOTED:
        _reached.add(server)
        with contextlib.suppress(OSError):
            os.makedirs(cache_folder("servers"), exist_ok=True)
            Path(_marker(url)).touch()


def _marker(url: str) -> str:
    digest = hashlib.sha256(os.fsencode(_server(url))).hexdigest()[:32]
    return os.path.join(cache_folder("servers"), digest)


def _server(url: str) -> str:
    """The host, or the bucket with the settings that say where it is and how to log in."""
    origin = "/".join(shown(url).split("/")[:3])
    if is_http(url):
        return origin
    settings = cloud_settings().items()
    return repr((origin, [(name, is_secret(name) or value) for name, value in settings]))
