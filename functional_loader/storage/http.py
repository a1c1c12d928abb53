"""GET requests to web servers, through urllib3.

obstore is not used for these: it hides a reply's headers, `Retry-After` among them, and needs a
new client and connection for each signed URL.
"""

import base64
import contextlib
import email.utils
import errno
import functools
import os
import re
import ssl
import threading
import urllib.request
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes, urljoin

from functional_loader._util.extras import require
from functional_loader.storage import io_threads, retry
from functional_loader.storage.locations import Stat, versions_of
from functional_loader.storage.retry import Failure

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse, PoolManager

_MOST_REDIRECTS = 10
_KEYS = "Check the URL and its password. A signature may have expired."


class Reply:
    """A successful reply, whose body has not been read yet.

    Attributes:
        start, stop: The range that the server says it sends. `stop` is None if it does not say.
        size: The whole file's size, if the server gives it.
        versions: The file's version by its ETag and by its time, where the server gives them.
    """

    def __init__(self, response: "BaseHTTPResponse") -> None:
        headers, self.read = response.headers, response.read
        self.start, self.stop, self.size = 0, response.length_remaining, response.length_remaining
        # Not by the status: rclone's S3 server, for one, sends ranges with status 200.
        if part := re.match(r"bytes (\d+)-(\d+)/(\d+)?", headers.get("Content-Range", "")):
            self.start, self.stop = int(part[1]), int(part[2]) + 1
            self.size = int(part[3]) if part[3] else None
        elif response.status != 200:
            raise Failure(retry.WRONG_REPLY, "the server does not say which bytes it sent")
        modified = email.utils.parsedate_tz(headers.get("Last-Modified", ""))
        self.versions = versions_of(
            headers.get("ETag"), modified and email.utils.mktime_tz(modified)
        )


@contextlib.contextmanager
def get(url: str, part: tuple[int, int] | None = None) -> Iterator[Reply]:
    """One try to get a file, or the bytes `part` of it. What goes wrong is a `Failure`."""
    require("urllib3", "remote", "Reading from a web server")
    from urllib3.exceptions import HTTPError

    try:
        with _following(url, {"Range": f"bytes={part[0]}-{part[1] - 1}"} if part else {}) as found:
            if not 200 <= found.status < 300:
                raise retry.of_status(found.status, _KEYS, wait=_retry_after(found))
            yield Reply(found)
    except HTTPError as error:
        raise _diagnose(error) from None


def stat(url: str) -> Stat:
    """Asks for one byte, since a URL that was signed for GET refuses HEAD."""
    try:
        return _stat(url, (0, 1))
    except Failure as failure:
        if failure.code != errno.ERANGE:
            raise
    return _stat(url, None)  # An empty file has no first byte.


def _stat(url: str, part: tuple[int, int] | None) -> Stat:
    with get(url, part) as reply:
        if reply.size is None:
            raise Failure(errno.EIO, "the server does not give the file's size", "Download it.")
        if reply.stop == 1:
            reply.read()  # A connection is only used again once its reply has been read.
        return Stat.of(reply.size, reply.versions)


@contextlib.contextmanager
def _following(url: str, headers: dict[str, str]) -> Iterator["BaseHTTPResponse"]:
    """The reply after any redirects. A password is sent only to the server that it belongs to."""
    from urllib3.util import parse_url

    logins = {}
    for _ in range(_MOST_REDIRECTS):
        parts = parse_url(url)
        server = parts.scheme, parts.netloc
        if parts.auth:
            logins[server] = {"Authorization": _login(parts.auth)}
            url = parts._replace(auth=None).url
        with _lock(os.getpid()):  # Or each thread of the first batch would load the certificates.
            manager = _manager(*server, os.getpid())
        response = manager.urlopen(
            "GET",
            url,
            redirect=False,
            headers=headers | logins.get(server, {}),
            preload_content=False,
            decode_content=False,
        )
        try:
            if not (target := response.get_redirect_location()):
                yield response
                return
            response.drain_conn()
        finally:
            response.close()  # Only closes the connection if some of the body is unread.
            response.release_conn()
        url = urljoin(url, target)
    raise Failure(errno.ELOOP, f"the server redirects more than {_MOST_REDIRECTS} times")


def _login(quoted: str) -> str:
    login = unquote_to_bytes(quoted if ":" in quoted else quoted + ":")
    return "Basic " + base64.b64encode(login).decode()


@functools.cache
def _lock(process: int) -> threading.Lock:
    return threading.Lock()


@functools.lru_cache(maxsize=8)
def _manager(scheme: str, host: str, process: int) -> "PoolManager":
    """The connections to one server. A forked child must not use its parent's."""
    from urllib3 import PoolManager, ProxyManager, Timeout
    from urllib3.util import parse_url

    options: dict[str, Any] = {
        "maxsize": io_threads.CONCURRENCY,
        "retries": False,
        "timeout": Timeout(connect=retry.CONNECT_TIMEOUT, read=retry.TIMEOUT),
        "ssl_context": _trusted() if scheme == "https" else None,
    }
    proxies = urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(host):
        return PoolManager(**options)
    parts = parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = {"Proxy-Authorization": _login(parts.auth)} if parts.auth else {}
    return ProxyManager(parts.url, proxy_headers=login, **options)


@functools.cache
def _trusted() -> ssl.SSLContext:
    """Shared, because urllib3 would load the system's certificates again for each connection."""
    return ssl.create_default_context()


def _retry_after(response: "BaseHTTPResponse") -> float:
    from urllib3 import Retry
    from urllib3.exceptions import InvalidHeader

    try:
        return Retry().get_retry_after(response) or 0
    except InvalidHeader:
        return 0


def _diagnose(error: Exception) -> Failure:
    from urllib3 import exceptions

    if isinstance(error, exceptions.ConnectTimeoutError | exceptions.ProxyError):
        return Failure(retry.UNREACHABLE, "no connection could be made")
    if isinstance(error, exceptions.TimeoutError):
        return Failure(errno.ETIMEDOUT, "the request timed out")
    if isinstance(error, exceptions.LocationValueError):
        advice = "It needs a host, http or https, and percent escapes in any password."
        return Failure(errno.EINVAL, "the URL, or the proxy's, is not valid", advice)
    if isinstance(cause := error.args[0], ssl.SSLCertVerificationError):
        reason = f"the server's certificate is not trusted ({cause.verify_message})"
        return Failure(errno.EIO, reason, "To trust another authority, set SSL_CERT_FILE.")
    if isinstance(error, exceptions.SSLError):
        return Failure(retry.UNREACHABLE, "the encrypted connection failed")
    return Failure(retry.INTERRUPTED, "the connection broke before the reply was complete")
