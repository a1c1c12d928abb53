"""Turns a job scheduler's signal into a flag that a training loop can check."""

import signal
import threading
from collections.abc import Iterable
from typing import Any, Self

from functional_loader.errors import LoaderError

_USUAL = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))


class Preemption:
    """While it is entered, the signals set `requested`, so that a loop can save and then stop.

    On exit the earlier handlers return.

    Args:
        signals: By default SIGTERM and SIGUSR1.

    Attributes:
        requested: Whether one of the signals has arrived.

    Examples:
        >>> with Preemption() as stop:
        ...     signal.raise_signal(signal.SIGTERM)
        ...     stop.requested
        True
    """

    def __init__(self, signals: Iterable[int] | int | None = None) -> None:
        given = _USUAL if signals is None else [signals] if isinstance(signals, int) else signals
        self._signals = tuple(dict.fromkeys(given))
        self._earlier: list[dict[int, Any]] = []
        self.requested = False

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            raise LoaderError("Only the main thread can handle signals. Enter Preemption there.")
        self._earlier.append(earlier := {})
        for number in self._signals:
            try:
                earlier[number] = signal.signal(number, self._note)
            except (OSError, TypeError, ValueError) as error:
                self.__exit__()
                raise LoaderError(f"Preemption cannot handle {number!r}: {error}") from None
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier.pop().items():
            # None stands for a handler that C code installed, which Python cannot put back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: object) -> None:
        self.requested = True

    def __repr__(self) -> str:
        return f"Preemption(requested={self.requested})"
