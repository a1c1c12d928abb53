"""Requests to buckets on S3, Cloud Storage and Azure, through obstore.

One client for each bucket is shared by a process's threads. boto3 does the two things that obstore
cannot do on S3: it reads profiles in ~/.aws, and it lists and signs keys such as "a//b".

Both libraries' errors quote whole URLs and servers' replies, which may hold a key. So they are
turned into a `Failure` that keeps only a reply's status and error code.
"""

import errno
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from functional_loader._util.extras import require
from functional_loader.errors import LoaderError, SourceError
from functional_loader.storage import io_threads, retry
from functional_loader.storage.locations import (
    Stat,
    cloud_settings,
    is_secret,
    shown,
    split_bucket,
    versions_of,
)
from functional_loader.storage.retry import Failure

if TYPE_CHECKING:
    from obstore.store import AzureStore, ClientConfig, GCSStore, RetryConfig, S3Store

Store: TypeAlias = "AzureStore | GCSStore | S3Store"
T = TypeVar("T")

NO_RANGE = errno.ENOTSUP  # The reply's status does not say that it holds a range.
ODD_KEY = errno.EILSEQ  # obstore refuses keys with `//`, `.` or `..` parts or control characters.

_PAGE_RETRIES = 3
_KEY_ADVICE = {
    "s3": ("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE", "AWS"),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE"),
    "az": ("AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY", "AZURE"),
}
_LOGGING_IN = re.compile(r"source: \w*(TokenRequest|Credential)|/latest/(api/token|meta-data)")
_TRANSIENT = (retry.INTERRUPTED, retry.UNREACHABLE, errno.ETIMEDOUT)
# With any of these, the environment decides how to log in, as it does for AWS's own tools.
_LOGINS = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE")
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_KEYS = "Check the credentials, and the profile that AWS_PROFILE names."
# boto3 renews keys 15 minutes before they expire, so obstore must ask more often than that.
_ASK_AGAIN = timedelta(minutes=10)
# What boto3 gives where no endpoint is configured. obstore derives these from the region itself.
_DEFAULT_ENDPOINT = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")

_lock = threading.RLock()
_first_user: dict[str, int] = {}


def call(url: str, action: Callable[[Store, str], T], *, paged: bool = False) -> T:
    """`action(store, key)` for the object or prefix at `url`, retried during an outage.

    With `paged`, obstore first retries single requests itself, so that one failure does not
    restart a long listing. Never read an object that way: obstore would resume a broken reply
    without checking that the rest starts at the right byte.
    """
    return retry.outlast(url, lambda: attempt(url, action, paged=paged))


def shared_store(url: str) -> Store:
    """The client for the bucket of a file that has been listed. Pass its errors to `diagnose`."""
    return retry.outlast(url, lambda: attempt(url, lambda store, _: store), listed=True)


def attempt(
    url: str,
    action: Callable[[Store, str], T],
    *,
    paged: bool = False,
    headers: dict[str, str] | None = None,
) -> T:
    """As `call`, but it raises `Failure` and does not retry. `headers` need a new client."""
    bucket, key = split_bucket(url)
    require("obstore.store", "remote", f"Reading {bucket.partition(':')[0]}:// URLs")
    refuse_if_forked("obstore", url)

    def run() -> T:
        if headers:
            return action(_store(bucket, 0, headers), key)
        with _lock:  # Without it, each thread of the first batch would make its own client.
            store = _shared_store(bucket, _PAGE_RETRIES * paged, *cloud_settings().items())
        return action(store, key)

    try:
        return io_threads.interruptibly(run)
    except (LoaderError, MemoryError, retry.Failure):
        raise
    except Exception as error:
        raise diagnose(url, error) from None


@functools.lru_cache(maxsize=16)
def _shared_store(bucket: str, retries: int, *settings: object) -> Store:
    """One client for a bucket, until the environment's settings change."""
    return _store(bucket, retries, {})


