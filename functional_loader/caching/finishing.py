"""Turns a cache's chunks into a finished cache: an index for each delivery, and the manifest.

The manifest is written last, so a reader sees the cache as it was before a delivery or after it.
Appending replaces no other file, so those who read the cache meanwhile are not disturbed.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from functional_loader._util.tensors import Array
from functional_loader.caching.chunks import CLAIM, ChunkFiles
from functional_loader.caching.format import CHUNKS, INDEX, MANIFEST, Manifest, delivery_folder
from functional_loader.caching.recipe import stale
from functional_loader.errors import PipelineError, SourceError
from functional_loader.storage.local import PARTIAL
from functional_loader.storage.writing import Folder

_BLOCK_BYTES = 2**20
_READ_AT_ONCE = 16


class Built(NamedTuple):
    """A delivery whose chunks all exist: its first input, and its chunks' names in order."""

    start: int
    files: ChunkFiles
    names: list[str]


def is_finished(folder: Folder, recipe: str, deliveries: int = 1) -> bool:
    """Whether the manifest exists and has this many deliveries, and every file that it names."""
    manifest = _stored_manifest(folder, recipe)
    if manifest is None or len(manifest.deliveries) < deliveries:
        return False
    indexes = {delivery_folder(start) + INDEX for start, _, _ in manifest.deliveries}
    return folder.names() >= indexes | {CHUNKS + name for name, _, _ in manifest.chunks}


def finish(folder: Folder, recipe: str, built: Sequence[Built]) -> None:
    """Writes the missing indexes and the manifest, and deletes leftover files."""
    earlier = _stored_manifest(folder, recipe)
    known = {start: digest for start, _, digest in earlier.deliveries} if earlier else {}
    listing = _Listing()
    deliveries, block = [], 0
    for delivery in built:
        before = listing.records
        digest = _write_index(folder, delivery, listing, known.get(delivery.start))
        deliveries.append((delivery.start, listing.records - before, digest))
        # The first delivery sets the blocks for good, since states of block shuffles rely on them.
        block = block or max(_BLOCK_BYTES * listing.records // listing.size, 1)
    (_, _, digest), *added = deliveries
    manifest = Manifest(recipe, digest, block, listing.has_lengths, listing.chunks, added)
    folder.write(MANIFEST, manifest.to_bytes())
    with contextlib.suppress(SourceError):  # Credentials may allow writing but not deleting.
        folder.delete(name for name in folder.names() if name.endswith((CLAIM, PARTIAL)))


class _Listing:
    """What the manifest says of the chunks that have been indexed so far."""

    def __init__(self) -> None:
        self.chunks: list[tuple[str, int, int]] = []
        self.records, self.size, self.has_lengths = 0, 0, True

    def add(self, name: str, rows: Array) -> bytes:
        """Lists a chunk, and returns its rows as the index holds them."""
        size = int(rows["stop"].max(initial=0))
        self.chunks.append((name, len(rows), size))
        rows = rows.copy()
        rows["stop"] += self.size
        self.records += len(rows)
        self.size += size
        self.has_lengths &= bool((rows["length"] >= 0).all())
        return rows.tobytes()


def _write_index(folder: Folder, delivery: Built, listing: _Listing, known: str | None) -> str:
    """Returns the index's SHA-256. `known` is the one that an earlier manifest has for it."""
    name, digest = delivery_folder(delivery.start) + INDEX, hashlib.sha256()
    is_stored = known is not None and folder.exists(name)
    with contextlib.nullcontext() if is_stored else folder.writing(name) as file:
        for chunk, rows in zip(delivery.names, _rows_of(folder, delivery), strict=True):
            data = listing.add(chunk, rows)
            digest.update(data)
            if file:
                file.write(data)
        if not listing.records:
            raise PipelineError("The pipeline gives no samples, so there is nothing to cache.")
        if known not in (None, digest.hexdigest()):
            raise stale(folder, "a chunk that was built again has other samples than before")
    return digest.hexdigest()


def _rows_of(folder: Folder, delivery: Built) -> Iterator[Array]:
    """Each chunk's rows. Only a few are in memory at a time."""
    for at in range(0, len(delivery.names), _READ_AT_ONCE):
        yield from folder.each(delivery.files.rows, delivery.names[at : at + _READ_AT_ONCE])


def _stored_manifest(folder: Folder, recipe: str) -> Manifest | None:
    if not folder.exists(MANIFEST):
        return None
    manifest = Manifest.of(folder.read(MANIFEST), folder.shown(MANIFEST))
    if manifest.recipe != recipe:
        raise stale(folder, "two different pipelines began to build it at once")
    return manifest
