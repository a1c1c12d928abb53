"""The hashes that orders and draws come from. Any change here changes what stored states mean.

The orders' hash works on 32-bit words, so the same code runs on Python integers and on the `uint32`
arrays of NumPy and of JAX. Every constant is below 2**31, which JAX needs when 64-bit types are
off.
"""

import hashlib
import json
import struct
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

Words: TypeAlias = Any
"""An integer below 2**32, or an array of `uint32`."""

Key: TypeAlias = tuple[Words, Words]

_MASK = 0xFFFFFFFF
_ORIGIN: Key = (0x243F6A88, 0x13198A2E)
_BLANK = hashlib.blake2b(digest_size=32)


def _wrap(words: Words) -> Words:
    return words & _MASK if type(words) is int else words


def scramble(words: Words) -> Words:
    """A bijection of the 32-bit words in which every output bit depends on every input bit."""
    words = _wrap((words ^ (words >> 16)) * 0x21F0AAAD)
    words = _wrap((words ^ (words >> 15)) * 0x735A2D97)
    return words ^ (words >> 15)


def fold(key: Key, *words: Words) -> Key:
    """The key that follows from `key` and these words."""
    a, b = key
    for word in words:
        a = scramble(a ^ word)
        b = scramble(_wrap(a + b + 0x61C88647))
        a = a ^ b
    return a, b


def split(number: int) -> tuple[int, int]:
    """The low and the high word of a 64-bit number."""
    return number & _MASK, number >> 32


def key_of(*words: Words) -> Key:
    return fold(_ORIGIN, *words)


def epoch_key(seed: int, epoch: int) -> Key:
    return key_of(*split(seed), *split(epoch))


def digest(*values: Any) -> int:
    """64 bits that stand for some JSON values: names and settings enter the hash through this."""
    return digest_bytes(json.dumps(values, separators=(",", ":")).encode())


def digest_bytes(data: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def entropy(*numbers: int) -> bytes:
    """The 32 bytes, called a draw, that follow from these unsigned 64-bit numbers."""
    hasher = _BLANK.copy()
    hasher.update(_packer(len(numbers))(*numbers))
    return hasher.digest()


@cache
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}Q").pack
