"""The reference's streams, which give one item at a time and keep the carry."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import takewhile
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
    runs: tuple = field(default=(), kw_only=True)
    """For a packed row: the position of each token's document."""
    bucket: tuple | None = None
    """The remainder, the batch size, and how many items the batch has."""
    members: tuple = ()
    """The items of a whole batch, where the cursor counts that as one."""
    stated: object = None
    """Its record's entry in an array that stands for a measure or a key."""
    measures: tuple = ()
    """What `balance=` is told of it."""


class Site(NamedTuple):
    seed: int
    branch: str
    salt: int
    partition: tuple
    lane: tuple | None = None
    calls: tuple = ()
    choices: dict | None = None

    def chosen(self, kind, branch=None):
        branch = self.branch if branch is None else branch
        return (self.choices or {}).get(f"={branch}:{kind}" if branch else f"={kind}", [None])[0]

    @property
    def scope(self):
        return f"@{self.lane[0]}{self.branch}" if self.lane else self.branch

    def entry(self, name):
        return f"{self.scope}:{name}" if self.scope else name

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
    batch: tuple = (1, "keep")
    batched: bool = False
    microbatches: int = 1
    balance: object = None
    lanes: int = 1
    branch: str = ""
    skipped: frozenset = frozenset()
    window = None
    width = 0

    @property
    def gives_batches(self):
        return self.batched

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
    lane: tuple | None = None
    shuffled: bool = False
    scatters: bool = False
    """Whether the last shuffle or sample was not by blocks."""
    record: object = None
    """`record(epoch, index)`: its number among all the `size` records of the sources above."""
    substitutes: tuple = ()
    """For each "replace" above: the records that it may draw, and its first record's number."""
    size: int = 0
    storage: tuple | None = None
    """The edges of those records' blocks."""

    def draw(self, carry, epoch, cursor):
        index, hosts = self.lane or self.partition
        return self.at(epoch, cursor, cursor * hosts + index) if cursor < self.length else None

    def each(self, fn):
        return replace(self, at=lambda *place: fn(self.at(*place)))

    def reordered(self, length, pick, edges=None):
        def at(epoch, index, position):
            return self.at(epoch, pick(epoch, index), position)

        def record(epoch, index):
            return self.record(epoch, pick(epoch, index))

        return replace(self, at=at, record=record, length=length, edges=edges, shuffled=False)


def _draw_from(part, branch, carry):
    digest, epoch, cursor, share = carry[branch]
    empty = 0
    while (item := part.draw(carry, epoch, cursor)) is None:
        if (empty := 0 if cursor else empty + 1) > 64 * branch.startswith("@"):
            raise Barren
        part.restart(carry)
        epoch, cursor = epoch + 1, 0
    place = [epoch + 1, 0] if cursor + 1 == part.length else [epoch, cursor + 1]
    if place[0] > epoch:
        part.restart(carry)
    carry[branch] = [digest, *place, share]
    return item


@dataclass
class Lanes(Stream):
    parts: list = None
    size: int = 0

    @property
    def window(self):
        return self.parts[0].window

    def begin(self, carry):
        for number, part in enumerate(self.parts):
            carry[f"@{number}"] = [0, 0, 0, 0]
            part.begin(carry)

    def draw(self, carry, epoch, cursor):
        number = cursor % self.size // (self.size // len(self.parts))
        return _draw_from(self.parts[number], f"@{number}", carry)


