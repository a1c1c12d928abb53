"""GET requests to web servers, through urllib3.

obstore is not used for these: it hides a reply's headers, `Retry-After` among them, and needs a
new client and connection for each signed URL.
"""

import contextlib
import email.utils
import errno
import functools
import logging
import os
import re
import ssl
import threading
import urllib.request
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from functional_loader._util.extras import require
from functional_loader.errors import without_secrets
from functional_loader.storage import io_threads, retry
from functional_loader.storage.locations import Stat, versions_of
from functional_loader.storage.retry import Failure

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse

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
        # The header decides, since some servers, such as rclone's, send ranges with status 200.
        part = re.match(r"bytes (\d+)-(\d+)/(\d+)?", headers.get("Content-Range", ""))
        if part:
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
    """Sends one request for a file, or for its bytes `(start, stop)`. Raises only `Failure`."""
    require("urllib3", "remote", "Reading from a web server")
    from urllib3.exceptions import HTTPError

    headers = {"Range": f"bytes={part[0]}-{part[1] - 1}"} if part else {}
    try:
        response = _send("GET", url, headers=headers, preload_content=False, decode_content=False)
        try:
            if not 200 <= response.status < 300:
                raise retry.of_status(response.status, _KEYS, wait=_retry_after(response))
            yield Reply(response)
        finally:
            response.close()  # Only closes the connection if some of the body is unread.
            response.release_conn()
    except HTTPError as error:
        raise _diagnose(error) from None


def stat(url: str) -> Stat:
    """The file's size and version. It gets one byte, since a URL signed for GET refuses HEAD."""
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


def _send(method: str, url: str, *, headers: dict[str, str], **options: Any) -> "BaseHTTPResponse":
    """Sends a request through the connections to its server, with the login that the URL holds.

    urllib3 follows redirects, and drops the login from one that leads to another server.
    """
    from urllib3.util import parse_url

    parts = parse_url(url)
    headers = {name: value for name, value in headers.items() if name != "Host"}
    if parts.auth:
        headers["Authorization"] = _login(parts.auth)
    with _lock(os.getpid()):  # Or each thread of the first batch would load the certificates.
        urlopen = _opener(parts.scheme, parts.netloc, os.getpid())
    return urlopen(method, parts._replace(auth=None).url, headers=headers, **options)


def _login(quoted: str) -> str:
    """The value of an authorization header, for the `user:password` of a URL."""
    from urllib3.util import make_headers

    # Latin-1 turns each percent escape into its own byte, whatever the password's encoding.
    login = unquote(quoted if ":" in quoted else quoted + ":", "latin-1")
    return make_headers(basic_auth=login)["authorization"]


@functools.cache
def _lock(process: int) -> threading.Lock:
    return threading.Lock()


@functools.lru_cache(maxsize=8)
def _opener(scheme: str, host: str, process: int) -> Callable[..., "BaseHTTPResponse"]:
    """The `urlopen` of the connections to one server. A forked child gets its own."""
    from urllib3 import PoolManager, ProxyManager, Retry, Timeout
    from urllib3.util import parse_url

    only_redirects = Retry(
        total=None,
        connect=False,
        read=False,
        other=0,
        redirect=_MOST_REDIRECTS,
        respect_retry_after_header=False,
    )
    options: dict[str, Any] = {
        "maxsize": io_threads.CONCURRENCY,
        "timeout": Timeout(connect=retry.CONNECT_TIMEOUT, read=retry.TIMEOUT),
        "ssl_context": _trusted() if scheme == "https" else None,
    }
    proxies = urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    manager: Any
    if proxy and not urllib.request.proxy_bypass(host):
        parts = parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = {"Proxy-Authorization": _login(parts.auth)} if parts.auth else {}
        manager = ProxyManager(parts.url, proxy_headers=login, **options)
    else:
        manager = PoolManager(**options)
    urlopen = functools.partial(manager.urlopen, retries=only_redirects)
    # A manager follows a redirect by calling its own `urlopen`. The target may need another proxy.
    manager.urlopen = _send
    logging.getLogger("urllib3.poolmanager").addFilter(_hide_secrets)
    return urlopen


def _hide_secrets(record: logging.LogRecord) -> bool:
    """urllib3 logs both URLs of a redirect at level INFO, and these are often signed."""
    record.msg, record.args = without_secrets(record.getMessage()), None
    return True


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
    """The failure that an error of urllib3 stands for."""
    from urllib3 import exceptions

    if isinstance(error, exceptions.MaxRetryError) and error.reason:
        error = error.reason
    if isinstance(error, exceptions.ResponseError):
        return Failure(errno.ELOOP, f"the server redirects more than {_MOST_REDIRECTS} times")
    if isinstance(error, exceptions.ConnectTimeoutError | exceptions.ProxyError):
        return Failure(retry.UNREACHABLE, "no connection could be made")
    if isinstance(error, exceptions.TimeoutError):
        return Failure(errno.ETIMEDOUT, "the request timed out")
    if isinstance(error, exceptions.LocationValueError):
        advice = "It needs a host, http or https, and percent escapes in any password."
        return Failure(errno.EINVAL, "the URL, or the proxy's, is not valid", advice)
    cause = error.args[0]
    if isinstance(cause, ssl.SSLCertVerificationError):
        reason = f"the server's certificate is not trusted ({cause.verify_message})"
        return Failure(errno.EIO, reason, "To trust another authority, set SSL_CERT_FILE.")
    if isinstance(error, exceptions.SSLError):
        return Failure(retry.UNREACHABLE, "the encrypted connection failed")
    return Failure(retry.INTERRUPTED, "the connection broke before the reply was complete")
