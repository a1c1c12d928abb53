"""Imports an optional library, or says which extra installs it."""

import importlib
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from functional_loader.errors import MissingExtra


def require(module: str, extra: str, feature: str) -> Any:
    """Returns `module`. `feature` names what the user asked for, as in "sources.Parquet"."""
    try:
        if module in sys.modules:
            return importlib.import_module(module)
        with keeping_interrupts():
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        raise MissingExtra(
            f"{feature} needs {missing}, which is not installed. "
            f'Install it with: pip install "functional-loader[{extra}]"'
        ) from error


@contextmanager
def keeping_interrupts() -> Iterator[None]:
    """Raises a Ctrl-C again at the end of the block if the block has swallowed it.

    Modules built with Cython, such as `numpy.random` and pyarrow's, discard any exception in
    parts of their import. A Ctrl-C that arrives there would be lost, and the program would go on.
    """
    earlier = signal.getsignal(signal.SIGINT)
    if not callable(earlier) or threading.current_thread() is not threading.main_thread():
        yield
        return
    raised: list[BaseException] = []

    def handle(number: int, frame: Any) -> None:
        try:
            earlier(number, frame)
        except BaseException as error:
            raised.append(error)
            raise

    try:
        signal.signal(signal.SIGINT, handle)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handle:  # An import may have installed its own.
            signal.signal(signal.SIGINT, earlier)
    if raised:
        raise raised[0]
