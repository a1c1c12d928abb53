"""docs/formats.md as a slow interpreter: one sample at a time, and with none of the package.

`Run(recipe, seed)` gives each step's rows, their records, and the stored form of each state.
"""

from itertools import count
from typing import NamedTuple

from tests.laws.stages import interpret
from tests.laws.streams import Barren


class Step(NamedTuple):
    items: list
    valid: list | None
    after: dict


class Run:
    def __init__(self, recipe, seed):
        self._stream, self._seed = interpret(recipe, seed), seed
        self._epoch, self._cursor, self._carry = 0, 0, {}
        self._stream.begin(self._carry)
        self._size, self._remainder = 1, "keep"
        if (last := recipe.calls[-1]).verb == "batch":
            self._size, self._remainder = (*last.args, "keep")[:2]

    def state(self):
        return {
            "format": 1,
            "seed": self._seed,
            "epoch": self._epoch,
            "cursor": self._cursor,
            "carry": dict(self._carry),
            "fingerprint": self._stream.fingerprint(),
        }

    def _take(self, carry, wanted):
        items = []
        while len(items) < wanted:
            if not (item := self._stream.draw(carry, self._epoch, self._cursor + len(items))):
                break
            items.append(item)
        return items

    def _advance(self, wanted):
        places = count(self._cursor)
        items = self._take(self._carry, wanted)
        self._cursor += len(items)
        return list(zip(places, items, strict=False))

    def _end_epoch_without(self, least):
        stream, ahead = self._stream, dict(self._carry)
        if stream.endless:
            return
        if stream.length is None:
            left = len(self._take(ahead, least))
        else:
            left = stream.length - self._cursor
        if left < least:
            stream.restart(ahead)
            self._epoch, self._cursor, self._carry = self._epoch + 1, 0, ahead

    def step(self):
        size, remainder = self._size, self._remainder
        least = size if remainder == "drop" else 1
        rows = self._advance(size)
        if len(rows) < least:
            raise Barren
        if bucket := rows[0][1].bucket:
            rows += self._advance(bucket[2] - 1)
            size, remainder = bucket[1], "pad"
        self._end_epoch_without(least)
        while remainder == "wrap" and len(rows) < size:
            if not (more := self._advance(size - len(rows))):
                raise Barren
            rows += more
            self._end_epoch_without(least)
        while remainder == "pad" and len(rows) < size:
            rows.append((rows[-1][0] + 1, None))
        items = [item for _, item in sorted(rows, key=lambda row: row[0] % self._stream.lanes)]
        first = next(item for item in items if item)
        valid = [item is not None for item in items] if remainder == "pad" else None
        return Step([item or first for item in items], valid, self.state())
