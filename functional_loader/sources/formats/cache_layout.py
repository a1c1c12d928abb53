"""The files of a stored cache. docs/stored-files.md defines them. A change raises `FORMAT`."""

import json
from typing import Any, NamedTuple

import numpy as np

from functional_loader.errors import SourceError
from functional_loader.hashing import digest

FORMAT = 1
MANIFEST, INDEX, CHUNKS = "manifest.json", "index.bin", "chunks/"

ROW = np.dtype([("stop", "<i8"), ("checksum", "<u4"), ("length", "<i4")])
"""A record in the index. `stop` counts the bytes of all chunks, end to end, up to its end."""


class Manifest(NamedTuple):
    """The file that is written last, and says that a cache is finished.

    Attributes:
        recipe: The SHA-256 of the recipe that the chunks were built by.
        digest: The SHA-256 of the index.
        block: The number of records in a block.
        lengths: Whether every record has a length.
        chunks: Each chunk's file name, records and bytes, in order.
    """

    recipe: str
    digest: str
    block: int
    lengths: bool
    chunks: list[tuple[str, int, int]]

    def to_bytes(self) -> bytes:
        return to_json(self._asdict())

    @staticmethod
    def of(data: bytes, where: str) -> "Manifest":
        advice = "Delete it, and call fl.cache again: that writes it from the chunks."
        return Manifest(**from_json(data, Manifest._fields, where, advice))


def to_json(fields: dict[str, Any]) -> bytes:
    """With the format, and a checksum that is blind to white space and line ends."""
    return json.dumps({"format": FORMAT, **fields, "checksum": _checksum(fields)}).encode()


def from_json(data: bytes, names: tuple[str, ...], where: str, advice: str) -> dict[str, Any]:
    try:
        stored = json.loads(data)
        if stored["format"] > FORMAT:
            raise SourceError(
                f"{where} has cache format {stored['format']}, and this release reads format "
                f"{FORMAT}. Upgrade functional-loader."
            )
        fields = {name: stored[name] for name in names}
        if stored["checksum"] == _checksum(fields):
            return fields
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise SourceError(f"{where} is damaged, or belongs to no cache. {advice}")


def _checksum(fields: dict[str, Any]) -> str:
    return f"{digest(*fields.values()):016x}"
