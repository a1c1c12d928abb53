"""From packed rows to the inputs of a causal language model, with each document kept apart."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from functional_loader._util.tensors import Array, to_numpy
from functional_loader.errors import PipelineError
from functional_loader.pipeline.batches.collate import Padded
from functional_loader.pipeline.batches.labels import (
    IGNORED,
    LOSS_FIELDS,
    LOSS_MASKS,
    learnt_tokens,
)

_KNOWN = ("segment_ids", "positions", "token_type_ids", *LOSS_FIELDS)


class _LeftOut:
    def __repr__(self) -> str:
        return "<left out>"


_LEFT_OUT = _LeftOut()


def causal_lm(
    batch: Any = _LEFT_OUT,
    *,
    shift: bool = False,
    cu_seqlens: bool = False,
    allow_no_labels: bool = False,
) -> Any:
    """A map for packed batches. It gives a causal language model's inputs and what to predict.

    With them, a model has the loss that it would have on each document alone. Called without a
    batch, it returns the map with those options: `.map(fl.causal_lm(shift=True))`.

    Args:
        batch: From `pack` and `batch`. Its tokens are `input_ids` or `tokens`. It may have
            `labels`, and a `loss_mask`, `assistant_masks` or `completion_mask` that is 1 on the
            tokens to learn.
        shift: Give each token's next token as its target, for a loss that you compute yourself.
            Leave it off for Hugging Face models, which shift their labels themselves.
        cu_seqlens: Add the documents' edges in the rows laid end to end, which flash attention
            needs: `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`.
        allow_no_labels: Accept a batch whose labels and masks leave no token to learn. Its mean
            loss is 0 or NaN, so by default it is an error.

    Returns:
        By default, the arguments of a Hugging Face model: `input_ids`, `position_ids` and `labels`
            as int64, and `use_cache=False`, since with a cache a model lets the documents of a row
            attend to each other. Labels are -100 on padding, on each document's first token, and
            outside a mask. With `shift`, arrays only: `input_ids`, `position_ids`, `segment_ids`
            and `targets` as int64, and a boolean `loss_mask`. It is false, and the target is 0, on
            padding, on each document's last token, and where the next token is outside a mask.
            `part_ids` and the fields that `pack` has kept come through as they are.
            A `Padded` batch stays one, and its filler rows have nothing to learn.

    Any other field is an error, so that no mask goes unheeded. Leave such fields out with
    `pack(fields=)`.

    Examples:
        >>> import functional_loader as fl
        >>> packed = fl.source([[5, 6, 7], [8, 9]]).pack(6).batch(1)
        >>> batch, _ = packed.map(fl.causal_lm).step(packed.init())
        >>> batch["position_ids"].tolist(), batch["labels"].tolist()
        ([[0, 1, 2, 0, 1, 0]], [[-100, 6, 7, -100, 9, -100]])
        >>> batch, _ = packed.map(fl.causal_lm(shift=True)).step(packed.init())
        >>> batch["targets"].tolist(), batch["loss_mask"].tolist()
        ([[6, 7, 0, 9, 0, 0]], [[True, True, False, True, False, False]])
    """
    if batch is _LEFT_OUT:
        return partial(
            causal_lm, shift=shift, cu_seqlens=cu_seqlens, allow_no_labels=allow_no_labels
        )
    is_padded = isinstance(batch, Padded)
    rows, others = _packed_rows(batch.data if is_padded else batch)
    # Filler repeats one row of the global batch, which need not have labels.
    only_filler = is_padded and not batch.valid.any()
    learnt = _learnt(rows, allow_no_labels or only_filler)
    if is_padded:
        learnt[~batch.valid] = False

    tokens = rows["input_ids"].astype(np.int64)
    # Widened first, since -100 would wrap around in the unsigned types that tokens are stored in.
    labels = rows.get("labels", tokens).astype(np.int64)
    inputs: dict[str, Any] = {
        "input_ids": tokens,
        "position_ids": rows["positions"].astype(np.int64),
    }
    if shift:
        inputs["segment_ids"] = rows["segment_ids"].astype(np.int64)
        # 0 is in every vocabulary. In JAX, -100 could give a NaN that no mask removes.
        inputs["targets"] = _shifted_left(np.where(learnt, labels, 0))
        inputs["loss_mask"] = _shifted_left(learnt)
    else:
        inputs["labels"] = np.where(learnt, labels, IGNORED)
        inputs["use_cache"] = False
    if cu_seqlens and tokens.ndim > 2:
        raise PipelineError(
            "causal_lm cannot stack cu_seqlens, whose number differs between microbatches. Leave "
            "out microbatches=, and accumulate gradients over steps."
        )
    if cu_seqlens:
        inputs.update(_edges(rows["segment_ids"]))
    for name in others.keys() & inputs.keys():
        raise PipelineError(f"causal_lm makes {name!r} itself. Give your field another name.")
    inputs.update(others)
    return Padded(inputs, batch.valid) if is_padded else inputs


def _learnt(rows: dict[str, Array], allow_no_labels: bool) -> Array:
    """For each token, whether the model is to predict it from the tokens before it."""
    segments = rows["segment_ids"]
    # Nothing precedes a document's first token, so there is nothing to predict it from.
    predicted = (segments != 0) & (rows["positions"] != 0)
    for name in rows.keys() & LOSS_MASKS:
        if not np.isin(rows[name][predicted], (0, 1)).all():
            raise PipelineError(f"causal_lm cannot weigh tokens: {name!r} must hold only 0 and 1.")
    learnt: Array = predicted & learnt_tokens(rows, segments.shape)
    if not allow_no_labels and not learnt.any():
        _refuse_unlabelled(rows, predicted)
    return learnt


def _shifted_left(values: Array) -> Array:
    """Each token gets the next one's value, and the last token of a row gets 0."""
    shifted = np.zeros_like(values)
    shifted[..., :-1] = values[..., 1:]
    return shifted


