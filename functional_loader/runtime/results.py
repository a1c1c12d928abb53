"""Results on their way back from a worker: a pickle, with the arrays' memory beside it."""

import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from functional_loader import pickled
from functional_loader.errors import LoaderError, SampleError
from functional_loader.pipeline.core.load import final, is_about_the_record
from functional_loader.tensors import is_plain_tensor, to_numpy, to_tensor


class Packer:
    """`definitions` are the shipment's. The trainer then gets its own classes back, not copies."""

    def __init__(self, definitions: Sequence[Any]) -> None:
        self.definitions = definitions
        self.numbers = {id(value): number for number, value in enumerate(definitions)}

    def pack(
        self, value: Any, in_band: Callable[[pickle.PickleBuffer], bool] | None = None
    ) -> tuple[bytes, bool]:
        """The pickle, and whether it needs the definitions."""
        pickler = _Pickler(file := io.BytesIO(), self, in_band)
        try:
            pickler.dump(value)
        except LoaderError:
            raise
        except Exception as cause:
            raise SampleError(
                f"A result cannot be sent back from its worker: {type(cause).__name__}: {cause}. "
                'Return plain data from the last stage, or use executor="thread".'
            ) from cause
        return file.getvalue(), pickler.refers


def unpack(data: Any, definitions: Sequence[Any], buffers: Sequence[Any] = ()) -> Any:
    try:
        return pickled.loads(data, definitions, buffers)
    except Exception as cause:
        raise SampleError(
            f"A worker's result cannot be unpickled: {type(cause).__name__}: {cause}. "
            'Return plain data from the last stage, or use executor="thread".'
        ) from cause


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, packer: Packer, in_band: Any) -> None:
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
            return pickled.definition, (self._packer.numbers[id(value)],)
        if is_plain_tensor(value):
            return to_tensor, (to_numpy(value),)
        if isinstance(value, LoaderError):
            return self._reduce_error(value)
        return super().reducer_override(value)

    def _reduce_error(self, error: LoaderError) -> tuple[Any, ...]:
        """The message holds the traceback, so a cause that cannot travel is left behind."""
        if not is_about_the_record(error):
            final(error)
        file = io.BytesIO()
        with suppress(Exception):
            _Pickler(file, self._packer, None).dump(error.__cause__)
        self.refers = True
        return _error, (type(error), error.args, vars(error), file.getvalue(), pickled.definition)


def _error(
    kind: type[LoaderError], args: Any, attributes: Any, cause: bytes, lookup: Callable[[int], Any]
) -> LoaderError:
    error = kind.__new__(kind, *args)
    error.args = args
    vars(error).update(attributes)
    with suppress(Exception):
        error.__cause__ = pickled.Unpickler(cause, lookup).load()
    return error
