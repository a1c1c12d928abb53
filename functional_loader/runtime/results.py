"""Results on their way back from a worker: a pickle, with the arrays' memory beside it."""

import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from functional_loader._util import pickling
from functional_loader._util.tensors import Array, is_plain_tensor, to_numpy, to_tensor
from functional_loader.errors import LoaderError, SampleError
from functional_loader.pipeline import verdict


class Parcel(NamedTuple):
    """A pickled value as arrays of bytes, so that no transport has to handle a user's type."""

    data: Array
    buffers: list[Array]
    """The memory of its large arrays, not yet copied."""
    refers: bool
    """Whether it needs the shipment's definitions."""

    def open(self, definitions: Sequence[Any]) -> Any:
        return unpack(self.data, definitions if self.refers else (), self.buffers)

    def private(self) -> "Parcel":
        """A writable copy, which shares no memory with this one."""
        return Parcel(self.data.copy(), list(map(aligned_copy, self.buffers)), self.refers)


def aligned_copy(buffer: Array) -> Array:
    """A copy that is aligned to 64 bytes, which JAX can take over without copying again."""
    room = np.empty(len(buffer) + 64, np.uint8)
    own = room[-room.ctypes.data % 64 :][: len(buffer)]
    own[:] = buffer
    return own


def set_aside(buffers: list[Array], least: float) -> Callable[[pickle.PickleBuffer], bool]:
    """A pickler's `buffer_callback`, which moves those of `least` bytes or more to `buffers`."""

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= least:
            buffers.append(np.frombuffer(raw, np.uint8))
        return raw.nbytes < least

    return in_band


class Packer:
    """Pickles a worker's results.

    Classes among the shipment's `definitions` are pickled by number, so the trainer gets its own
    classes back and not copies of them.
    """

    def __init__(self, definitions: Sequence[Any]) -> None:
        self.definitions = definitions
        self.numbers = {id(value): number for number, value in enumerate(definitions)}

    def pack(self, value: Any, least_apart: float = inf) -> Parcel:
        file = io.BytesIO()
        buffers, refers = self.dump(value, file, least_apart)
        return Parcel(np.frombuffer(file.getvalue(), np.uint8), buffers, refers)

    def dump(
        self, value: Any, file: io.BytesIO | pickling.Written, least_apart: float
    ) -> tuple[list[Array], bool]:
        """Writes a `Parcel`'s data to `file`, and returns its other fields."""
        buffers: list[Array] = []
        pickler = _Pickler(file, self, set_aside(buffers, least_apart))
        try:
            pickler.dump(value)
        except Exception as cause:
            raise _unfit("A result cannot be sent back from its worker", cause) from cause
        return buffers, pickler.refers


def unpack(data: Any, definitions: Sequence[Any], buffers: Sequence[Any] = ()) -> Any:
    try:
        return pickling.loads(data, definitions, buffers)
    except Exception as cause:
        raise _unfit("A worker's result cannot be unpickled", cause) from cause


def _unfit(what: str, cause: Exception) -> SampleError:
    advice = 'Return plain data from the last stage, or use executor="thread".'
    return SampleError(f"{what}: {type(cause).__name__}: {cause}. {advice}")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO | pickling.Written, packer: Packer, in_band: Any) -> None:
        super().__init__(file, 5, in_band)
        self._packer, self.refers = packer, False

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if (kind is np.ndarray or kind is np.memmap) and value.nbytes and not value.dtype.hasobject:
            # NumPy's own way takes the trainer three times as long to unpickle.
            dtype, flags = value.dtype, value.flags
            dense = value if flags.c_contiguous and flags.writeable else np.array(value, order="C")
            raw = pickle.PickleBuffer(dense.reshape(-1).view(np.uint8).data)
            plain = dtype.kind in "biufc" and dtype.isbuiltin == 1
            return np.ndarray, (value.shape, dtype.char if plain else dtype, raw)
        if value is np.ndarray:
            return NotImplemented
        if isinstance(value, type | FunctionType) and id(value) in self._packer.numbers:
            self.refers = True
            return pickling.definition, (self._packer.numbers[id(value)],)
        if is_plain_tensor(value):
            return to_tensor, (to_numpy(value),)
        if isinstance(value, LoaderError):
            return self._reduce_error(value)
        return super().reducer_override(value)

    def _reduce_error(self, error: LoaderError) -> tuple[Any, ...]:
        """The message holds the traceback, so a cause that cannot travel is left behind."""
        verdict(error)  # Kept in its attributes, for when the cause is gone.
        file = io.BytesIO()
        with suppress(Exception):
            _Pickler(file, self._packer, None).dump(error.__cause__)
        self.refers = True
        return _error, (type(error), error.args, vars(error), file.getvalue(), pickling.definition)


def _error(
    kind: type[LoaderError], args: Any, attributes: Any, cause: bytes, lookup: Callable[[int], Any]
) -> LoaderError:
    error = kind.__new__(kind, *args)
    error.args = args
    vars(error).update(attributes)
    with suppress(Exception):
        error.__cause__ = pickling.Unpickler(cause, lookup).load()
    return error
