"""docs/formats.md as a slow interpreter: one sample at a time, and with none of the package.

`stages.run(recipe, seed)` gives each step's rows, their records, and the stored form of each state.
"""

from dataclasses import dataclass
from itertools import count
from math import gcd
from typing import NamedTuple

import numpy as np

from tests.laws import arithmetic as ar
from tests.laws.streams import Barren, Item, Lanes, Stream


class Step(NamedTuple):
    items: list
    valid: list | None
    after: dict
    microbatches: int = 1


class Steps:
    """Cuts a stream into steps, from a place and a carry that it moves on."""

    def __init__(self, stream, seed, carry, epoch=0, cursor=0):
        self._stream, self._seed, self._carry = stream, seed, carry
        self._epoch, self._cursor, (self._size, self._remainder) = epoch, cursor, stream.batch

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
        """The items, and the cursor after them."""
        items, cursor = [], self._cursor
        while len(items) < wanted:
            if not (item := self._stream.draw(carry, self._epoch, cursor)):
                break
            cursor += 1
            if not self._stream.skipped or self._stream.skipped.isdisjoint(item.records):
                items.append(item)
            elif cursor > self._cursor + 500:
                raise Barren
        return items, cursor

    def _advance(self, wanted):
        places = count(self._cursor)
        items, self._cursor = self._take(self._carry, wanted)
        return list(zip(places, items, strict=False))

    def _end_epoch_without(self, least):
        stream, ahead = self._stream, dict(self._carry)
        if stream.endless:
            return
        if stream.length is None or stream.skipped:
            left = len(self._take(ahead, least)[0])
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
            rows = list(enumerate(rows[0][1].members)) or rows
            remainder, size, _ = bucket
        self._end_epoch_without(least)
        while remainder == "wrap" and len(rows) < size:
            if not (more := self._advance(size - len(rows))):
                raise Barren
            rows += more
            self._end_epoch_without(least)
        while remainder == "pad" and len(rows) < size:
            rows.append((rows[-1][0] + 1, None))
        if isinstance(inner := rows[0][1].value, Step) and not self._stream.batched:
            return inner._replace(after=self.state())
        items = [item for _, item in sorted(rows, key=lambda row: row[0] % self._stream.lanes)]
        first = next(item for item in items if item)
        items = self._arranged(items)
        valid = [item is not None for item in items] if remainder == "pad" else None
        return Step(
            [item or first for item in items], valid, self.state(), self._stream.microbatches
        )

    def _arranged(self, items):
        """The items, which are sorted by lane, balanced and in microbatches. Filler is None."""
        stream = self._stream

        def cost(item):
            return float(stream.balance(np.array(item.measures))) if item else 0.0

        def runs(rows, count):
            return [rows[n * len(rows) // count :][: len(rows) // count] for n in range(count)]

        count = len(stream.parts) if isinstance(stream, Lanes) else stream.lanes
        lanes = runs(items, gcd(len(items), count))
        if stream.balance:
            lanes = [ar.balanced(lane, cost, stream.microbatches) for lane in lanes]
        cut = [runs(lane, stream.microbatches) for lane in lanes]
        return [item for n in range(stream.microbatches) for lane in cut for item in lane[n]]


@dataclass
class WholeBatches(Stream):
    """A stream whose items are the steps of another. In a mix it cycles, and has no epochs."""

    above: Stream = None
    name: str = ""
    cycles: bool = False
    gives_batches = True

    @property
    def window(self):
        return self.above.window

    def begin(self, carry):
        carry[self.name] = [0, 0]
        self.above.begin(carry)

    def draw(self, carry, epoch, cursor):
        if not self.cycles and carry[self.name][0] > epoch and cursor:
            return None
        if not self.cycles and carry[self.name][0] < epoch:
            self.above.restart(carry)
            carry[self.name] = [epoch, 0]
        step = Steps(self.above, 0, dict(carry), *carry[self.name]).step()
        carry.update(
            {**step.after["carry"], self.name: [step.after["epoch"], step.after["cursor"]]}
        )
        valid = step.valid or [True] * len(step.items)
        records = [item.records for item, counts in zip(step.items, valid, strict=True) if counts]
        return Item(step, sum(records, ()), epoch, cursor)
