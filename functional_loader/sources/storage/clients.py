"""Makes and reuses obstore's clients, and turns its failures into errors that hold no secret.

A library's message quotes the whole URL and the server's reply, which may quote the key. So no
text is passed on, not even as an error's context: only a status and an error code are.
"""

import errno
import functools
import os
import re
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, TypeAlias, TypeVar
from urllib.parse import unquote, urlsplit

from functional_loader.errors import MissingExtra, SourceError
from functional_loader.extras import require
from functional_loader.sources.storage.locations import is_http, shown

if TYPE_CHECKING:
    from obstore.store import GCSStore, HTTPStore, S3Store

Store: TypeAlias = "GCSStore | HTTPStore | S3Store"
T = TypeVar("T")

CONCURRENCY = 64
RETRIES = 10
_SETTINGS = ("AWS_", "GOOGLE_")
_KEYS = (
    "Check the credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
    "GOOGLE_APPLICATION_CREDENTIALS), or set AWS_SKIP_SIGNATURE=true or "
    "GOOGLE_SKIP_SIGNATURE=true for a public bucket."
)
_lock = threading.Lock()


def call(url: str, action: Callable[[Store, str], T], headers: dict[str, str] | None = None) -> T:
    """`action(store, key)` for the object or prefix at `url`. `headers` cost a new client."""
    try:
        return action(*_connect(url, headers))
    except (MissingExtra, MemoryError, SourceError):
        raise
    except Exception as error:
        cause, advice = _diagnose(url, error)
    raise SourceError(f"Cannot read {shown(url)}: {cause.strerror}. {advice}") from cause


def status_of(error: Exception) -> int | None:
    found = re.search(r"status code: (\d{3})", str(error))
    return int(found[1]) if found else None


def is_not_partial(error: Exception) -> bool:
    return re.search(r"source: (NotPartial|RangeNotSupported)", str(error)) is not None


def _diagnose(url: str, error: Exception) -> tuple[OSError, str]:
    text, status, kind = str(error), status_of(error), type(error).__name__
    code = re.search(r"<Code>([A-Za-z]{1,40})</Code>", text)
    reply = f"the server answered {status}" + (f" {code[1]}" if code else "")
    if re.search(r"TokenRequest|/latest/api/token|GenericCredential|OpenCredentials", text):
        return PermissionError(errno.EACCES, "no usable credentials were found"), _KEYS
    if status == 404 or isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "it does not exist (404)"), "Check the URL."
    if status in (401, 403):
        advice = "Check the URL, whose signature may have expired." if is_http(url) else _KEYS
        return PermissionError(errno.EACCES, reply), advice
    if "BareRedirect" in text:
        return OSError(errno.EINVAL, "the bucket is in another region"), "Set AWS_REGION."
    if status is not None:
        reason = reply
    elif "MissingContentLength" in text:
        reason = "the server does not give the file's size"
    elif re.search(r"kind: Timeout|TimedOut", text):
        return TimeoutError(errno.ETIMEDOUT, "the request timed out"), "Check the network."
    elif re.search(r"InvalidCertificate", text):
        reason = "the server's certificate is not trusted"
    elif "kind: Connect" in text:
        reason = "no connection could be made"
    elif "HttpError" in text:
        reason = "the connection broke before the reply was complete"
    else:
        reason = f"the URL, a setting or the server's reply is not valid ({kind})"
    return ConnectionError(errno.EIO, reason), "Check the URL, the network and the server."


def _connect(url: str, headers: dict[str, str] | None) -> tuple[Store, str]:
    if is_http(url):
        parts = urlsplit(url)
        if parts.query or re.search(r"//|%2f|/\.\.?/", parts.path, re.I):
            return _store(url, 0, headers) if headers else _exact_store(url, os.getpid()), ""
        base, key, settings = f"{parts.scheme}://{parts.netloc}", unquote(parts.path[1:]), {}
    else:
        scheme, _, bucket, key = (url + "/" * (url.count("/") == 2)).split("/", 3)
        if "@" in bucket or ":" in bucket:
            raise SourceError(f"{scheme}// URLs cannot hold keys. Put them in the environment.")
        base = f"{scheme}//{bucket}"
        settings = {name: os.environ[name] for name in os.environ if name.startswith(_SETTINGS)}
    if headers:
        return _store(base, 0, headers), key
    with _lock:  # Without it, each thread of the first batch would miss and make its own client.
        return _shared_store(base, os.getpid(), frozenset(settings.items())), key


@functools.lru_cache(maxsize=8)
def _shared_store(base: str, process: int, settings: object) -> Store:
    """One client for a host or bucket, until the process forks or its environment changes."""
    return _store(base, CONCURRENCY)


@functools.lru_cache(maxsize=256)
def _exact_store(url: str, process: int) -> Store:
    """A client for one URL that obstore would rewrite if given as a key, such as a signed one."""
    return _store(url, 0)


def _store(url: str, idle_connections: int, headers: dict[str, str] | None = None) -> Store:
    require("obstore.store", "remote", f"Reading {url.partition(':')[0]}:// URLs")
    from obstore.store import GCSStore, HTTPStore, S3Store

    kind: type[Store] = HTTPStore if is_http(url) else S3Store if url[0] == "s" else GCSStore
    return kind.from_url(
        url,
        client_options={
            "allow_http": not url.startswith("https"),
            "default_headers": headers or {},
            "pool_max_idle_per_host": str(idle_connections),
            "pool_idle_timeout": timedelta(seconds=15),
            "timeout": timedelta(seconds=60),
        },
        retry_config={
            "max_retries": RETRIES,
            "retry_timeout": timedelta(minutes=3),
            "backoff": {
                "init_backoff": timedelta(milliseconds=100),
                "max_backoff": timedelta(seconds=3),
                "base": 2,
            },
        },
    )
