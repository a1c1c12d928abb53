"""The type of a token file's tokens and where they start, by its header or an index beside it."""

import io
import re
import struct
import warnings
import zlib
from typing import Any, TypeAlias

import numpy as np

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.formats.megatron import TYPES, stated_type
from functional_loader.sources.storage.compression import compression_of
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.listing import find_beside

TokenType: TypeAlias = np.dtype[Any]

_HEAD = 4096
_NPY_MAGIC = b"\x93NUMPY"
# llm.c's header is 256 int32: a magic number, a version and the number of tokens.
_LLMC_TYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_LLMC_HEADER = 1024
# lit-gpt's packed chunks: a magic word, a version, Megatron's type code and a token count.
_LIT_MAGIC, _LIT_HEADER = b"LITPKDS" + struct.pack("<Q", 1), struct.Struct("<15xBQ")
_OTHER_FORMATS = {
    "a Megatron index. Name the .bin file beside it": rb"MMIDIDX\0|TNTIDX\0\0",
    "an llm.c file of questions and answers": re.escape(struct.pack("<2i", 20240522, 1)),
    "a zip archive, as torch.save and np.savez write": rb"PK\x03\x04",
    "a pickle": rb"\x80[\x04\x05]\x95.{4}\0{4}",
    "a safetensors file": rb'.{4}\0{4}\{"',
    "a Parquet file. Use sources.Parquet": rb"PAR1\x15",
    "an Arrow file. Use sources.Arrow": rb"ARROW1",
    "an HDF5 file": rb"\x89HDF\r\n",
    "a tar archive": rb".{257}ustar",
}


def inspect(files: FileSet, file: int, given: TokenType | None) -> tuple[TokenType, int, bool]:
    """A file's type, the byte at which its tokens start, and whether it is a `.npy` file."""
    where, size = files.shown(file), files.size(file)
    head = files.read(file, 0, min(size, _HEAD))
    if head.startswith(_NPY_MAGIC):
        return *_npy_header(head, where, size), True
    if (header := _other_header(head)) is not None:
        dtype, start, count = header
        _check_size(where, size, start + count * dtype.itemsize)
        return _agreed(where, given, dtype, "its header"), start, False
    _refuse_others(head, where, size)
    dtype_beside = _type_beside(files, file)
    if dtype_beside is not None:
        given = _agreed(where, given, dtype_beside, "the index beside it")
    if given is None:
        raise PipelineError(
            f"{where} has no .npy header, so it does not state its tokens' type. "
            'Pass the one that it was written with, as in Tokens(..., dtype="uint16").'
        )
    if size % given.itemsize:
        raise SourceError(
            f"{where} has {size} bytes, which is not a whole number of {given} tokens. "
            "The file is cut off, or dtype is wrong."
        )
    return given, 0, False


def _agreed(where: str, given: TokenType | None, stated: TokenType, witness: str) -> TokenType:
    """Another sign is allowed, since no vocabulary that fits both types changes with it."""
    if given is not None and given.itemsize != stated.itemsize:
        raise SourceError(
            f"{where} holds {stated} tokens, as {witness} says, but dtype is {given}. "
            "Leave dtype out."
        )
    return stated if given is None else given


def _other_header(head: bytes) -> tuple[TokenType, int, int] | None:
    """The type, the header's size and the number of tokens."""
    if head[:8] in _LLMC_TYPES:
        return np.dtype(_LLMC_TYPES[head[:8]]), _LLMC_HEADER, int.from_bytes(head[8:12], "little")
    if head.startswith(_LIT_MAGIC) and len(head) >= _LIT_HEADER.size and head[15] in TYPES:
        code, count = _LIT_HEADER.unpack_from(head)
        return np.dtype(TYPES[code]), _LIT_HEADER.size, count
    return None


def _refuse_others(head: bytes, where: str, size: int) -> None:
    for what, magic in _OTHER_FORMATS.items():
        if re.match(magic, head, re.S):
            raise SourceError(f"{where} is no flat file of tokens, but {what}.")
    # A litData chunk begins with its number of items and their offsets, the first just after them.
    items, first = struct.unpack("<2I", head[:8].ljust(8, b"\0"))
    if re.search(r"chunk-\d+-\d+[^/]*$", where) and first == 4 * (items + 2) <= size:
        raise SourceError(f"{where} is no flat file of tokens, but a litData chunk. Use litdata.")
    # Tokens can look like gzip's three bytes by chance, but would not decompress.
    kind = compression_of(head)
    if kind and (kind != "gzip" or not where.lower().endswith(".bin") or _inflates(head)):
        raise SourceError(f"{where} is compressed with {kind}. Decompress it first.")


def _inflates(head: bytes) -> bool:
    try:
        return bool(zlib.decompressobj(wbits=31).decompress(head, 1))
    except zlib.error:
        return False


def _type_beside(files: FileSet, file: int) -> TokenType | None:
    """By Megatron's or fairseq's `.idx`, or datatrove's `.ds.index`, which ends with the count."""
    location, size = files.location(file), files.size(file)
    if index := find_beside(location, ".bin", ".idx"):
        return stated_type(index.read(0, 0, min(index.size(0), _HEAD)))
    if (index := find_beside(location, ".ds", ".ds.index")) and (end := index.size(0)) >= 8:
        count = int.from_bytes(index.read(0, end - 8, end), "little")
        return np.dtype(f"<u{size // count}") if count and size / count in (2, 4) else None
    return None


def _check_size(where: str, size: int, expected: int) -> None:
    if size != expected:
        raise SourceError(
            f"{where} is cut off or damaged: it has {size} bytes, and its header says {expected}."
        )


def _npy_header(head: bytes, where: str, size: int) -> tuple[TokenType, int]:
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        with warnings.catch_warnings(action="ignore"):
            old = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, _, dtype = read_header(stream)
    except Exception as error:  # NumPy lets the errors of Python's own parser through.
        raise SourceError(f"{where} has a .npy header that NumPy cannot parse: {error}") from error
    if len(shape) != 1 or dtype.kind not in "iu":
        raise SourceError(
            f"{where} holds {dtype} of shape {shape}, not a flat array of integers. "
            'To read its rows, use fl.source(np.load(path, mmap_mode="r")).'
        )
    _check_size(where, size, stream.tell() + shape[0] * dtype.itemsize)
    return dtype, stream.tell()
