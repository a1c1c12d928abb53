"""Makes the states that Lightning saves and loads exact.

Lightning never asks for the batch after an epoch's last, fetches one ahead from a loader without a
`len`, and withholds a loader's state when it resumes from an epoch's end. It tells a loader none of
this, so its loop is looked for among the callers. Every use of its private parts is in this module.
"""

import sys
import traceback
from typing import Any

from functional_loader.torch.dropin.state import History, Place

_MODULES = "lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"


def _calling_loop(method: str) -> Any:
    """Lightning's fit loop, if this method of it has called us."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == method and frame.f_globals.get("__name__") in _MODULES:
            return frame.f_locals["self"]
    return None


def trained(history: History) -> Place | None:
    """The place after the last batch that the caller has used."""
    place, loop = history.place, _calling_loop("on_save_checkpoint")
    if place is None or loop is None:
        return place
    if loop.epoch_loop._num_ready_batches_reached():
        return place._replace(finished=True)
    return history.previous if getattr(loop._data_fetcher, "batches", None) else place


def withheld_state(loader: Any) -> Any:
    """The loader's state in a checkpoint from which Lightning is about to begin a new epoch."""
    loop = _calling_loop("setup_data")
    states = getattr(loop, "_combined_loader_states_to_load", None)  # Older ones save no loader.
    if not states:
        return None
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
    # It keeps them for good, and would offer them again to each loader that it reloads.
    is_first = loop._last_train_dl_reload_epoch < 0
    if not is_first or len(states) != len(stateful):
        return None
    return next((s for each, s in zip(stateful, states, strict=True) if each is loader), None)
