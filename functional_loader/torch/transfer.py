"""Turns a loader's batches into tensors, and pins them or moves them to a device.

A tensor shares its array's memory wherever torch can view it, and containers keep their types. On
a device with streams, the next batches are copied while the model works on this one. A tensor is
safe to use on the stream that is current when it is handed over.
"""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from functional_loader._util import trees
from functional_loader._util.callers import warn
from functional_loader._util.tensors import to_tensor
from functional_loader.pipeline import Horizon, Step
from functional_loader.runtime.loader import Loader
from functional_loader.runtime.read_ahead import DEPTH, ReadAhead
from functional_loader.state import State


def moves_itself(node: Any) -> bool:
    """Whether `node` is a container with its own `to` method, like `PackedSequence`."""
    return hasattr(type(node), "to") and not isinstance(node, torch.Tensor | Mapping)


def map_batch(fn: Callable[[Any], Any], node: Any) -> Any:
    """Applies `fn` to each leaf of a batch.

    Unlike `trees.map_leaves`, it enters lists and keeps a collator's own type of mapping.
    """
    if isinstance(node, np.ndarray | torch.Tensor | str | bytes) or moves_itself(node):
        return fn(node)
    if type(node) is list:
        return [map_batch(fn, item) for item in node]
    branches = trees.children(node)
    if branches is None:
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
    dtype = _native(leaf.dtype) if isinstance(leaf, np.ndarray | np.generic) else None
    if dtype is None:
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


class Transfer:
    """Converts and moves each batch when it is asked for: on the CPU, or without streams."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def step(self, loader: Loader, state: State) -> tuple[Any, Step]:
        batch, step = loader._step(state)
        batch = as_tensors(batch)
        return (batch if self._device is None else map_batch(self._move, batch)), step

    def _move(self, leaf: Any) -> Any:
        movable = isinstance(leaf, torch.Tensor) or moves_itself(leaf)
        return leaf.to(self._device) if movable else leaf

    def discard(self) -> None:
        """Forgets the batches that were fetched ahead."""

    def close(self) -> None:
        """Frees the threads and the batches that were fetched ahead."""


class Overlapped(Transfer):
    """Pins the next batches in threads, and copies them on a stream of its own."""

    def __init__(self, device: Any, backend: Any) -> None:
        super().__init__(device)
        self._backend = backend
        self._stream = None if device is None else backend.Stream(device)
        self._threads = ThreadPoolExecutor(DEPTH, "functional_loader-transfer")
        self._ahead: ReadAhead[Future[tuple[Any, Any]]] = ReadAhead()

    def step(self, loader: Loader, state: State) -> tuple[Any, Step]:
        copying, step = self._ahead.take(state, None, partial(self._start, loader), loader._ready)
        batch, copied = copying.result()
        if copied is not None:
            current = self._backend.current_stream(self._device)
            current.wait_event(copied)
            batch = map_batch(partial(self._claim, current), batch)
        return batch, step

    def _start(
        self, loader: Loader, state: State, horizon: Horizon | None
    ) -> tuple[Future[tuple[Any, Any]], Step]:
        index = self._backend.current_device() if self._device is None else self._device.index
        batch, step = loader._step(state, horizon)
        return self._threads.submit(self._copy, index, batch), step

    def _copy(self, index: int, batch: Any) -> tuple[Any, Any]:
        """Returns the batch, and the event that marks the end of its copy, if there is one."""
        self._backend.set_device(index)  # Otherwise pinning would open a context on device 0.
        batch = map_batch(_pin, as_tensors(batch))
        if self._stream is None:
            return batch, None
        # The copies read from pinned memory, which torch keeps until they end. So the loader may
        # reuse its own buffer from here on.
        with self._backend.stream(self._stream):
            batch = map_batch(self._send, batch)
        return batch, self._stream.record_event()

    def _send(self, leaf: Any) -> Any:
        return leaf.to(self._device, non_blocking=True) if isinstance(leaf, torch.Tensor) else leaf

    def _claim(self, current: Any, leaf: Any) -> Any:
        """Makes a leaf safe to use on the stream `current`."""
        if not isinstance(leaf, torch.Tensor):
            # It is moved this late because we cannot call record_stream on the tensors inside it.
            return self._move(leaf)
        # Otherwise the allocator could give its memory to the next copy while the model reads it.
        leaf.record_stream(current)
        return leaf

    def discard(self) -> None:
        self._ahead.clear()

    def close(self) -> None:
        self._ahead.clear()
        self._threads.shutdown()


def _pin(leaf: Any) -> Any:
    return leaf.pin_memory() if hasattr(type(leaf), "pin_memory") else leaf


def _backend(kind: str) -> Any:
    """The module, such as `torch.cuda`, of a usable kind of device that has streams."""
    module: Any = None if kind == "cpu" else getattr(torch, kind, None)
    return module if hasattr(module, "Stream") and module.is_available() else None


def pinning_backend() -> Any:
    """The module of the accelerator that memory can be pinned for, or `None`."""
    return _backend("cuda") or _backend("xpu")


def transfer_for(pin_memory: bool, device: Any) -> Transfer:
    """The transfer for a loader's `pin_memory` and `device` arguments."""
    if device is not None:
        # This raises torch's own error if there is no such device, and gives "cuda" its index.
        device = torch.empty(0, device=device).device
        backend = _backend(device.type)
        if backend:
            return Overlapped(device, backend)
        if device.type == "cpu":
            device = None
    if pin_memory:
        backend = pinning_backend()
        if device is None and backend:
            return Overlapped(None, backend)
        warn("pin_memory=True has no effect: there is no accelerator to pin memory for.")
    return Transfer(device)
