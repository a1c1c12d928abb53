"""The files of a stored cache, and its samples as MessagePack. docs/stored-files.md defines both.

A sample comes back with the types that it had. Decoding makes only the types that this module
lists: it never imports a name, or runs code, that the data names. A change that older releases
could not read must raise `FORMAT`.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from functional_loader._util import trees
from functional_loader._util.extras import require
from functional_loader._util.hashing import digest
from functional_loader._util.tensors import Array, is_tensor, to_numpy, to_tensor
from functional_loader.errors import SourceError

FORMAT = 2
"""Only the manifest of a cache that has been appended to needs it. Other files have format 1."""

MANIFEST, INDEX, CHUNKS, ADDED = "manifest.json", "index.bin", "chunks/", "added/"

ROW = np.dtype([("stop", "<i8"), ("checksum", "<u4"), ("length", "<i4")])
"""A record in the index. `stop` counts the bytes of all chunks, end to end, up to its end."""

ARRAY, _SCALAR, _TENSOR, _TUPLE, _INTEGER, _COMPLEX = range(1, 7)
TEXT_ERRORS = "surrogatepass"  # JSON from the web holds halves of surrogate pairs.
_NUMBERS = int, float, np.number, np.bool_
_DEEPEST = 32  # How far into a sample an error looks for the field to name.


class Manifest(NamedTuple):
    """The file that is written last, and says that a cache is finished.

    Attributes:
        recipe: The SHA-256 of the first delivery's recipe.
        digest: The SHA-256 of the first delivery's index.
        block: The number of records in a block.
        lengths: Whether every record has a length.
        chunks: Each chunk's file name, records and bytes, in order.
        added: For each later delivery: its first input, its records, and its index's SHA-256.
    """

    recipe: str
    digest: str
    block: int
    lengths: bool
    chunks: list[tuple[str, int, int]]
    added: Sequence[tuple[int, int, str]] = ()

    @property
    def deliveries(self) -> list[tuple[int, int, str]]:
        """As `added`, with the first delivery too."""
        in_all = sum(records for _, records, _ in self.chunks)
        first = in_all - sum(records for _, records, _ in self.added)
        return [(0, first, self.digest), *self.added]

    def digests(self) -> dict[int, str]:
        """A digest of the whole cache as it was after each delivery, by its records then."""
        found, total, joined = {}, 0, ""
        for _, records, own in self.deliveries:
            if records:
                total += records
                joined = hashlib.sha256((joined + own).encode()).hexdigest() if joined else own
                found[total] = joined
        return found

    def to_bytes(self) -> bytes:
        fields = self._asdict()
        if self.added:
            return to_json(fields, FORMAT)
        del fields["added"]
        return to_json(fields)

    @staticmethod
    def of(data: bytes, where: str) -> "Manifest":
        advice = "Delete it, and call fl.cache again: that writes it from the chunks."
        return Manifest(**from_json(data, Manifest._fields, where, advice, optional="added"))


def delivery_folder(start: int) -> str:
    """Where the recipe, origin and index are of the delivery that begins with this input."""
    return f"{ADDED}{start}/" if start else ""


def to_json(fields: dict[str, Any], number: int = 1) -> bytes:
    """The fields with the format, and with a checksum that white space does not affect."""
    return json.dumps({"format": number, **fields, "checksum": _checksum(fields)}).encode()


def from_json(
    data: bytes, names: tuple[str, ...], where: str, advice: str, optional: str = ""
) -> dict[str, Any]:
    """The fields `names` of what `to_json` wrote. `where` and `advice` are for the error."""
    try:
        stored = json.loads(data)
        if stored["format"] > FORMAT:
            raise SourceError(
                f"{where} has cache format {stored['format']}, and this release reads format "
                f"{FORMAT}. Upgrade functional-loader."
            )
        fields = {name: stored[name] for name in names if name != optional or name in stored}
        if stored["checksum"] == _checksum(fields):
            return fields
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise SourceError(f"{where} is corrupt, or belongs to no cache. {advice}")


def _checksum(fields: dict[str, Any]) -> str:
    return f"{digest(*fields.values()):016x}"


class Unstorable(ValueError):
    """A sample holds something that would not come back as it was."""


@cache
def library() -> Any:
    return require("msgpack", "cache", "A cache")


@cache
def crc32() -> Callable[[bytes | memoryview], int]:
    """The function that gives a record's checksum. It is zlib's CRC-32, four times as fast."""
    return require("zlib_ng.zlib_ng", "cache", "A cache").crc32  # type: ignore[no-any-return]


def encode(sample: Any) -> bytes:
    """The sample as MessagePack. Raises `Unstorable`, which names the field."""
    try:
        return _pack(sample)
    except (TypeError, ValueError, RecursionError) as error:
        raise Unstorable(
            _unstorable_field(sample, "", 0) or f"it cannot be stored: {error}."
        ) from None


def decode(data: bytes | memoryview) -> Any:
    return library().unpackb(
        data, ext_hook=_from_extension, strict_map_key=False, unicode_errors=TEXT_ERRORS
    )


def length_of(sample: Any) -> int:
    """The length of the sample's longest sequence, or -1 if it has none. Text is no sequence."""
    values = list(sample.values()) if isinstance(sample, Mapping) else [sample]
    lengths = [len(value) for value in values if _holds_numbers(value)]
    # Bytes count as tokens only where nothing else does: beside tokens, they are a key or a hash.
    return max(lengths or [len(value) for value in values if isinstance(value, bytes)], default=-1)


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind not in "US"
    if isinstance(value, list | tuple):
        are_numbers = all(issubclass(kind, _NUMBERS) for kind in set(map(type, value)))
        return are_numbers or all(map(_holds_numbers, value))
    return is_tensor(value) and value.ndim > 0


