"""Views torch tensors as NumPy arrays and back, without copying or importing torch unasked."""

import sys
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np

from functional_loader._util.extras import require
from functional_loader.errors import PipelineError

Array: TypeAlias = np.ndarray[Any, Any]


def is_tensor(value: object) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and isinstance(value, tensor)


def is_plain_tensor(value: Any) -> bool:
    """Whether `to_tensor(to_numpy(value))` gives `value` back."""
    torch: Any = sys.modules.get("torch")
    if type(value) is not getattr(torch, "Tensor", None) or value.requires_grad or vars(value):
        return False
    name = str(value.dtype).removeprefix("torch.")
    if not (name in np.sctypeDict or (_numpy_lacks(name) and find_spec("ml_dtypes"))):
        return False
    return bool(value.is_cpu and value.layout is torch.strided and not value.is_nested)


def _numpy_lacks(dtype_name: str) -> bool:
    return dtype_name == "bfloat16" or dtype_name.startswith("float8")


def to_numpy(value: Any) -> Array:
    """`value` as a plain array.

    A tensor's bfloat16 and float8 become the dtypes of `ml_dtypes`, and masked values become NaN.
    """
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ndarray) and isinstance(value, np.ma.MaskedArray):
        return _without_mask(value)
    if not is_tensor(value):
        return np.asarray(value)
    name = str(value.dtype).removeprefix("torch.")
    if not _numpy_lacks(name):
        return np.asarray(value.numpy(force=True))
    dtype = getattr(require("ml_dtypes", "torch", f"A {name} tensor"), name)
    bits = getattr(sys.modules["torch"], f"int{8 * value.element_size()}")
    return np.asarray(value.detach().view(bits).numpy(force=True).view(dtype))


def _without_mask(masked: Any) -> Array:
    """A batch cannot hold a mask, and the numbers beneath one mean nothing."""
    # As bytes, since the mask of a structured array is structured too.
    if not np.ascontiguousarray(masked.mask).view(np.uint8).any():
        return np.asarray(masked)
    if masked.dtype.kind not in "fcmM":
        raise PipelineError(
            f"A masked array of {masked.dtype} has masked values, and that type has no NaN to mark "
            "them. Use array.filled(value), array.astype(float) for NaN, or array.data for the "
            "numbers beneath the mask."
        )
    missing = np.array("nan" if masked.dtype.kind in "fc" else "NaT", masked.dtype)
    return np.where(masked.mask, missing, masked.data)


def to_tensor(array: Array) -> Any:
    """A tensor on the memory of `array`, which it keeps alive."""
    torch = require("torch", "torch", "A tensor")
    if _numpy_lacks(array.dtype.name):
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)