def _refuse_unlabelled(rows: dict[str, Array], predicted: Array) -> None:
    """Raises for a batch with nothing to learn, if a document is known to end in it.

    A document that reaches the end of its row may go on in the next, where its answer is.
    """
    segments = rows["segment_ids"]
    ends_in_its_row = segments != segments[..., -1:]
    if (predicted & ends_in_its_row).any():
        names = " and ".join(repr(n) for n in ("labels", *LOSS_MASKS) if n in rows)
        raise PipelineError(
            f"causal_lm finds no token to learn in this batch: all are left out by {names}. Check "
            "how that is made; a chat template with no {% generation %} marks gives a mask of "
            "zeros. If only a few documents have no labels, filter them out, or pass "
            "allow_no_labels=True."
        )


def _packed_rows(batch: Any) -> tuple[dict[str, Array], dict[str, Any]]:
    """The fields that it uses, with the tokens as `input_ids`, and those that it lets through.

    An unknown field with a value for each token is refused, since it may be a mask for the loss.
    """
    if not isinstance(batch, Mapping) or not {"segment_ids", "positions"} <= batch.keys():
        raise PipelineError(
            "causal_lm takes packed batches, which have segment_ids and positions. "
            "Write .pack(length).batch(size).map(fl.causal_lm)."
        )
    shape = np.shape(batch["segment_ids"])
    if len(shape) < 2:
        raise PipelineError("causal_lm takes whole batches. Put it downstream of batch.")
    rows, others = {}, {}
    for name, value in batch.items():
        is_by_token = tuple(getattr(value, "shape", ())) == shape
        if is_by_token and name != "part_ids":
            rows[name] = to_numpy(value)
        elif name in LOSS_FIELDS:
            raise PipelineError(f"causal_lm needs {name!r} to be an array of the shape {shape}.")
        else:
            others[name] = value
    tokens = "input_ids" if "input_ids" in rows else "tokens"
    if tokens not in rows or rows.keys() - {tokens, *_KNOWN}:
        raise PipelineError(
            f"causal_lm cannot tell what the fields {sorted(rows.keys() - _KNOWN, key=str)} are. "
            "Call the tokens 'input_ids' and a mask for the loss 'loss_mask', and leave the "
            "others out with pack's fields=, or name them in its keep=."
        )
    if "attention_mask" in rows and not rows["attention_mask"][rows["segment_ids"] != 0].all():
        raise PipelineError(
            "These documents were padded before they were packed: their attention_mask has zeros. "
            "Tokenise them without padding."
        )
    rows["input_ids"] = rows.pop(tokens)
    return rows, others


def _edges(segments: Array) -> dict[str, Any]:
    """Where documents begin in the rows laid end to end, as flash attention's arguments.

    A row's padding counts as a document, so that the edges cover every token.
    """
    begins = np.ones(segments.shape, bool)
    begins[:, 1:] = segments[:, 1:] != segments[:, :-1]
    edges = np.append(np.flatnonzero(begins), segments.size).astype(np.int32)
    longest = int(np.diff(edges).max())
    return {
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
    }
