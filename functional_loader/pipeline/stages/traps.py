"""Common mistakes with maps. Above all, two augmentation libraries go wrong here with no sign."""

import functools
import gc
import inspect
import sys
import warnings
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader.pipeline.batches.collate import Padded

_V2, _ALBUMENTATIONS = "torchvision.transforms.v2", "albumentations"
_CONVERSIONS = {"fromarray", "from_numpy", "as_tensor", "tensor", "ToImage", "ToPILImage"}
_DEPTH, _ITEMS = 4, 30  # How far a search goes, so that a large data set costs it nothing.


def warn_if_unseeded(user: Any, who: str) -> None:
    """For a function or a source, as its stage is made."""
    if _uses(user, _ALBUMENTATIONS, unless={"set_random_seed"}):
        warnings.warn(
            f"{who} uses albumentations, whose generators are its own: random transforms will "
            "differ with the workers, and after a resume. Pass seed_globals=True, and before each "
            "call run transform.set_random_seed(random.getrandbits(32)).",
            stacklevel=1,
        )


def may_ignore_arrays(fn: Any) -> bool:
    """Whether `fn` uses a torchvision v2 transform, and shows no sign of converting its input."""
    return _uses(fn, _V2, unless=_CONVERSIONS)


def images_in(sample: Any) -> dict[int, Any]:
    """The arrays of several axes, by identity."""
    return {id(x): x for _, x in trees.leaves(sample) if isinstance(x, np.ndarray) and x.ndim > 1}


def warn_if_ignored(images: dict[int, Any], result: Any, who: str) -> None:
    if images and images.keys() <= images_in(result).keys():
        warnings.warn(
            f"{who} left its images as they were: torchvision's v2 transforms pass NumPy arrays "
            "through. Begin with v2.ToImage() or v2.ToPILImage(), in a v2.Compose.",
            stacklevel=1,
        )


def _uses(user: Any, library: str, unless: set[str]) -> bool:
    if library not in sys.modules:
        return False
    found, level = False, [user]
    for _ in range(_DEPTH):
        below: list[Any] = []
        for each in level:
            names = each.__code__.co_names if isinstance(each, FunctionType) else ()
            if unless.intersection((*names, type(each).__name__)):
                return False
            found |= any(str(base.__module__).startswith(library) for base in type(each).__mro__)
            below += islice(referred_to(each), _ITEMS)
        level = list({id(each): each for each in below}.values())
    return found


def referred_to(user: Any) -> Iterator[Any]:
    """What a function or an object of the user's holds or names, one step deep."""
    if isinstance(user, FunctionType):
        yield from (user.__globals__.get(name) for name in user.__code__.co_names)
        yield from (*(user.__defaults__ or ()), *(user.__kwdefaults__ or {}).values())
        yield from gc.get_referents(*user.__closure__ or ())
    elif isinstance(user, functools.partial):
        yield from (user.func, *user.args, *user.keywords.values())
    elif isinstance(user, MethodType):
        yield from (user.__func__, user.__self__)
    elif not isinstance(user, type | ModuleType):
        yield from (getattr(type(user), name, None) for name in ("__call__", "__getitem__"))
        yield from getattr(user, "__dict__", {}).values()
        if isinstance(user, dict | list | tuple):
            yield from user.values() if isinstance(user, dict) else user


def advice_for(fn: Any, verb: str, value: Any) -> str | None:
    """What may explain a `TypeError` or an `AttributeError` of a map's function."""
    try:
        inspect.signature(fn).bind(*[None] * (1 if verb == "map" else 2))
    except ValueError:  # A builtin may have no signature.
        pass
    except TypeError:
        return "map calls fn(sample), and random_map calls fn(sample, rng). Use the one that fits."
    if type(value) is Padded:
        return "This batch is a Padded(data, valid). Give the map a field=, or unpack it."
    return None
