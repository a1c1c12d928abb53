"""Arrays and columns as sources. A batch of them is one gather per array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader._util.tensors import Array


def stacks(array: Array) -> bool:
    """Whether rows of this array collate into an array. Text and objects become lists."""
    return array.dtype.kind not in "OT" and (array.ndim > 1 or array.dtype.kind not in "US")


class ArrayRows:
    """The rows of an array or a memmap."""

    _is_array = True  # See `Description.is_array`.

    def __init__(self, array: Array) -> None:
        self.array = np.asarray(array)  # Indexing a np.memmap costs more, for the same pages.

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int) -> Any:
        row = self.array[index]
        return row.item() if isinstance(row, np.str_ | np.bytes_) else row

    def __getitems__(self, indices: Sequence[int]) -> Any:
        if not stacks(self.array):
            return [self[index] for index in indices]
        if self.array.flags.c_contiguous and self.array.flags.aligned:
            return self.array.take(indices, axis=0)  # On any other array, take copies all of it.
        return np.ascontiguousarray(self.array[indices])

    def __repr__(self) -> str:
        return f"{self.array.dtype}{list(self.array.shape)}"


class Columns:
    """Equally long sources side by side. It has no indexing: its `Description` reads it."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self.columns = [column for _, column in trees.leaves(tree)]

    def __len__(self) -> int:
        return len(self.columns[0])

    def __repr__(self) -> str:
        return ", ".join(path for path, _ in trees.leaves(self.tree))