def _store(bucket: str, retries: int, headers: dict[str, str]) -> Store:
    from obstore.store import AzureStore, GCSStore, S3Store

    options: ClientConfig = {
        "allow_http": True,
        "default_headers": headers,
        "pool_max_idle_per_host": str(0 if headers else io_threads.CONCURRENCY),
        "pool_idle_timeout": timedelta(seconds=15),
        "connect_timeout": timedelta(seconds=retry.CONNECT_TIMEOUT),
        "timeout": timedelta(seconds=retry.TIMEOUT),
    }
    pause = timedelta(milliseconds=10)
    policy: RetryConfig = {
        "max_retries": retries,
        "retry_timeout": timedelta(seconds=retry.CONNECT_TIMEOUT),
        "backoff": {"init_backoff": pause, "max_backoff": 4 * pause, "base": 2},
    }
    if bucket.startswith("s3:"):
        return S3Store.from_url(bucket, client_options=options, retry_config=policy, **profile())
    kind = GCSStore if bucket.startswith("gs:") else AzureStore
    return kind.from_url(bucket, client_options=options, retry_config=policy)


def refuse_if_forked(library: str, location: str) -> None:
    """Raises if this process is a fork of one that has used `library`. Call it before each use.

    The library's threads stay behind in the parent, so it would hang or abort.
    """
    if _first_user.setdefault(library, os.getpid()) != os.getpid():
        raise SourceError(
            f"Cannot read {shown(location)} in a forked process: its parent has used {library}, "
            'which does not survive a fork. Start the process with "spawn" (for torch\'s '
            'DataLoader, pass multiprocessing_context="spawn"), or read it with fl.Loader.'
        ) from OSError(errno.EDEADLK, "the process was forked")


def diagnose(url: str, error: Exception) -> Failure:
    """The failure that an error of obstore stands for. Only its text tells the cause."""
    text = str(error)
    variables, cloud = _KEY_ADVICE[url[:2]]
    keys = (
        f"Check the credentials ({variables}), "
        f"or set {cloud}_SKIP_SIGNATURE=true for a public bucket."
    )
    if re.search(r"EmptySegment|BadSegment|Could not parse path", text):
        advice = "Rename that object, or name the wanted folders so that it is not listed."
        return Failure(ODD_KEY, f"obstore cannot handle a key: {_summary(text)}", advice)
    failure = _of_request(text, keys)
    if _LOGGING_IN.search(text):
        why = failure.reason if failure else _summary(text)
        # The service that hands out tokens may be down, or this machine may have none.
        code = retry.UNREACHABLE if failure and failure.code in _TRANSIENT else errno.EACCES
        return Failure(code, f"no usable credentials were found: {why}", keys)
    if isinstance(error, FileNotFoundError):
        return retry.of_status(404, keys)
    advice = f"Check the URL and the {cloud}_ settings."
    return failure or Failure(errno.EINVAL, _summary(text), advice)


def _of_request(text: str, keys: str) -> Failure | None:
    """The failure of an HTTP request, or None if `text` describes something else."""
    status = re.search(r"status code: (\d{3})", text)
    if status:
        code = re.search(r"<Code>([A-Za-z]{1,40})</Code>", text)
        return retry.of_status(int(status[1]), keys, code[1] if code else "")
    if "BareRedirect" in text:
        return Failure(errno.EINVAL, "the bucket is in another region", "Set AWS_REGION.")
    if re.search(r"source: (NotPartial|RangeNotSupported)", text):
        return Failure(NO_RANGE, "the server does not support range requests")
    if re.search(r"UnexpectedRange|ContentRange|BodyToo", text):
        return Failure(retry.WRONG_REPLY, "the server sent other bytes than those asked for")
    if "InvalidCertificate" in text:
        return Failure(errno.EIO, "the server's certificate is not trusted")
    if re.search(r"kind: Connect|\bConnect,", text):
        return Failure(retry.UNREACHABLE, "no connection could be made")
    if re.search(r"kind: Timeout|TimedOut", text):
        return Failure(errno.ETIMEDOUT, "the request timed out")
    if "HttpError" in text and "kind: Builder" not in text:
        return Failure(retry.INTERRUPTED, "the connection broke before the reply was complete")
    return None


def _summary(text: str) -> str:
    """The first line of a library's message, without URLs' queries or the settings' secrets."""
    line = re.sub(r"https?://\S+", lambda url: shown(url[0]), text.strip().partition("\n")[0])
    for name, value in cloud_settings().items():
        if value and is_secret(name):
            line = line.replace(value, f"${name}")
    # A parser quotes the value that it did not expect, which may be part of a key.
    return re.sub(r'string ".*"', "a string", line)[:400].rstrip(".")


