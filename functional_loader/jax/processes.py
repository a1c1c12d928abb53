"""What the processes of one run must agree on. Every process calls these at the same point."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from functional_loader._util.hashing import split
from functional_loader.runtime.preemption import Preemption


def should_stop(stop: Preemption) -> bool:
    """Whether any process has been asked to stop. All processes get the same answer.

    Every process must call it at the same steps. With several, it waits for the devices, so
    call it every few steps where steps are short.

    Examples:
        >>> import functional_loader as fl
        >>> with fl.Preemption() as stop:
        ...     should_stop(stop)
        False
    """
    if jax.process_count() == 1:
        return bool(stop.requested)
    return bool(multihost_utils.process_allgather(np.int32(stop.requested)).any())


def same_everywhere(number: int) -> bool:
    """Whether every process holds this 64-bit number."""
    words = np.array(split(number), np.uint32)
    return bool((multihost_utils.process_allgather(words) == words).all())
