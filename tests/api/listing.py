"""Lists the public names with their signatures. `python -m tests.api.listing` prints them."""

import dataclasses
import importlib
import inspect
from functools import cached_property

MODULES = ["", ".sources", ".images", ".video", ".audio", ".jax", ".torch", ".tools"]
MODULES += [".lightning", ".transformers", ".trl", ".accelerate"]
SPECIAL = ["__call__", "__enter__", "__getitem__", "__getitems__", "__len__"]


def signature(function):
    """Without annotations, which each Python prints in its own way."""
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(inspect.Signature([each for each in bare if not each.name.startswith("_")]))


def is_ours(kind):
    return kind.__module__.startswith("functional_loader")


def members(kind):
    own = {
        name: value
        for base in kind.__mro__[::-1]
        if is_ours(base)
        for name, value in vars(base).items()
    }
    fields = (
        [field.name for field in dataclasses.fields(kind)] if "__dataclass_fields__" in own else []
    )
    for name in sorted({*own, *fields}):
        if name.startswith("_") and name not in SPECIAL:
            continue
        is_method = name not in fields and not isinstance(own[name], property | cached_property)
        value = getattr(kind, name, None)
        yield name + (signature(value) if is_method and inspect.isroutine(value) else "")


def lines():
    for suffix in MODULES:
        module = importlib.import_module(f"functional_loader{suffix}")
        for name in sorted(module.__all__):
            path, value = f"fl{suffix}.{name}", getattr(module, name)
            if isinstance(value, type) and issubclass(value, Exception):
                yield f"{path} < {value.__base__.__name__}"
            else:
                yield path + ("" if getattr(value, "_is_protocol", False) else signature(value))
            if isinstance(value, type):
                yield from (f"{path}.{member}" for member in members(value))


if __name__ == "__main__":
    print("\n".join(lines()))
