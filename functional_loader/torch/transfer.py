"""Hands batches over as tensors, pinned or on a device, with the next copies already under way.

A tensor is safe to use on the stream that is current when it is handed over. Whatever goes wrong
with a batch that was fetched early is raised when that batch is asked for, or never.
"""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util import trees
from functional_loader._util.tensors import to_tensor
from functional_loader.pipeline.program import Step
from functional_loader.runtime.loader import Loader
from functional_loader.state import State
from functional_loader.torch.library import torch

# JOINED: A batch's arrays as tensors on the same memory, inside containers that keep their types.


def moves_itself(node: Any) -> bool:
    """Whether `node` knows best which of its tensors belong on a device, like `PackedSequence`."""
    return hasattr(type(node), "to") and not isinstance(node, torch.Tensor | Mapping)


def map_batch(fn: Callable[[Any], Any], node: Any) -> Any:
    """Unlike `trees.map_leaves`, enters lists and keeps a collator's own kind of mapping."""
    if isinstance(node, np.ndarray | torch.Tensor | str | bytes) or moves_itself(node):
        return fn(node)
    if type(node) is list:
        return [map_batch(fn, item) for item in node]
    if (branches := trees.children(node)) is None:
        return fn(node)
    mapped = {key: map_batch(fn, branch) for key, branch in branches.items()}
    if all(mapped[key] is branch for key, branch in branches.items()):
        return node
    if type(node) is dict or not isinstance(node, MutableMapping):
        return trees.rebuild(node, mapped)
    other = copy.copy(node)
    for key, branch in mapped.items():
        other[key] = branch
    return other


def as_tensors(batch: Any) -> Any:
    return map_batch(_as_tensor, batch)


def _as_tensor(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray | np.generic) or (dtype := _native(leaf.dtype)) is None:
        return leaf
    array = np.asarray(leaf)
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or array.dtype != dtype or not (array.flags.writeable and array.flags.aligned):
        array = np.array(array, dtype, order="C")
    return to_tensor(array.view(dtype))


@cache
def _native(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """The form of `dtype` that torch reads, or `None` for text, dates and the like."""
    if not isinstance(getattr(torch, dtype.name, None), torch.dtype):
        return None
    if dtype.name.startswith(("bfloat", "float8")):
        return dtype
    return np.dtype(dtype.name) if dtype.kind in "biufc" else None


# Pinning is a copy, which for a large batch can take longer than the model's step. With a thread
# for each of two batches, it has the time of two steps.
_AHEAD = 2


class _Begun(NamedTuple):
    """A batch on its way. `done` gives it with the event of its copy, or raises."""

    state: State
    step: Step | None
    done: Future[tuple[Any, Any]]


class Transfer:
    """For where nothing can overlap: the CPU, and devices without streams."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def step(self, loader: Loader, state: State) -> tuple[Any, Step]:
        batch, step = loader._step(state)
        batch = as_tensors(batch)
        return (batch if self._device is None else map_batch(self._move, batch)), step

    def _move(self, leaf: Any) -> Any:
        movable = isinstance(leaf, torch.Tensor) or moves_itself(leaf)
        return leaf.to(self._device) if movable else leaf

    def close(self) -> None:
        pass


class Overlapped(Transfer):
    """Threads pin each batch, and copy it on a stream apart from the model's."""

    def __init__(self, device: Any, backend: Any) -> None:
        super().__init__(device)
        self._backend = backend
        self._stream = None if device is None else backend.Stream(device)
        self._threads = ThreadPoolExecutor(_AHEAD, "functional_loader-transfer")
        self._ahead: deque[_Begun] = deque()

    def step(self, loader: Loader, state: State) -> tuple[Any, Step]:
        if self._ahead and self._ahead[0].state != state:
            self._ahead.clear()
        begun = self._ahead.popleft() if self._ahead else self._begin(loader, state)
        self._run_ahead(loader, begun)
        batch, copied = begun.done.result()
        assert begun.step is not None
        if copied is not None:
            current = self._backend.current_stream(self._device)
            current.wait_event(copied)
            batch = map_batch(partial(self._claim, current), batch)
        return batch, begun.step

    def _run_ahead(self, loader: Loader, taken: _Begun) -> None:
        while len(self._ahead) < _AHEAD and (last := (self._ahead or [taken])[-1].step):
            try:
                if not loader._ready(last.after):
                    return
                self._ahead.append(self._begin(loader, last.after))
            except Exception as error:
                self._ahead.append(_Begun(last.after, None, Future()))
                self._ahead[-1].done.set_exception(error)

    def _begin(self, loader: Loader, state: State) -> _Begun:
        index = self._backend.current_device() if self._device is None else self._device.index
        batch, step = loader._step(state)
        return _Begun(state, step, self._threads.submit(self._copy, index, batch))

    def _copy(self, index: int, batch: Any) -> tuple[Any, Any]:
        self._backend.set_device(index)  # Or pinning would open a context on device 0.
        batch = map_batch(_pin, as_tensors(batch))
        if self._stream is None:
            return batch, None
        # The copies read pinned memory, which torch keeps until they end. The loader's is free.
        with self._backend.stream(self._stream):
            batch = map_batch(self._send, batch)
        return batch, self._stream.record_event()

    def _send(self, leaf: Any) -> Any:
        return leaf.to(self._device, non_blocking=True) if isinstance(leaf, torch.Tensor) else leaf

    def _claim(self, current: Any, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return self._move(leaf)  # Only now, since its tensors are out of record_stream's reach.
        leaf.record_stream(current)  # Or its memory could go to the next copy while still in use.
        return leaf

    def close(self) -> None:
        self._ahead.clear()
        self._threads.shutdown()


def _pin(leaf: Any) -> Any:
    return leaf.pin_memory() if hasattr(type(leaf), "pin_memory") else leaf


def _backend(kind: str) -> Any:
    """The module, such as `torch.cuda`, of a usable kind of device that has streams."""
    module: Any = None if kind == "cpu" else getattr(torch, kind, None)
    return module if hasattr(module, "Stream") and module.is_available() else None


def transfer_for(pin_memory: bool, device: Any) -> Transfer:
    if device is not None:
        # Fails now, as torch does, if there is no such device; and gives "cuda" its index.
        device = torch.empty(0, device=device).device
        if backend := _backend(device.type):
            return Overlapped(device, backend)
        if device.type == "cpu":
            device = None
    if pin_memory:
        if device is None and (backend := _backend("cuda") or _backend("xpu")):
            return Overlapped(None, backend)
        message = "pin_memory=True has no effect: there is no accelerator to pin memory for."
        warnings.warn(message, stacklevel=3)
    return Transfer(device)
