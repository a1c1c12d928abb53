"""Calls TensorStore, waits out its outages, and reports its failures without its secrets.

The library's messages quote whole specs, signed URLs and servers' replies, so none of its errors
is ever chained to one of ours.
"""

import errno
import re
from collections.abc import Callable
from typing import Any

from functional_loader.errors import SourceError
from functional_loader.sources.storage import outages
from functional_loader.sources.storage.forks import refuse_if_forked
from functional_loader.sources.storage.locations import shown
from functional_loader.sources.storage.outages import Failure

_NOT_DAMAGE = {
    "NOT_FOUND": errno.ENOENT,
    "PERMISSION_DENIED": errno.EACCES,
    "UNAUTHENTICATED": errno.EACCES,
    "DEADLINE_EXCEEDED": errno.ETIMEDOUT,
    "RESOURCE_EXHAUSTED": errno.ENOMEM,
    **dict.fromkeys(("UNAVAILABLE", "ABORTED", "CANCELLED", "UNKNOWN"), errno.EIO),
}
_CURL_UNREACHABLE = ("5", "6", "7", "35")  # No proxy, host, connection or TLS handshake.
_CURL_INTERRUPTED = ("16", "18", "28", "52", "55", "56", "92")


def attempt(
    action: Callable[[], Any], what: Callable[[], str], url: str = "", *, listed: bool = False
) -> Any:
    """`action()`. What is not damage gets an `OSError` as its cause, so `on_error` never skips it.

    The other arguments are those of `outages.outlast`.
    """
    refuse_if_forked("TensorStore", url or "an array")

    def once() -> Any:
        try:
            return action()
        except (ValueError, IndexError, OSError, RuntimeError) as error:
            text = str(error)
        reason = re.sub(r" ?\[[\w ]+='.*", "", text, flags=re.S)
        reason = re.sub(r"https?://[^\s\"]+", lambda found: shown(found[0]), reason)
        raise _failure(text, reason) or SourceError(f"{what()}: {reason}")

    return outages.outlast(url, once, listed=listed, what=what)


def _failure(text: str, reason: str) -> Failure | None:
    curl = re.search(r"curl_code='(\d+)'", text)
    if curl and curl[1] in _CURL_UNREACHABLE:
        return Failure(outages.UNREACHABLE, "no connection could be made")
    if curl and curl[1] in _CURL_INTERRUPTED:
        return Failure(outages.INTERRUPTED, "the connection broke before the reply was complete")
    if answer := re.search(r"(?:http_response_code='|\[HTTP code )(\d+)", text):
        return outages.of_status(int(answer[1]), "Check the credentials, or the URL's signature.")
    if "retry attempts failed" in text:
        return Failure(outages.INTERRUPTED, reason)
    if "was not satisfied by response" in text:
        return Failure(outages.WRONG_REPLY, "the server sent other bytes than those asked for")
    if "was ignored by server" in text:
        return Failure(errno.ENOTSUP, "the server does not support range requests")
    code = _NOT_DAMAGE.get(text.partition(":")[0])
    if code or curl or "os_error_code" in text:
        return Failure(code or errno.EIO, reason, advice="")
    return None