@dataclass
class Mix(Stream):
    site: Site = None
    parts: dict = None
    schedule: dict = None
    digests: dict = None
    by_tokens: bool = False
    packed: bool = False
    """Whether a pack downstream counts the tokens."""

    @property
    def gives_batches(self):
        return self.batched or any(part.gives_batches for part in self.parts.values())

    def begin(self, carry):
        carry[self.site.entry("mix")] = [0]
        if self.by_tokens and not self.packed:
            carry[self.site.entry("tokens")] = [0]
        for branch, part in self.parts.items():
            carry[branch] = [self.digests[branch], 0, 0, 0]
            part.begin(carry)

    def _now(self, carry):
        return carry[self.site.entry("tokens" if self.by_tokens else "mix")][0]

    def _shares(self, carry):
        if self.by_tokens and self.packed and self.site.entry("tokens") not in carry:
            return [carry[branch][3] for branch in self.parts]  # Those of the open window.
        return self.schedule[max(start for start in self.schedule if start <= self._now(carry))]

    def _each(self, shares):
        """What a sample adds to the count that the schedule goes by."""
        if not self.by_tokens:
            return 1
        return -(
            -sum(s * p.width for s, p in zip(shares, self.parts.values(), strict=True)) // ar.WORD
        )

    def to_next_key(self, carry):
        now = self._now(carry)
        return min((start - now for start in self.schedule if start > now), default=None)

    def _count(self, carry):
        shares = self._shares(carry)
        carry[self.site.entry("mix")] = [carry[self.site.entry("mix")][0] + 1]
        if self.by_tokens and not self.packed:
            carry[self.site.entry("tokens")] = [self._now(carry) + self._each(shares)]

    def pin(self, carry):
        shares = self._shares(carry)
        for (branch, part), share in zip(self.parts.items(), shares, strict=True):
            carry[branch] = [*carry[branch][:3], share]
            if isinstance(part, Mix) and len(part.schedule) == 1:
                part.pin(carry)
        left = None if self.by_tokens and self.packed else self.to_next_key(carry)
        return left and -(-left // self._each(shares))

    def draw(self, carry, epoch, cursor):
        if self.length is not None and cursor >= self.length:  # A window may stop past the end.
            return None
        branch, part = self._owner(carry, self._shares(carry))
        self._count(carry)
        item = _draw_from(part, branch, carry)
        return self.mapped(replace(item, epoch=epoch, position=cursor, path=(), bucket=None))

    def _owner(self, carry, shares):
        (drawn,) = carry[self.site.entry("mix")]
        owner = ar.owner(ar.key(self.site.seed, self.site.salt), shares, drawn)
        return list(self.parts.items())[owner]


@dataclass
class Once(Mix):
    def begin(self, carry):
        super().begin(carry)
        carry.update({f"{branch}:spent": [0] for branch in self.parts})

    def restart(self, carry):
        for branch, part in self.parts.items():
            digest, epoch, _, share = carry[branch]
            carry.update({branch: [digest, epoch + 1, 0, share], f"{branch}:spent": [0]})
            part.restart(carry)

    def draw(self, carry, epoch, cursor):
        while any(left := [1 - carry[f"{branch}:spent"][0] for branch in self.parts]):
            weights = [share * own for share, own in zip(self._shares(carry), left, strict=True)]
            branch, part = self._owner(carry, ar.shares(weights if any(weights) else left))
            digest, own_epoch, own_cursor, share = carry[branch]
            if item := part.draw(trial := dict(carry), own_epoch, own_cursor):
                carry.update({**trial, branch: [digest, own_epoch, own_cursor + 1, share]})
                self._count(carry)
                return self.mapped(
                    replace(item, epoch=epoch, position=cursor, path=(), bucket=None)
                )
            carry[f"{branch}:spent"] = [1]
        return None


@dataclass
class Sequence(Stream):
    site: Site = None
    parts: list = None
    limit: int | None = None

    @property
    def gives_batches(self):
        return self.batched or self.parts[0].gives_batches

    def begin(self, carry):
        carry.update({self.site.entry("concat"): [0, 0]} if len(self.parts) > 1 else {})
        for part in self.parts:
            part.begin(carry)

    def restart(self, carry):
        carry.update({self.site.entry("concat"): [0, 0]} if len(self.parts) > 1 else {})
        for part in self.parts:
            part.restart(carry)

    def draw(self, carry, epoch, cursor):
        item, name = None, self.site.entry("concat")
        if len(self.parts) == 1 and (self.limit is None or cursor < self.limit):
            item = self.parts[0].draw(carry, epoch, cursor)
        while len(self.parts) > 1 and not item and carry[name][0] < len(self.parts):
            number, own = carry[name]
            item = self.parts[number].draw(carry, epoch, own)
            carry[name] = [number, own + 1] if item else [number + 1, 0]
        return item and self.mapped(replace(item, epoch=epoch, position=cursor, path=()))


@dataclass
class EpochGroups(Stream):
    batches: object = None
    """`batches(epoch)`: the lists of items."""

    def draw(self, carry, epoch, cursor):
        if cursor >= len(self.batches(epoch)):
            return None
        items = self.batches(epoch)[cursor]
        bucket = (*items[0].bucket[:2], 1)
        return replace(items[0], bucket=bucket, members=tuple(map(self.mapped, items)))


@dataclass
class Windows(Stream):
    site: Site = None
    mark: str = ""
    width: int = 0
    """The length of the rows of its last pack."""
    packs: bool = False
    """Whether the last step is a pack or a combine."""
    steps: tuple = ()
    asked: int | None = None
    default: int = 0
    own: tuple = WHOLE

    def __post_init__(self):
        self.known = {}

    @property
    def window(self):
        return self.asked or self.site.chosen("window" + self.mark) or self.default or 256

    def through(self, step, asked, default):
        steps = (*self.steps, lambda items: list(map(self.mapped, items)), step)
        asked, default = asked or self.asked, max(default, self.default)
        return replace(self, steps=steps, maps=(), asked=asked, default=default, packs=False)

    def begin(self, carry):
        self.restart(carry)

    def shorten(self, carry, outputs):
        """Whether a window that has given nothing yet must be cut again, and end earlier."""

    def gave(self, carry, closes):
        pass

    def _is_own(self, item):
        return item.position % self.own[1] == self.own[0]

    def draw(self, carry, epoch, cursor):
        for _ in range(200):
            (offset,) = carry[name := self.site.entry("offset" + self.mark)]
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
            if not offset and self.shorten(carry, outputs):
                continue
            if outputs:
                self.gave(carry, offset + 1 >= len(outputs))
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
        self.above.begin(carry)
        if self._counts_tokens:
            carry[self.above.site.entry("tokens")] = [0]
        self.restart(carry)
        self.above.begin(carry)  # A restart moves the parts of some mixes on.

    @property
    def _counts_tokens(self):
        return isinstance(self.above, Mix) and self.above.by_tokens and self.above.packed

    @property
    def _limit(self):
        return self.site.entry(f"window{self.mark}:limit")

    def shorten(self, carry, outputs):
        left = self._counts_tokens and self.packs and self.above.to_next_key(carry)
        runs = sorted(position for row in outputs for position in row.runs) if left else []
        start, stop = carry[self.site.entry("window" + self.mark)]
        if not left or len(runs) < left or len(outputs) * self.width <= left:
            return False
        if runs[left - 1] + 1 < stop:
            carry[self._limit] = [runs[left - 1] + 1 - start]
            return True
        return False

    def gave(self, carry, closes):
        if self._counts_tokens:
            name = self.above.site.entry("tokens")
            carry[name] = [carry[name][0] + self.width]
            carry[self._limit] = [0] if closes else carry[self._limit]

    def restart(self, carry):
        carry[self.site.entry("offset" + self.mark)] = [0]
        carry[self.site.entry("window" + self.mark)] = [0, 0]
        if self._counts_tokens:
            carry[self._limit] = [0]
        self.above.restart(carry)

    def open(self, carry, epoch, offset):
        start, _ = carry[name := self.site.entry("window" + self.mark)]
        if start == self.above.length:
            return False
        if not offset:
            stops = [(start // self.window + 1) * self.window, self.above.length]
            stops.append((lasting := self.above.pin(carry)) and start + lasting)
            stops += [start + limit for limit in carry.get(self._limit, ()) if limit]
            carry[name] = [start, min(stop for stop in stops if stop)]
        may_end = self.above.length is None and not self.above.endless
        return not may_end or self.above.draw(self.place(carry), epoch, start) is not None

    def place(self, carry):
        names = {self.site.entry("window" + self.mark): None}
        self.above.begin(names)
        return {name: carry[name] for name in names}

    def read(self, carry, epoch):
        after = self.place(carry)
        start, stop = after[name := self.site.entry("window" + self.mark)]
        after[name] = [stop, stop]
        items = (self.above.draw(after, epoch, cursor) for cursor in range(start, stop))
        return list(takewhile(bool, items)), after


@dataclass
class Read(Windows):
    parts: list = None
    reader: object = None
    slots: int = 1
    shuffles: tuple = ()
    lane: tuple = WHOLE

    @property
    def places(self):
        """Those of the epoch's parts that its lane reads."""
        index, lanes = self.lane
        if self._is_dealt:
            start, stop = self._cut(index), self._cut(index + 1)
            return [place for place in range(len(self.parts)) if start < place + 1 and place < stop]
        return range(index, len(self.parts), lanes) or [index % len(self.parts)]

    @property
    def _is_dealt(self):
        """Generated parts are no files, so all are of size 1."""
        return self.lane[1] > 1 and self.site.chosen("dealing")

    def _cut(self, number):
        stretch = Fraction(len(self.parts), self.lane[1])
        even = number * stretch
        return round(even) if abs(round(even) - even) <= stretch / 64 else even

    def _own_samples(self, place, samples):
        (index, lanes), count = self.lane, len(self.parts)
        if not self._is_dealt:
            sharing = sum(other % count == index % count for other in range(lanes))
            return samples[index // count :: sharing]
        low, high = ((self._cut(index + n) - place) * ar.WORD // 1 for n in (0, 1))
        return [pair for pair in samples if low <= pair[0] * 0x9E3779B9 % ar.WORD < high]

    def restart(self, carry):
        carry[self.site.entry("offset")] = [0]
        most = -(-len(self.parts) // self.lane[1]) + 1 if self._is_dealt else len(self.places)
        carry[self.site.entry("stream")] = [0] * (3 + 2 * min(self.slots, most))

    def place(self, carry):
        return carry[self.site.entry("stream")]

    def _is_over(self, opened, slots):
        return opened == len(self.places) and not any(slots)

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
        parts, found = [self._shuffled(self.parts, epoch)[place] for place in self.places], []
        while len(found) < self.window and not self._is_over(opened, slots):
            ordinal, given = slots[2 * turn : 2 * turn + 2]
            if not ordinal and opened < len(parts):
                ordinal = opened = opened + 1
            if ordinal:
                samples = list(enumerate(self.reader(parts[ordinal - 1])))
                samples = self._own_samples(self.places[ordinal - 1], samples)
                if given == len(samples):
                    slots[2 * turn : 2 * turn + 2] = 0, 0
                    continue
                found.append((samples[given][1], samples[given][:1]))
                slots[2 * turn : 2 * turn + 2] = ordinal, given + 1
            turn = (turn + 1) % (len(slots) // 2)
        found = self._shuffled(found, epoch, *ar.words(number))
        items = [Item(*pair, epoch, number * self.window + n) for n, pair in enumerate(found)]
        return items, {self.site.entry("stream"): [number + 1, turn, opened, *slots]}
