"""Refuses a NumPy image that is given to one of torchvision's v2 transforms.

Those transforms return an array unchanged, so the augmentation would silently not happen. The
array is not converted, since only the user knows where its channels are.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader._util.tensors import is_tensor
from functional_loader.pipeline.failures import Unfit, final

_ACCEPT_ARRAYS = {"ToImage", "ToPILImage", "ToTensor", "Lambda", "Identity"}
_ANNOTATIONS = {"BoundingBoxes", "KeyPoints", "Mask"}


@contextmanager
def refusing_arrays() -> Iterator[None]:
    """Within the block, a v2 transform raises if this thread gives it only arrays for images."""
    modules = sys.modules.get("torch.nn.modules.module")
    if modules is None or "torchvision.transforms.v2" not in sys.modules:
        yield
        return
    thread = threading.get_ident()

    def check(module: Any, inputs: tuple[Any, ...]) -> None:
        if threading.get_ident() == thread and _ignores_arrays(module):
            _check_inputs(type(module).__name__, inputs)

    with modules.register_module_forward_pre_hook(check):
        yield


def _ignores_arrays(module: Any) -> bool:
    kind = type(module)
    if not kind.__module__.startswith("torchvision.transforms.v2"):
        return False
    is_container = hasattr(module, "transforms")
    return not is_container and kind.__name__ not in _ACCEPT_ARRAYS


def _check_inputs(name: str, inputs: tuple[Any, ...]) -> None:
    leaves = list(_leaves(inputs))
    has_array = any(isinstance(leaf, np.ndarray) and leaf.ndim > 1 for leaf in leaves)
    if has_array and not any(map(_is_image, leaves)):
        message = (
            f"torchvision's v2.{name} got a NumPy array, which it would leave unchanged. Convert "
            "the image first: begin a v2.Compose with v2.ToImage() or v2.ToPILImage()."
        )
        raise final(Unfit(message))


def _leaves(value: Any) -> Iterator[Any]:
    """As `trees.leaves`, but torchvision also looks into lists."""
    for _, leaf in trees.leaves(value):
        if isinstance(leaf, list):
            yield from _leaves(tuple(leaf))
        else:
            yield leaf


def _is_image(value: Any) -> bool:
    if is_tensor(value):
        return value.ndim > 1 and type(value).__name__ not in _ANNOTATIONS
    return isinstance(value, sys.modules["PIL.Image"].Image)
