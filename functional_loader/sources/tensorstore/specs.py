"""Opens a TensorStore for reading only, and describes it so that a worker can open it again.

Every call into the library goes through `attempt`, which retries transient failures. The library's
messages quote whole specs, signed URLs and servers' replies, so its errors are cleaned of those and
never chained to ours.
"""

import contextlib
import errno
import glob
import os
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from functional_loader._util import lfs
from functional_loader._util.extras import require
from functional_loader.errors import PipelineError, SourceError
from functional_loader.storage import buckets, local, retry
from functional_loader.storage.buckets import refuse_if_forked
from functional_loader.storage.locations import is_url, normalise, shown
from functional_loader.storage.retry import Failure

if TYPE_CHECKING:
    from tensorstore import TensorStore


_STORAGE_FAILURES = {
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
    """Returns `action()`, and retries it after a transient failure.

    A failure of the storage, as opposed to corrupt data, gets an `OSError` as its cause, so that
    `on_error` never skips it. The other arguments are those of `retry.outlast`.
    """
    refuse_if_forked("TensorStore", url or "an array")

    def once() -> Any:
        try:
            return action()
        except (ValueError, IndexError, OSError, RuntimeError) as error:
            text = str(error)
        _refuse_lfs_pointer(text)
        reason = re.sub(r" ?\[[\w ]+='.*", "", text, flags=re.S)
        reason = re.sub(r"https?://[^\s\"]+", lambda found: shown(found[0]), reason)
        raise _failure(text, reason) or SourceError(f"{what()}: {reason}")

    return retry.outlast(url, once, listed=listed, what=what)


def _refuse_lfs_pointer(text: str) -> None:
    """Raises if TensorStore's message is about a local file that is a Git LFS pointer."""
    named = re.search(r'local file "(.+?)"', text)
    if named is None:
        return
    with contextlib.suppress(OSError), open(named[1], "rb") as file:
        if lfs.is_pointer(file.read(lfs.LARGEST_POINTER + 1)):
            raise SourceError(f"{named[1]} {lfs.ADVICE}")


def _failure(text: str, reason: str) -> Failure | None:
    """The failure of storage that TensorStore's message describes, or None for corrupt data."""
    curl = re.search(r"curl_code='(\d+)'", text)
    if curl and curl[1] in _CURL_UNREACHABLE:
        return Failure(retry.UNREACHABLE, "no connection could be made")
    if curl and curl[1] in _CURL_INTERRUPTED:
        return Failure(retry.INTERRUPTED, "the connection broke before the reply was complete")
    if answer := re.search(r"(?:http_response_code='|\[HTTP code )(\d+)", text):
        return retry.of_status(int(answer[1]), "Check the credentials, or the URL's signature.")
    if "retry attempts failed" in text:
        return Failure(retry.INTERRUPTED, reason)
    if "was not satisfied by response" in text:
        return Failure(retry.WRONG_REPLY, "the server sent other bytes than those asked for")
    if "was ignored by server" in text:
        return Failure(errno.ENOTSUP, "the server does not support range requests")
    code = _STORAGE_FAILURES.get(text.partition(":")[0])
    if code or curl or "os_error_code" in text:
        return Failure(code or errno.EIO, reason, advice="")
    return None


MARKERS = {"zarr3": "zarr.json", "zarr": ".zarray", "n5": "attributes.json"}


def library() -> Any:
    refuse_if_forked("TensorStore", "an array")
    # No spec can set this, and without it a stalled request waits for ever.
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", str(retry.TIMEOUT))
    return require("tensorstore", "tensorstore", "sources.TensorStore")


def open_store(given: Any, listed: bool = False) -> Any:
    """The store that a spec, a path or a URL names. `listed` says that it was opened before."""
    ts = library()
    if isinstance(given, ts.Future):
        given = attempt(given.result, lambda: "Cannot open the TensorStore")
    if isinstance(given, ts.TensorStore):
        return given
    if isinstance(given, os.PathLike) or (isinstance(given, str) and "|" not in given):
        return _open_location(normalise(given))
    if not isinstance(given, str | dict | ts.Spec):
        raise PipelineError(
            f"TensorStore takes a path, a URL, a spec or an open store, not {type(given).__name__}."
        )
    return _open(given, "the TensorStore spec", listed)


def _open(spec: Any, name: str, listed: bool) -> Any:
    ts = library()
    # The mode overrides the spec's own, which may be the one that created, or deletes, the array.
    options = {"read": True, "open": True, "create": False, "delete_existing": False}
    return attempt(
        lambda: ts.open(spec, context=_context(), **options).result(),
        lambda: f"Cannot open {name}",
        listed=listed,
    )


def _open_location(location: str) -> Any:
    """Opens the array in a folder or at a URL, with the driver that its metadata file shows."""
    name = shown(location)
    if not is_url(location):
        local.stat(location)
    kvstore = _kvstore(location)
    driver, content = _marker(open_files(kvstore, name), location)
    describes_array = re.search(rb'"(shape|dimensions)"', content) and b'"group"' not in content
    members = [] if describes_array else _members(location)
    if members:
        raise SourceError(f"{name} is a group, not an array. Name one of its members: {members}.")
    if not driver:
        raise SourceError(
            f"{name} is not a zarr or N5 array: it has none of {', '.join(MARKERS.values())}. "
            "Name the folder of one array."
        )
    return _open({"driver": driver, "kvstore": kvstore}, name, listed=True)


def open_files(kvstore: Any, name: str) -> Any:
    """The key-value store that a spec names."""
    ts = library()
    # `attempt` gets no URL: this sends no request, so its success says nothing of the server.
    return attempt(
        lambda: ts.KvStore.open(kvstore, context=_context()).result(), lambda: f"Cannot open {name}"
    )


def _marker(files: Any, location: str) -> tuple[str, bytes]:
    """The driver of the array in a folder, and the content of the file that shows it."""
    refusal = None
    for driver, marker in MARKERS.items():
        try:
            content = read_key(files, marker, location, listed=False)
            if content is not None:
                return driver, content
        except SourceError as error:
            # Without the right to list a bucket, an absent key is answered with 403.
            if not isinstance(error.__cause__, PermissionError):
                raise
            refusal = refusal or error
    if refusal:
        raise refusal
    return "", b""


def read_key(files: Any, key: str, url: str, listed: bool = True) -> bytes | None:
    """A file in an array's folder, or None if it is absent."""
    found = attempt(
        lambda: files.read(key).result(),
        lambda: f"Cannot read {key} of {shown(url)}",
        url,
        listed=listed,
    )
    return found.value if found.state == "value" else None


def _members(folder: str) -> list[str]:
    found = (path for name in MARKERS.values() for path in glob.glob(f"*/{name}", root_dir=folder))
    return sorted(map(os.path.dirname, found))


def _kvstore(location: str) -> dict[str, Any]:
    """The spec of a folder. S3 takes the same settings from the environment as other readers."""
    if not is_url(location):
        return {"driver": "file", "path": location + "/"}
    if location.startswith("http"):
        base, mark, query = location.partition("?")
        return {"driver": "http", "base_url": f"{base.rstrip('/')}/{mark}{query}"}
    scheme, _, bucket, path = (location.rstrip("/") + "/").split("/", 3)
    if scheme == "az:":
        raise SourceError(
            f"TensorStore cannot read {location}: it has no Azure driver. Use the array's "
            "https:// URL, with a shared access signature if it is private."
        )
    if scheme == "gs:":
        return {"driver": "gcs", "bucket": bucket, "path": path}
    setting = os.environ.get
    extras = {
        "endpoint": setting("AWS_ENDPOINT_URL") or setting("AWS_ENDPOINT"),
        "aws_region": setting("AWS_REGION") or setting("AWS_DEFAULT_REGION"),
        "aws_credentials": buckets.is_anonymous() and {"type": "anonymous"},
    }
    given = {key: value for key, value in extras.items() if value}
    return {"driver": "s3", "bucket": bucket, "path": path, **given}


def _context() -> Any:
    """What a spec gets unless it says otherwise. `attempt` waits out longer outages."""
    retries = {"max_retries": 3, "initial_delay": "10ms", "max_delay": "40ms"}
    resources = {f"{kind}_request_retries": retries for kind in ("http", "s3", "gcs")}
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if threads.isdecimal() and int(threads):
        resources["data_copy_concurrency"] = {"limit": int(threads)}
        resources["file_io_concurrency"] = {"limit": max(4, int(threads))}  # They use no CPU.
    return library().Context(resources)


def anchored(store: "TensorStore") -> Any:
    """The store on absolute paths. With a relative one, it reads as empty from another folder."""
    files = [] if store.kvstore is None else spec_objects(store.kvstore.spec().to_json())
    relative = any(node["driver"] == "file" and node.get("path", "")[:1] != "/" for node in files)
    return open_store(portable(store)) if relative and store.transaction is None else store


def portable(store: "TensorStore") -> Any:
    """What `open_store` needs in another process, or None if the data is in this one's memory."""
    if store.transaction is not None:
        raise PipelineError(
            "A TensorStore in a transaction cannot be sent to worker processes. Commit it and "
            'pass store.with_transaction(None), or use executor="thread".'
        )
    layout = store.chunk_layout
    if store.kvstore is None and layout.inner_order and not any(layout.read_chunk.shape or ()):
        return None  # What `tensorstore.array` makes.
    try:
        spec = store.spec(minimal_spec=True, unbind_context=True).to_json()
    except (ValueError, NotImplementedError):  # A virtual array pickles, but has no JSON form.
        return store
    for node in spec_objects(spec):
        if node.get("driver") == "memory":
            return None
        if node.get("driver") == "file":
            node["path"] = os.path.join(os.getcwd(), node.get("path", ""))
        # A resource that the user did not set is empty here, and would hide that of `_context`.
        for resources in (node, node.get("context", {})):
            for key in [key for key, value in resources.items() if value == {}]:
                if key.endswith(("_concurrency", "_retries")):
                    del resources[key]
    return spec


def full_spec(store: "TensorStore") -> dict[str, Any] | None:
    """The spec with each stored array's metadata, or None if the store is in memory or virtual."""
    if store.kvstore is None and not isinstance(portable(store.with_transaction(None)), dict):
        return None
    spec: dict[str, Any] = store.spec().to_json()
    return spec


def spec_objects(spec: Any) -> Iterator[dict[str, Any]]:
    """The spec, and those of all the stores that it is built on."""
    if isinstance(spec, dict):
        yield spec
        for key in ("base", "kvstore", "layers"):
            yield from spec_objects(spec.get(key))
    elif isinstance(spec, list):
        for layer in spec:
            yield from spec_objects(layer)


def locations_of(store: "TensorStore") -> list[str]:
    """The folders and URLs, without secrets, that hold a store's data."""
    spec = portable(store.with_transaction(None)) if store.kvstore is None else None
    found = []
    for node in spec_objects(spec if store.kvstore is None else store.kvstore.spec().to_json()):
        driver, path = node.get("driver"), node.get("path", "")
        if driver == "file":
            found.append(os.path.abspath(path))
        elif driver == "http":
            found.append(shown(node["base_url"]).rstrip("/") + path)
        elif "bucket" in node:
            found.append(f"{'s3' if driver == 's3' else 'gs'}://{node['bucket']}/{path}")
    return [location.rstrip("/") for location in found]