def profile() -> dict[str, Any]:
    """The arguments that give an `S3Store` the current profile's keys, region and endpoint."""
    files = (os.path.expanduser(os.environ.get(name, path)) for name, path in _FILES.items())
    if not os.environ.get("AWS_PROFILE") and not any(map(os.path.exists, files)):
        return {}
    with _lock:
        return _profile(*cloud_settings().items())


@functools.lru_cache(maxsize=8)
def _profile(*settings: object) -> dict[str, Any]:
    """Keys in the environment replace the profile's keys, but not its region or endpoint."""
    session = _session("Reading a profile in ~/.aws")
    from botocore import UNSIGNED
    from botocore.config import Config
    from obstore.auth.boto3 import Boto3CredentialProvider

    arguments: dict[str, Any] = {}
    if not is_anonymous() and not any(map(os.environ.get, _LOGINS)):
        if session.get_credentials() is None:
            raise Failure(errno.EACCES, "no usable credentials were found", _KEYS)
        arguments["credential_provider"] = Boto3CredentialProvider(session, ttl=_ASK_AGAIN)
    elif session.region_name:
        arguments["region"] = session.region_name
    unsigned = Config(signature_version=UNSIGNED)  # Such a client looks for no credentials.
    client = session.client("s3", endpoint_url=os.environ.get("AWS_ENDPOINT"), config=unsigned)
    if not _DEFAULT_ENDPOINT.fullmatch(client.meta.endpoint_url):
        arguments["endpoint"] = client.meta.endpoint_url
    return arguments


def walk(root: str) -> Iterator[tuple[str, Stat]]:
    """The objects under `root` with their relative names, listed by boto3, which takes any key."""
    bucket, prefix = split_bucket(root)
    options = {"Bucket": bucket.removeprefix("s3://"), "Prefix": prefix}
    while True:
        page = retry.outlast(root, lambda: _call_boto3("list_objects_v2", **options))
        for found in page.get("Contents", ()):
            if not found["Key"].endswith("/"):
                versions = versions_of(found.get("ETag"), found["LastModified"].timestamp())
                yield found["Key"][len(prefix) :], Stat.of(found["Size"], versions)
        if not page.get("IsTruncated"):
            return
        options["ContinuationToken"] = page["NextContinuationToken"]


def signed(url: str) -> str:
    """A web URL for an object. Signing takes no request."""
    bucket, key = split_bucket(url)
    found = {"Bucket": bucket.removeprefix("s3://"), "Key": key}
    return str(_call_boto3("generate_presigned_url", ClientMethod="get_object", Params=found))


def _call_boto3(method: str, **arguments: Any) -> Any:
    """Calls a method of boto3's S3 client once. Raises `Failure`."""
    require("boto3", "remote", "A key with // in it")
    from botocore import exceptions

    try:
        with _lock:
            client = _client(os.getpid(), *cloud_settings().items())
        return getattr(client, method)(**arguments)
    except exceptions.ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = error.response.get("Error", {}).get("Code", "")
        raise retry.of_status(status, _KEYS, code) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError):
        raise Failure(retry.UNREACHABLE, "the connection failed") from None
    except exceptions.BotoCoreError as error:
        raise Failure(errno.EACCES, str(error), _KEYS) from None


@functools.lru_cache(maxsize=8)
def _client(process: int, *settings: object) -> Any:
    from botocore import UNSIGNED
    from botocore.config import Config

    config = Config(
        signature_version=UNSIGNED if is_anonymous() else "s3v4",
        retries={"total_max_attempts": 1},
    )
    session = _session("A key with // in it")
    return session.client("s3", endpoint_url=os.environ.get("AWS_ENDPOINT"), config=config)


def _session(feature: str) -> Any:
    """boto3 itself reads only AWS_DEFAULT_REGION, where obstore reads AWS_REGION too."""
    return require("boto3", "remote", feature).Session(region_name=os.environ.get("AWS_REGION"))


def is_anonymous() -> bool:
    """Whether the environment says to send S3 requests without credentials."""
    return os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1", "yes", "y", "on")
