"""What obstore cannot do on S3, done by boto3: profiles in ~/.aws, and keys such as "a//b"."""

import errno
import functools
import os
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from functional_loader.extras import require
from functional_loader.sources.storage import outages
from functional_loader.sources.storage.locations import (
    Stat,
    cloud_settings,
    split_bucket,
    versions_of,
)
from functional_loader.sources.storage.outages import Failure

# With any of these, the environment decides how to log in, as it does for AWS's own tools.
_LOGINS = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE")
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_KEYS = "Check the credentials, and the profile that AWS_PROFILE names."
# boto3 renews keys 15 minutes before they expire, so obstore must ask more often than that.
_ASK_AGAIN = timedelta(minutes=10)
_lock = threading.Lock()


def profile() -> dict[str, Any]:
    """The arguments that give an `S3Store` the current profile's keys, region and endpoint."""
    files = (os.path.expanduser(os.environ.get(name, path)) for name, path in _FILES.items())
    if is_anonymous() or any(map(os.environ.get, _LOGINS)):
        return {}
    if not os.environ.get("AWS_PROFILE") and not any(map(os.path.exists, files)):
        return {}
    with _lock:
        return _profile(*cloud_settings().items())


@functools.lru_cache(maxsize=8)
def _profile(*settings: object) -> dict[str, Any]:
    session = _session("Reading a profile in ~/.aws")
    from obstore.auth.boto3 import Boto3CredentialProvider

    if session.get_credentials() is None:
        raise Failure(errno.EACCES, "no usable credentials were found", _KEYS)
    arguments = {"credential_provider": Boto3CredentialProvider(session, ttl=_ASK_AGAIN)}
    endpoint = session.client("s3", endpoint_url=os.environ.get("AWS_ENDPOINT")).meta.endpoint_url
    return arguments if endpoint.endswith(".amazonaws.com") else arguments | {"endpoint": endpoint}


def walk(root: str) -> Iterator[tuple[str, Stat]]:
    """The objects below `root` with their relative names, whatever their keys hold."""
    bucket, prefix = split_bucket(root)
    options = {"Bucket": bucket.removeprefix("s3://"), "Prefix": prefix}
    while True:
        page = outages.outlast(root, lambda: _ask("list_objects_v2", **options))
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
    return str(_ask("generate_presigned_url", ClientMethod="get_object", Params=found))


def _ask(method: str, **arguments: Any) -> Any:
    require("boto3", "remote", "A key with // in it")
    from botocore import exceptions

    try:
        with _lock:
            client = _client(os.getpid(), *cloud_settings().items())
        return getattr(client, method)(**arguments)
    except exceptions.ClientError as error:
        raise outages.of_status(
            error.response["ResponseMetadata"]["HTTPStatusCode"], _KEYS
        ) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError):
        raise Failure(outages.UNREACHABLE, "the connection failed") from None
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
    return os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1", "yes", "y", "on")
