"""Turns the numbers that a zarr or HDF5 array stores into the values that they stand for.

The CF conventions describe that with attributes: `scale_factor` and `add_offset` for values that
are packed into integers, `_Unsigned`, and `_FillValue` and `missing_value` for missing ones. h5py,
zarr and TensorStore ignore them all. The values given here are xarray's.
"""

import base64
import contextlib
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util import arguments
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError


class Unpacking(NamedTuple):
    """How to get an array's values from its stored numbers.

    Attributes:
        missing: The stored numbers that mark a missing value, which becomes NaN.
        unsigned: Whether the stored integers' bits are to be read as unsigned.
        dtype: The type of the values.
    """

    missing: Array
    unsigned: bool
    scale: float
    offset: float
    dtype: np.dtype[Any]

    def apply(self, stored: Array) -> Array:
        """The values, as a new array. `stored` must be in this machine's byte order."""
        numbers = stored.view(f"u{stored.itemsize}") if self.unsigned else stored
        values = numbers.astype(self.dtype)
        if self.scale != 1:
            values *= self.scale
        if self.offset != 0:
            values += self.offset
        for number in self.missing:
            values[stored == number] = np.nan
        return values


def unpacking_for(
    attributes: Mapping[str, Any], stored: Any, unpack: bool | None, name: str, call: str
) -> Unpacking | None:
    """What to apply to an array of the type `stored`, or None if it is read as it is.

    Without `unpack`, only the missing values of a float array are replaced. Anything more is
    refused: it changes the type, a program may unpack the numbers itself, and some formats, such
    as HDF-EOS, give the same attributes another formula.

    Args:
        name: What an error calls the array.
        call: The start of the call that takes `unpack=`, for the error's advice.
    """
    arguments.optional(arguments.switch)("unpack", unpack)
    stored = np.dtype(stored)
    if unpack is False or stored.kind not in "iuf":
        return None
    scale = (_numbers(attributes.get("scale_factor")) or [1])[0]
    offset = (_numbers(attributes.get("add_offset")) or [0])[0]
    unsigned = stored.kind == "i" and _is_true(attributes.get("_Unsigned"))
    fill, missing = (_numbers(attributes.get(key)) for key in ("_FillValue", "missing_value"))
    in_use = {
        "scale_factor": scale != 1,
        "add_offset": offset != 0,
        "_Unsigned": unsigned,
        "_FillValue": bool(fill),
        "missing_value": bool(missing),
    }
    found = [key for key, is_used in in_use.items() if is_used]
    if not found:
        return None
    is_scaled = scale != 1 or offset != 0
    # Many writers of zarr leave a fill value of 0 on data whose zeros are real.
    is_plain = stored.kind == "f" and not is_scaled and 0 not in fill + missing
    if unpack is None and not is_plain:
        raise PipelineError(
            f"{name} has {', '.join(found)}, so its stored {stored.name} numbers stand for other "
            f"values. Pass {call}, unpack=True) for the values that xarray gives, with NaN where "
            "one is missing, or unpack=False for the stored numbers."
        )
    if is_scaled:
        dtype = _scaled_type(stored, attributes)
    elif fill or missing:
        dtype = float_type(stored)
    else:
        dtype = np.dtype(f"u{stored.itemsize}")
    return Unpacking(_as_stored(fill + missing, stored, unsigned), unsigned, scale, offset, dtype)


def _as_stored(marks: list[Any], stored: np.dtype[Any], unsigned: bool) -> Array:
    """The marks of missing values in the stored type, since few decimals are exact in float32."""
    if stored.kind != "f":
        # A mark that these integers cannot hold would wrap around, and hide a real value.
        limits = np.iinfo(stored)
        highest = 2**limits.bits - 1 if unsigned else limits.max
        marks = [int(mark) for mark in marks if mark % 1 == 0 and limits.min <= mark <= highest]
    with np.errstate(over="ignore"):
        return np.array(marks).astype(stored.name)


def with_version_2_fill(attributes: Mapping[str, Any], fill_value: Any) -> dict[str, Any]:
    """In zarr version 2, xarray keeps `_FillValue` as the array's own fill value."""
    is_from_xarray = "_ARRAY_DIMENSIONS" in attributes
    return {"_FillValue": fill_value, **attributes} if is_from_xarray else dict(attributes)


def float_type(stored: np.dtype[Any]) -> np.dtype[Any]:
    """The smallest type that holds both these numbers and NaN."""
    return np.dtype(stored.name) if stored.kind == "f" else np.promote_types(stored, np.float32)


def _scaled_type(stored: np.dtype[Any], attributes: Mapping[str, Any]) -> np.dtype[Any]:
    """float32 only where the factors are stored in it, and it holds every stored number."""
    factors = [attributes[key] for key in ("scale_factor", "add_offset") if key in attributes]
    are_single = all(np.asarray(factor).dtype.name == "float32" for factor in factors)
    return np.promote_types(stored, np.float32 if are_single else np.float64)


def _is_true(value: Any) -> bool:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text.lower() == "true"


def _numbers(value: Any) -> list[Any]:
    """The finite numbers in an attribute. In zarr version 3, xarray writes a float in Base64."""
    if isinstance(value, str) and len(value) == 12 and value.endswith("="):
        with contextlib.suppress(ValueError, struct.error):
            value = struct.unpack("<d", base64.b64decode(value))
    numbers = np.ravel(value)
    return list(numbers[np.isfinite(numbers)].tolist()) if numbers.dtype.kind in "iuf" else []
