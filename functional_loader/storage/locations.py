"""Paths and URLs. A *location* is an absolute path or a URL.

A URL may hold a password or a signature. A message may contain only the form that `shown` gives,
and a stored file only the form that `unsigned` gives.
"""

import os
import re
from typing import NamedTuple
from urllib.parse import unquote

from functional_loader.errors import SourceError

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
_REMOTE = ("s3://", "gs://", "az://", "http://", "https://")
_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_", "AZURITE_")
_SIGNATURE = re.compile(
    r"$|x-amz-|x-goog-"
    r"|(signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|sig|s[et]|sk[et])=",
    re.IGNORECASE,
)
_HIDDEN = re.compile(
    r"\.|__MACOSX$|__pycache__$|_SUCCESS$|_(common_)?metadata$|_temporary$|_(started|committed)_"
    r"|.*(\.crc|_\$folder\$)$|(?i:thumbs\.db|desktop\.ini)$"
)


class Stat(NamedTuple):
    """A file's size, and a string that changes when the file does (empty if nothing tells)."""

    size: int
    version: str

    @staticmethod
    def of(size: int, versions: list[str]) -> "Stat":
        return Stat(size, versions[0] if versions else "")


def versions_of(tag: str | None, modified: float | None) -> list[str]:
    """A remote file's version by its ETag and by its time, as caches and indexes store it."""
    found = {"tag": (tag or "").strip('"'), "time": int(modified or 0)}
    return [f"{kind} {value}" for kind, value in found.items() if value]


def normalise(path: str | os.PathLike[str]) -> str:
    """The location that `path` means now, whatever the working directory becomes."""
    text = os.fsdecode(path)
    if not text:
        raise SourceError("The path is an empty string. Name a file, a folder, a glob or a URL.")
    if re.match(r"(s3|gs|az|https?):/(?!/)", text):  # What `Path` makes of a URL.
        text = text.replace(":/", "://", 1)
    scheme = _SCHEME.match(text)
    if scheme is None:
        return os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")
    prefix, rest = scheme[0].lower(), text[scheme.end() :]
    if prefix == "file://":
        return os.path.abspath(unquote(rest.removeprefix("localhost")))
    if prefix not in _REMOTE:
        raise SourceError(f"Cannot read {prefix} URLs. Use a path or one of {', '.join(_REMOTE)}.")
    return prefix + rest


def is_url(location: str) -> bool:
    return location.startswith(_REMOTE)


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def split_bucket(url: str) -> tuple[str, str]:
    """The bucket's own URL, and the key in it."""
    scheme, _, bucket, key = (url + "/" * (url.count("/") == 2)).split("/", 3)
    if "@" in bucket or ":" in bucket:
        raise SourceError(f"{scheme}// URLs cannot hold keys. Put them in the environment.")
    return f"{scheme}//{bucket}", key


def has_odd_key(url: str) -> bool:
    """Whether this is an S3 object whose key obstore would refuse or change."""
    return url.startswith("s3://") and re.search(r"//|[\x00-\x1f\x7f]", url[5:]) is not None


def cloud_settings() -> dict[str, str]:
    """The variables of the environment that decide where a bucket is and how to log in."""
    return {name: os.environ[name] for name in sorted(os.environ) if name.startswith(_SETTINGS)}


def is_secret(setting: str) -> bool:
    """Whether the environment variable of this name holds a key or a token."""
    return re.search(r"(KEY|KEY_ID|SECRET|TOKEN|BASE64|CONNECTION_STRING)$", setting) is not None


def shown(location: str) -> str:
    """The location without the password or signature that a URL may carry."""
    if not is_url(location):
        return location
    location = re.sub(r"[?#].*" if is_http(location) else r"\?.*=.*", "", location, flags=re.S)
    return re.sub(r"://[^/]*@|://[^/:@]*:(?!\d+/)[^@]*@", "://", location, count=1)


def unsigned(location: str) -> str:
    """A file's name in caches: its URL without the signature, which changes at each signing."""
    if not is_http(location):
        return location
    query = location.partition("#")[0].partition("?")[2].split("&")
    return "?".join([shown(location), *(part for part in query if not _SIGNATURE.match(part))])


def plain(location: str) -> str:
    """The shown location without percent escapes, from which files' names are cut."""
    return unquote(shown(location)) if is_http(location) else shown(location)


def is_hidden(name: str) -> bool:
    """Whether a file or folder of this name is hidden, or is a marker that a tool left behind."""
    return _HIDDEN.match(name) is not None
