"""The reference's streams, which give one item at a time and keep the carry."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tests.laws import arithmetic as ar

WHOLE = (0, 1)
FAILED = object()


class Barren(Exception):
    """The pipeline gives nothing."""


@dataclass(frozen=True)
class Item:
    value: object
    records: tuple
    epoch: int
    position: int
    path: tuple = ()
    bucket: tuple | None = None
    """The boundary, the batch size, and how many items the batch has."""


class Site(NamedTuple):
    seed: int
    branch: str
    salt: int
    partition: tuple

    def entry(self, name):
        return f"{self.branch}:{name}" if self.branch else name

    def key(self, epoch):
        return ar.key(self.seed, epoch, self.salt)


@dataclass
class Stream:
    """`draw(carry, epoch, cursor)` gives the next item, or `None` where the epoch ends."""

    partition: tuple = WHOLE
    identities: tuple = ()
    orderings: tuple = ()
    layouts: tuple = ()
    maps: tuple = ()
    length: int | None = None
    endless: bool = False
    window = None
    lanes = 1

    def begin(self, carry):
        pass

    def restart(self, carry):
        pass

    def pin(self, carry):
        pass

    def each(self, fn):
        return replace(self, maps=(*self.maps, fn))

    def mapped(self, item):
        for fn in self.maps:
            item = fn(item)
        return item

    def fingerprint(self):
        data = ar.digest(self.identities)
        order = ar.digest(self.orderings, self.window, self.layouts)
        return (data % (2**26 - 1) + 1) * 2**26 + order % (2**26 - 1) + 1


@dataclass
class Indexed(Stream):
    at: object = None
    """`at(epoch, index, position)`: the item at `index`, which draws as at `position`."""
    edges: tuple | None = None
    compressed: bool = False
    lanes: int = 1

    def draw(self, carry, epoch, cursor):
        index, hosts = self.partition
        return self.at(epoch, cursor, cursor * hosts + index) if cursor < self.length else None

    def each(self, fn):
        return replace(self, at=lambda *place: fn(self.at(*place)))

    def reordered(self, length, pick, edges=None):
        def at(epoch, index, position):
            return self.at(epoch, pick(epoch, index), position)

        return replace(self, at=at, length=length, edges=edges)


@dataclass
class Mix(Stream):
    site: Site = None
    parts: dict = None
    schedule: dict = None

    def begin(self, carry):
        carry[self.site.entry("mix")] = [0]
        for branch, part in self.parts.items():
            carry[branch] = [part.fingerprint(), 0, 0, 0]
            part.begin(carry)

    def _shares(self, drawn):
        return self.schedule[max(start for start in self.schedule if start <= drawn)]

    def pin(self, carry):
        (drawn,) = carry[self.site.entry("mix")]
        for (branch, part), share in zip(self.parts.items(), self._shares(drawn), strict=True):
            carry[branch] = [*carry[branch][:3], share]
            part.pin(carry)
        return min((start - drawn for start in self.schedule if start > drawn), default=None)

    def draw(self, carry, epoch, cursor):
        if cursor == self.length:
            return None
        (drawn,) = carry[name := self.site.entry("mix")]
        carry[name] = [drawn + 1]
        owner = ar.owner(ar.key(self.site.seed, self.site.salt), self._shares(drawn), drawn)
        branch, part = list(self.parts.items())[owner]
        digest, own_epoch, own_cursor, share = carry[branch]
        while (item := part.draw(carry, own_epoch, own_cursor)) is None:
            if not own_cursor:
                raise Barren
            part.restart(carry)
            own_epoch, own_cursor = own_epoch + 1, 0
        place = [own_epoch + 1, 0] if own_cursor + 1 == part.length else [own_epoch, own_cursor + 1]
        carry[branch] = [digest, *place, share]
        return self.mapped(Item(item.value, item.records, epoch, cursor))


@dataclass
class Windows(Stream):
    site: Site = None
    steps: tuple = ()
    asked: int | None = None
    default: int = 0
    own: tuple = WHOLE

    def __post_init__(self):
        self.known = {}

    @property
    def window(self):
        return self.asked or self.default or 256

    def through(self, step, asked, default):
        steps = (*self.steps, lambda items: list(map(self.mapped, items)), step)
        asked, default = asked or self.asked, max(default, self.default)
        return replace(self, steps=steps, maps=(), asked=asked, default=default)

    def begin(self, carry):
        self.restart(carry)

    def _is_own(self, item):
        return item.position % self.own[1] == self.own[0]

    def draw(self, carry, epoch, cursor):
        for _ in range(200):
            (offset,) = carry[name := self.site.entry("offset")]
            if not self.open(carry, epoch, offset):
                return None
            place = epoch, repr(self.place(carry))
            if place not in self.known:
                items, after = self.read(carry, epoch)
                items = list(filter(self._is_own, items))
                for step in self.steps:
                    items = step(items)
                self.known[place] = items, after
            outputs, after = self.known[place]
            carry[name] = [offset + 1]
            if offset + 1 >= len(outputs):
                carry.update({name: [0], **after})
            if outputs:
                return self.mapped(outputs[offset])
        raise Barren


@dataclass
class Cut(Windows):
    above: Stream = None

    def begin(self, carry):
        self.restart(carry)
        self.above.begin(carry)

    def restart(self, carry):
        carry.update({self.site.entry("offset"): [0], self.site.entry("window"): [0, 0]})

    def open(self, carry, epoch, offset):
        start, _ = carry[name := self.site.entry("window")]
        if start == self.above.length:
            return False
        if not offset:
            stops = [(start // self.window + 1) * self.window, self.above.length]
            stops.append((lasting := self.above.pin(carry)) and start + lasting)
            carry[name] = [start, min(stop for stop in stops if stop)]
        return True

    def place(self, carry):
        names = {self.site.entry("window"): None}
        self.above.begin(names)
        return {name: carry[name] for name in names}

    def read(self, carry, epoch):
        after = self.place(carry)
        start, stop = after[name := self.site.entry("window")]
        after[name] = [stop, stop]
        return [self.above.draw(after, epoch, cursor) for cursor in range(start, stop)], after


@dataclass
class Read(Windows):
    parts: list = None
    reader: object = None
    slots: int = 1
    shuffles: tuple = ()

    def restart(self, carry):
        carry[self.site.entry("offset")] = [0]
        carry[self.site.entry("stream")] = [0] * (3 + 2 * self.slots)

    def place(self, carry):
        return carry[self.site.entry("stream")]

    def _is_over(self, opened, slots):
        return opened == len(self.parts) and not any(slots)

    def open(self, carry, epoch, offset):
        _, _, opened, *slots = self.place(carry)
        return not self._is_over(opened, slots)

    def _shuffled(self, values, epoch, *words):
        indices = range(len(values))
        for site in self.shuffles:
            key = ar.fold(site.key(epoch), *words)
            indices = [ar.permute(key, len(values), index) for index in indices]
        return [values[index] for index in indices]

    def read(self, carry, epoch):
        number, turn, opened, *slots = self.place(carry)
        parts, found = self._shuffled(self.parts, epoch), []
        while len(found) < self.window and not self._is_over(opened, slots):
            ordinal, given = slots[2 * turn : 2 * turn + 2]
            if not ordinal and opened < len(parts):
                ordinal = opened = opened + 1
            if ordinal:
                samples = list(self.reader(parts[ordinal - 1]))
                if given == len(samples):
                    slots[2 * turn : 2 * turn + 2] = 0, 0
                    continue
                found.append((samples[given], (given,)))
                slots[2 * turn : 2 * turn + 2] = ordinal, given + 1
            turn = (turn + 1) % self.slots
        found = self._shuffled(found, epoch, *ar.words(number))
        items = [Item(*pair, epoch, number * self.window + n) for n, pair in enumerate(found)]
        return items, {self.site.entry("stream"): [number + 1, turn, opened, *slots]}
