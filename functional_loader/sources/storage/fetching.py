"""One request for a range of a remote file. It gives exactly those bytes of the listed version."""

import errno
import functools
from typing import TYPE_CHECKING, NamedTuple

from functional_loader.errors import SourceError
from functional_loader.sources.storage import clients, local
from functional_loader.sources.storage.locations import Stat, is_http, shown, unsigned

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta


class Request(NamedTuple):
    url: str
    stat: Stat
    start: int
    stop: int

    def key(self) -> str:
        return repr((unsigned(self.url), *self.stat, self.start, self.stop))


def stat_of(meta: "ObjectMeta") -> Stat:
    tag, modified = (meta["e_tag"] or "").strip('"'), int(meta["last_modified"].timestamp())
    return Stat(meta["size"], f"tag {tag}" if tag else f"time {modified}" if modified else "")


def fetch(request: Request) -> memoryview:
    data = clients.call(request.url, functools.partial(_get, request))
    if data is None:
        # Some servers, rclone's S3 among them, send the right bytes with status 200, which obstore
        # refuses. It accepts them from a client that sends the range as a header of its own.
        header = {"Range": f"bytes={request.start}-{request.stop - 1}"}
        data = clients.call(request.url, functools.partial(_get_by_header, request), header)
    return data


def _get(request: Request, store: clients.Store, key: str) -> memoryview | None:
    """None when the server's status does not say that it sent a range."""
    url, listed, start, stop = request
    options: GetOptions = {} if stop - start == listed.size else {"range": (start, stop)}
    retries = clients.RETRIES
    while True:
        try:
            reply = store.get(key, options=options)
        except Exception as error:
            if clients.is_not_partial(error):
                return None
            if clients.status_of(error) != 416:
                raise
            break
        meta = reply.meta
        local.check_size(url, listed.size, meta["size"])
        if not is_http(url):  # The mirrors behind one address may tag equal files differently.
            _check_tag(request, stat_of(meta))
        try:
            return memoryview(reply.bytes())
        except Exception:
            # obstore itself resumes a reply that breaks off, but only one with an ETag.
            if meta["e_tag"] or not retries:
                raise
            retries -= 1
    raise local.changed(url, f"it now ends before byte {start}")


def _get_by_header(request: Request, store: clients.Store, key: str) -> memoryview:
    reply = store.get(key)
    found = stat_of(reply.meta)
    _check_tag(request, found)
    if found.size != request.stop - request.start:
        raise SourceError(
            f"Cannot read {shown(request.url)}: the server does not support range requests. "
            "Download the file, or use another server."
        ) from OSError(errno.ENOTSUP, "no range requests")
    return memoryview(reply.bytes())


def _check_tag(request: Request, found: Stat) -> None:
    versions = {request.stat.version, found.version}
    if len(versions) == 2 and all(version.startswith("tag") for version in versions):
        raise local.changed(request.url, "its ETag differs")
