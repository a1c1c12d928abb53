"""Seeds the global generators around one call, for existing code that draws from them."""

import random
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def with_seeded_globals(data: bytes, call: Callable[[], T]) -> T:
    """`call()`, with the global generators of `random`, NumPy and torch seeded and put back."""
    saved = _states()
    with _Torch(int.from_bytes(data[16:24], "little")):
        try:
            random.seed(int.from_bytes(data[:8], "little"))
            np.random.seed(np.frombuffer(data[8:16], "<u4"))
            return call()
        finally:
            _restore(saved)


def _states() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _restore(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


class _Torch:
    """Seeds torch now or, since collators often import it as they run, when its import ends."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generator: Any = None

    def __enter__(self) -> None:
        self._begin()
        if self._generator is None:
            sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        if self._generator is not None:
            self._generator.set_state(self._saved)

    def _begin(self) -> None:
        self._generator = getattr(sys.modules.get("torch"), "default_generator", None)
        if self._generator is not None:
            self._saved = self._generator.get_state()
            self._generator.manual_seed(self._seed)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Torch))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_seed(module: Any) -> None:
            del loader.exec_module
            states = _states()  # The import's own draws must not shift the call's.
            execute(module)
            _restore(states)
            if self in sys.meta_path:
                self._begin()

        loader.exec_module = execute_and_seed
        return spec
