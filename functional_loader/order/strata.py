"""Splits that give every part the same shares of the classes."""

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.order.arithmetic import NUMPY
from functional_loader.order.orders import Dealt, InPlace


def stratified(classes: Array, edges: list[int], salt: int) -> list[Array]:
    """The records of each part, in the order in which a plain split deals them.

    With the records sorted by class, a part takes its number of those that are left at even
    steps. So its size is exact, and it has its share of each class to within a record or so.
    """
    count = len(classes)
    dealt = Dealt(InPlace(count), salt, 0, count).pick((0, 0), np.arange(count), NUMPY)
    left, parts = np.argsort(classes[dealt], kind="stable"), []
    for size in np.diff(edges).tolist():
        steps = (2 * np.arange(size) + 1) * len(left) // (2 * max(size, 1))
        parts.append(dealt[np.sort(left[steps])])
        left = np.delete(left, steps)
    return parts
