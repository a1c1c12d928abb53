"""Tests whether a model keeps the documents of a packed row apart.

Many models accept `position_ids` or `segment_ids` and still let a document see the ones before it:
recurrent and hybrid models, models with ALiBi, and all models in older releases of transformers.
Nothing fails, so the only way to know is to change one document and watch the next.
"""

from collections.abc import Mapping
from typing import Any

import torch

from functional_loader.errors import PipelineError

# Two rows of three documents. The outer documents swap places, so the middle one gets another
# predecessor. Both rows hold the same tokens, so each expert of a mixture gets as many tokens from
# either and its rounding errors stay the same.
_ROWS = ([3, 4, 5, 3, 5, 2, 7, 4, 6, 7, 2, 6], [6, 7, 2, 6, 5, 2, 7, 4, 3, 4, 5, 3])
_DOCUMENT_LENGTH = 4
_MIDDLE = slice(_DOCUMENT_LENGTH, 2 * _DOCUMENT_LENGTH)


def check_packing(model: torch.nn.Module, batch: Mapping[str, Any] | None = None) -> None:
    """Raises if `model` would let the documents of a packed row see each other.

    Call it once before training. It runs the model three times on 12 tokens, without gradients or
    dropout, and changes neither the model nor the random generators. If the model is sharded, every
    rank must call it. Our `Trainer` calls it by itself.

    Args:
        model: It is called as `model(**batch)`, without labels, and returns a tensor with a value
            for each token, or a tuple or dict that begins with one.
        batch: One of your batches, with `input_ids`. The probe marks its documents with the same
            fields. By default, those that `fl.causal_lm` gives.

    Raises:
        PipelineError: A document's outputs depend on the document before it.
    """
    if batch is None:
        batch = {"input_ids": torch.zeros(2, 1), "position_ids": None, "use_cache": False}
    check_flash_attention(model, batch)
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        # Some models draw a number for layer drop even in evaluation.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            first = _middle_outputs(model, batch, _ROWS[0])
            repeated = _middle_outputs(model, batch, _ROWS[0])
            swapped = _middle_outputs(model, batch, _ROWS[1])
    finally:
        for module, training in modes.items():
            module.training = training

    noise = (repeated - first).abs().max()
    # Without a leak both calls do the same arithmetic, so even in 16 bits the margin can be tiny.
    rounding = 1e-5 * first.abs().max()
    if (swapped - first).abs().max() <= 4 * noise + rounding:
        return
    if "position_ids" not in batch:
        advice = "Add .map(fl.causal_lm) after batch, which gives a Hugging Face model its inputs."
    elif "attention_mask" in batch or batch.get("use_cache") is not False:
        advice = "Pass the fields of fl.causal_lm: use_cache=False, and no attention_mask."
    else:
        advice = (
            "This model cannot keep them apart, or needs a newer release of its library. Give each "
            "document its own row, with bucket or fl.PadToLongest in place of pack."
        )
    raise PipelineError(
        f"In {type(model).__name__}, the documents of a packed row see each other: changing one "
        f"changed the outputs of the next. {advice}"
    )


def check_flash_attention(model: Any, batch: Mapping[str, Any]) -> None:
    """Flash attention finds the documents from `position_ids` only in a batch of one row."""
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None) or ""
    if "flash" not in attention or "cu_seq_lens_q" in batch or "attention_mask" in batch:
        return
    if "position_ids" in batch and len(batch["input_ids"]) > 1:
        raise PipelineError(
            f"With {attention}, the documents of these packed rows would attend to each other. "
            "Use .map(fl.causal_lm(cu_seqlens=True))."
        )


def marks_documents(batch: Any) -> bool:
    """Whether `batch` has tokens, and a field that can mark several documents in a row."""
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        return False
    marks = batch.get("segment_ids", batch.get("position_ids"))
    return isinstance(marks, torch.Tensor) and marks.ndim == 2


def is_packed(batch: Any) -> bool:
    """Whether any row of `batch` holds more than one document."""
    if not marks_documents(batch):
        return False
    if "segment_ids" in batch:
        return bool((batch["segment_ids"] > 1).any())
    # Padding has the position 0, so count the documents by their second tokens.
    positions = batch["position_ids"]
    second_tokens = (positions[:, :-1] == 0) & (positions[:, 1:] == 1)
    return bool((second_tokens.sum(1) > 1).any())


def _middle_outputs(model: Any, batch: Mapping[str, Any], tokens: list[int]) -> Any:
    device = torch.as_tensor(batch["input_ids"]).device
    if device.type == "cpu":
        device = next(model.parameters()).device
    outputs = model(**_inputs_like(batch, torch.tensor(tokens, device=device)))
    if isinstance(outputs, Mapping):
        outputs = [value for value in outputs.values() if getattr(value, "ndim", 0) > 1]
    if not isinstance(outputs, torch.Tensor):
        outputs = outputs[0]
    return outputs[:, _MIDDLE].to(torch.float32, copy=True)


def _inputs_like(batch: Mapping[str, Any], tokens: Any) -> dict[str, Any]:
    """The probe's inputs, which mark their documents with the fields that `batch` has."""
    rows = min(len(batch["input_ids"]), 2)  # Some kernels treat a single row differently.
    places = torch.arange(len(tokens), device=tokens.device).repeat(rows, 1)
    positions, segments = places % _DOCUMENT_LENGTH, places // _DOCUMENT_LENGTH + 1
    edges = torch.arange(0, places.numel() + 1, _DOCUMENT_LENGTH, device=tokens.device).int()
    fields = {
        "input_ids": tokens.repeat(rows, 1),
        "position_ids": positions,
        "positions": positions,
        "segment_ids": segments,
        "seq_idx": (segments - 1).int(),
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": _DOCUMENT_LENGTH,
        "max_length_k": _DOCUMENT_LENGTH,
        "use_cache": batch.get("use_cache"),
    }
    if "attention_mask" in batch:
        fields["attention_mask"] = _mask_like(torch.as_tensor(batch["attention_mask"]), segments)
    return {name: value for name, value in fields.items() if name in batch}


def _mask_like(mask: Any, segments: Any) -> Any:
    """An attention mask of the user's kind: for padding, of document numbers, or of token pairs."""
    if mask.ndim == 2:
        return segments if mask.max() > 1 else torch.ones_like(segments)
    allowed = (segments[:, :, None] == segments[:, None, :]).tril()
    if mask.ndim == 4:
        allowed = allowed[:, None]
    if mask.is_floating_point() and mask.min() < 0:  # It is added to the attention scores.
        return (~allowed).to(mask.dtype) * torch.finfo(mask.dtype).min
    return allowed.to(mask.dtype)
