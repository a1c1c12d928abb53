"""Makes and reuses obstore's clients for buckets, and runs requests through them."""

import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from functional_loader.errors import LoaderError
from functional_loader.extras import require
from functional_loader.sources.storage import aws, outages, pool
from functional_loader.sources.storage.bucket_errors import diagnose
from functional_loader.sources.storage.forks import refuse_if_forked
from functional_loader.sources.storage.locations import cloud_settings, split_bucket

if TYPE_CHECKING:
    from obstore.store import AzureStore, ClientConfig, GCSStore, RetryConfig, S3Store

Store: TypeAlias = "AzureStore | GCSStore | S3Store"
T = TypeVar("T")

_PAGE_RETRIES = 3
_lock = threading.Lock()


def call(url: str, action: Callable[[Store, str], T], *, paged: bool = False) -> T:
    """`action(store, key)` for the object or prefix at `url`, called again during an outage.

    With `paged`, obstore first retries single requests itself, so that one failure does not
    restart a long listing. Never read an object that way: obstore would resume a broken reply
    without checking that the rest starts at the right byte.
    """
    return outages.outlast(url, lambda: attempt(url, action, paged=paged))


def attempt(
    url: str,
    action: Callable[[Store, str], T],
    *,
    paged: bool = False,
    headers: dict[str, str] | None = None,
) -> T:
    """One try of `call`, which raises a `Failure`. `headers` cost a new client."""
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
        return pool.interruptibly(run)
    except (LoaderError, MemoryError, outages.Failure):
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
        "pool_max_idle_per_host": str(0 if headers else pool.CONCURRENCY),
        "pool_idle_timeout": timedelta(seconds=15),
        "connect_timeout": timedelta(seconds=outages.CONNECT_TIMEOUT),
        "timeout": timedelta(seconds=outages.TIMEOUT),
    }
    pause = timedelta(milliseconds=10)
    retry: RetryConfig = {
        "max_retries": retries,
        "retry_timeout": timedelta(seconds=outages.CONNECT_TIMEOUT),
        "backoff": {"init_backoff": pause, "max_backoff": 4 * pause, "base": 2},
    }
    if bucket.startswith("s3:"):
        return S3Store.from_url(bucket, client_options=options, retry_config=retry, **aws.profile())
    kind = GCSStore if bucket.startswith("gs:") else AzureStore
    return kind.from_url(bucket, client_options=options, retry_config=retry)
