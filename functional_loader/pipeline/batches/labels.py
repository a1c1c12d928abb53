"""The fields that tell a model which tokens to learn, under the names that trainers give them.

Padding, packing and `causal_lm` all need to know these fields, since a label that is padded with a
token, or a mask that is lost, changes the loss without any other sign.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from functional_loader._util.tensors import Array

IGNORED = -100
"""The label that torch's cross-entropy, and so every Hugging Face model, leaves out."""

LOSS_MASKS = ("loss_mask", "assistant_masks", "completion_mask")
"""Each is 1 on the tokens to learn. Hugging Face's chat templates and TRL use the last two."""

LOSS_FIELDS = ("labels", "attention_mask", *LOSS_MASKS)
"""The fields that can keep a token out of the loss."""


def is_labels(path: Any) -> bool:
    """Whether a field holds labels, as `labels` and `chosen_labels` do."""
    return _is_named(path, ("label", "labels", "label_ids"))


def is_mask(path: Any) -> bool:
    """Whether a field holds a flag for each token, which must be 0 on padding."""
    return _is_named(path, ("attention_mask", "token_type_ids", *LOSS_MASKS))


def _is_named(path: Any, names: tuple[str, ...]) -> bool:
    """Whether the field's own name is one of `names`, perhaps after a prefix such as "chosen_"."""
    name = str(path).rpartition(".")[2]
    return any(name == known or name.endswith(f"_{known}") for known in names)


def learnt_tokens(fields: Mapping[Any, Array], shape: tuple[int, ...]) -> Array:
    """For each token, whether all the labels and masks among `fields` let it into the loss."""
    learnt = np.ones(shape, bool)
    for name in LOSS_FIELDS:
        if name in fields and fields[name].shape == shape:
            learnt &= fields[name] != (IGNORED if name == "labels" else 0)
    return learnt
