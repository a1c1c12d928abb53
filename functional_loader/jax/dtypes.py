"""Which arrays a device can hold, and in which dtype.

Without `jax_enable_x64`, JAX casts 64-bit arrays to 32 bits and lets values overflow. Here a cast
may round a float, and any other change of a value is an error.
"""

from functools import cache
from typing import Any

import jax
import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import LoaderError


@cache
def is_numeric(dtype: np.dtype[Any]) -> bool:
    # NumPy counts timedelta64 as a number, and knows bfloat16 only as an opaque type.
    return dtype.kind == "b" or (dtype.kind != "m" and jax.dtypes.issubdtype(dtype, np.number))


def field(path: str) -> str:
    """What an error calls the field at `path`."""
    return f"field {path!r}" if path else "the batch"


def narrowed(array: Array, path: str, error: type[LoaderError]) -> Array:
    """Casts `array` to the dtype that JAX would give it. Raises `error` if a value does not fit."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    lost = narrow != array if dtype.kind in "iu" else np.isinf(narrow) & np.isfinite(array)
    if lost.any():
        raise error(
            f"{field(path)} holds the {array.dtype.name} {array[lost][0]}, which does not fit "
            f"JAX's {dtype}. Keep it off the device, give it another type, or turn on "
            "jax_enable_x64."
        )
    return narrow
