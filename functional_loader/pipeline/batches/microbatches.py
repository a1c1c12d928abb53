"""Gives a collated batch a first axis of microbatches. Arrays are reshaped, and not copied."""

from typing import Any

from functional_loader._util import trees
from functional_loader.errors import PipelineError


def in_microbatches(batch: Any, rows: int, count: int, path: str = "") -> Any:
    """`batch`, with each field's `rows` rows cut into `count` equal shares. Scalars stay."""
    branches = trees.children(batch)
    if branches is not None:
        cut = {
            key: in_microbatches(branch, rows, count, trees.join(path, key))
            for key, branch in branches.items()
        }
        return trees.rebuild(batch, cut)
    width = rows // count
    if isinstance(batch, list):
        if len(batch) == rows:
            return [batch[start : start + width] for start in range(0, rows, width)]
        if all(getattr(item, "ndim", 0) for item in batch):  # torch collates tuples to such a list.
            return list(in_microbatches(tuple(batch), rows, count, path))
    elif not getattr(batch, "ndim", 0):
        return batch
    if len(batch) != rows:
        subject = f"field {path!r}" if path else "the batch"
        raise PipelineError(
            f"batch(microbatches={count}) cannot divide {subject}: collate gave it {len(batch)} "
            f"items for {rows} rows. Return one for each row, or use collate=list and collate each "
            "microbatch in a map downstream."
        )
    return batch.reshape(count, width, *batch.shape[1:])
