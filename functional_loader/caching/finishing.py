"""Joins the chunks' rows into the index, and then writes the manifest, which marks the end."""

import hashlib
from collections.abc import Iterator

from functional_loader.caching.chunks import CLAIM, Chunks
from functional_loader.caching.recipe import stale
from functional_loader.errors import PipelineError
from functional_loader.sources.formats.cache_layout import CHUNKS, INDEX, MANIFEST, Manifest
from functional_loader.sources.storage.writing import PARTIAL, Folder
from functional_loader.tensors import Array

_BLOCK_BYTES = 2**20
_READ_AT_ONCE = 16


def is_finished(folder: Folder, recipe: str) -> bool:
    if (manifest := _stored_manifest(folder, recipe)) is None:
        return False
    return folder.names() >= {INDEX, *(CHUNKS + name for name, _, _ in manifest.chunks)}


def finish(chunks: Chunks, names: list[str], recipe: str) -> None:
    folder, digest, listed = chunks.folder, hashlib.sha256(), []
    records, size, has_lengths = 0, 0, True
    with folder.writing(INDEX) as file:
        for name, rows in zip(names, _rows_of(chunks, names), strict=True):
            listed.append((name, len(rows), own := int(rows["stop"].max(initial=0))))
            rows["stop"] += size
            digest.update(rows.data)
            file.write(rows.data)
            records, size = records + len(rows), size + own
            has_lengths &= bool((rows["length"] >= 0).all())
        if not records:
            raise PipelineError("The pipeline gives no samples, so there is nothing to cache.")
        if (earlier := _stored_manifest(folder, recipe)) and earlier.digest != digest.hexdigest():
            raise stale(folder, "a chunk that was built again has other samples than before")
    block = max(_BLOCK_BYTES * records // size, 1)
    manifest = Manifest(recipe, digest.hexdigest(), block, has_lengths, listed)
    folder.write(MANIFEST, manifest.to_bytes())
    folder.delete(name for name in folder.names() if name.endswith((CLAIM, PARTIAL)))


def _rows_of(chunks: Chunks, names: list[str]) -> Iterator[Array]:
    """Copies that can be edited, a few at a time, so that the index is never whole in memory."""
    for at in range(0, len(names), _READ_AT_ONCE):
        for rows in chunks.folder.each(chunks.rows, names[at : at + _READ_AT_ONCE]):
            yield rows.copy()


def _stored_manifest(folder: Folder, recipe: str) -> Manifest | None:
    if not folder.exists(MANIFEST):
        return None
    manifest = Manifest.of(folder.read(MANIFEST), folder.shown(MANIFEST))
    if manifest.recipe != recipe:
        raise stale(folder, "two different pipelines began to build it at once")
    return manifest