def _pack(value: Any) -> bytes:
    # A packer cannot be shared: `_extension` calls this recursively, and so may several threads.
    packer = library().Packer(
        default=_extension, strict_types=True, unicode_errors=TEXT_ERRORS, buf_size=4096
    )
    return packer.pack(value)  # type: ignore[no-any-return]


def _extension(value: Any) -> Any:
    """What stands for a value that MessagePack has no type for."""
    kind = type(value)
    if kind is np.ndarray or kind is np.memmap:
        return _array_extension(ARRAY, value)
    if isinstance(value, np.generic):
        return _array_extension(_SCALAR, np.asarray(value))
    if is_tensor(value):
        return _array_extension(_TENSOR, to_numpy(value))
    if kind is tuple:
        return library().ExtType(_TUPLE, _pack(list(value)))
    if kind is int:
        return library().ExtType(_INTEGER, _pack(hex(value)))
    if kind is complex:
        return library().ExtType(_COMPLEX, _pack([value.real, value.imag]))
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {kind.__name__}")


def _array_extension(code: int, array: Array) -> Any:
    return library().ExtType(
        code, _pack([_described(array.dtype), [*array.shape], array.tobytes()])
    )


def _described(dtype: np.dtype[Any]) -> Any:
    if dtype.hasobject:
        raise TypeError("an array of Python objects")
    return dtype.name if dtype.type.__module__ == "ml_dtypes" else dtype_to_descr(dtype)


def dtype_of(described: Any) -> np.dtype[Any]:
    """The dtype that a stored array states."""
    return _named_dtype(described) if type(described) is str else descr_to_dtype(described)


@lru_cache(256)
def _named_dtype(name: str) -> np.dtype[Any]:
    if name[0] in "<>|":
        return np.dtype(name)
    return np.dtype(getattr(require("ml_dtypes", "torch", f"A {name} array"), name))  # type: ignore[no-any-return]


def _from_extension(code: int, data: bytes) -> Any:
    if code == _TUPLE:
        return tuple(decode(data))
    if code == _INTEGER:
        return int(decode(data), 16)
    if code == _COMPLEX:
        return complex(*decode(data))
    described, shape, raw = library().unpackb(data, ext_hook=_from_extension)
    array = np.frombuffer(bytearray(raw), dtype_of(described))
    if len(shape) != 1:
        array = array.reshape(shape)
    if code == ARRAY:
        return array
    return array[()] if code == _SCALAR else to_tensor(array)


def _unstorable_field(value: Any, path: str, depth: int) -> str | None:
    """Says which field of a sample cannot be stored."""
    if isinstance(value, Mapping) or type(value) in (list, tuple):
        branches = value.items() if isinstance(value, Mapping) else enumerate(value)
        inside = branches if depth < _DEEPEST else ()
        found = (
            _unstorable_field(branch, trees.join(path, key), depth + 1) for key, branch in inside
        )
        return next(filter(None, found), None)
    try:
        _pack(value)
    except (TypeError, ValueError) as error:
        return (
            f"{f'field {path!r}' if path else 'the sample'} is {error}. A cache stores dicts, "
            "lists and tuples of arrays, numbers, text, bytes and None. Convert it in a map."
        )
    return None
