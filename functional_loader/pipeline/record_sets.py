"""The sets of records that `exclude` names.

They are held in arrays, so all lanes and all workers share one copy, and a set of a million records
is made and sent in about a millisecond.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.pipeline.sample import Address

_BITS_IN_A_NUMBER = 64


class RecordSet:
    """Some records of one source: a bit for each record, or sorted numbers if those are smaller.

    Args:
        records: A mask, or numbers from 0 up in any order. The set keeps a copy.
    """

    def __init__(self, records: Array) -> None:
        self._is_sparse = False
        self._data: Array
        if records.dtype != bool:
            stop = int(records.max(initial=-1)) + 1
            self._is_sparse = stop > _BITS_IN_A_NUMBER * len(records)
            if self._is_sparse:
                self._data = np.unique(records).astype(np.int64)
                self._count = len(self._data)
                return
            numbers, records = records, np.zeros(stop, bool)
            records[numbers] = True
        self._count = int(np.count_nonzero(records))
        # The last byte is always 0, and stands for all the records past the end.
        self._data = np.append(np.packbits(records, bitorder="little"), np.uint8(0))

    def __len__(self) -> int:
        return self._count

    def __contains__(self, record: int) -> bool:
        data = self._data
        if self._is_sparse:
            return bool(data.item(min(int(data.searchsorted(record)), len(data) - 1)) == record)
        return bool(data.item(min(record >> 3, len(data) - 1)) >> (record & 7) & 1)

    def numbers(self) -> Array:
        if self._is_sparse:
            return self._data
        return np.flatnonzero(np.unpackbits(self._data, bitorder="little"))

    def holds(self, records: Array) -> Array:
        """For each of these records, whether it is in the set."""
        if self._is_sparse:
            return np.asarray(
                self._data.take(self._data.searchsorted(records), mode="clip") == records
            )
        return np.asarray(self._data.take(records >> 3, mode="clip") >> (records & 7) & 1, bool)


class Excluded:
    """Records of several sources, by the sources' ids. It is false if it holds no record."""

    def __init__(self, sets: Iterable[tuple[Any, RecordSet]] = ()) -> None:
        by_source: dict[int, list[RecordSet]] = {}
        for source, records in sets:
            if records:
                by_source.setdefault(source, []).append(records)
        self.by_source: Mapping[int, Sequence[RecordSet]] = by_source

    def __bool__(self) -> bool:
        return bool(self.by_source)

    def __len__(self) -> int:
        return sum(len(records) for sets in self.by_source.values() for records in sets)

    def __contains__(self, address: Address) -> bool:
        source, record = address
        return any(record in records for records in self.by_source.get(source, ()))

    def isdisjoint(self, addresses: Iterable[Address]) -> bool:
        return not self.by_source or not any(map(self.__contains__, addresses))

    def holds(self, source: int, records: Array) -> Array:
        """For each of these records of one source, whether it is excluded."""
        found = np.zeros(len(records), bool)
        for own in self.by_source.get(source, ()):
            found |= own.holds(records)
        return found


NOTHING = Excluded()
