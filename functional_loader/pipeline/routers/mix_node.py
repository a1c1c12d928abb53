"""The router for `mix`: each position goes to a part that is drawn by weight.

The draw depends on the seed and on how many items the mix has given since `init`, so the mix's own
epochs do not affect it. Each part keeps its epoch and cursor in the carry, under its name.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from math import ceil
from operator import mul
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from functional_loader._util.hashing import Key, digest, fold, key_of, split
from functional_loader._util.tensors import Array
from functional_loader.errors import StateMismatch
from functional_loader.order import mixture
from functional_loader.pipeline.load import LoadContext, join_parts, run_each
from functional_loader.pipeline.node import WEIGHTS, Node, Rows
from functional_loader.pipeline.plan import (
    Entries,
    PlanContext,
    Planning,
    Span,
    entry,
    together,
    total,
)
from functional_loader.pipeline.routers.router import CyclingPart, Route, Router
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import StageInfo

Shares: TypeAlias = tuple[int, ...]
"""Each part's weight, out of `mixture.TICKETS`."""
Schedule: TypeAlias = tuple[tuple[int, Shares], ...]
"""Phases in order: the number of the first item that each applies to, and its shares."""

_TICKETS_AHEAD = 8192
"""Tickets are computed this many at a time, which costs hardly more than computing a few."""


class Drawn(NamedTuple):
    """The detail of a mix's span."""

    first: int
    """The number of its first item, counted since `init`."""
    shares: Shares
    spans: dict[int, list[Span]]
    """What it takes from each part."""


@dataclass(eq=False, repr=False)
class MixNode(Router):
    """Parts drawn by weight. Its entry in the carry counts the items drawn since `init`."""

    info: StageInfo
    parts: tuple[CyclingPart, ...]
    schedule: Schedule
    length: int | None = None
    by_window: bool = False
    """Whether windows are cut from it. It then draws by the shares that the carry holds, so that
    new weights cannot change a window that is already open."""
    shuffled: bool = False
    """Whether a downstream `shuffle` has changed its parts, which their fingerprints do not say."""
    find_schedule: Callable[[], Schedule] | None = None
    """Gives other shares for the same phases, where they depend on the state's choices."""
    keyed_by_tokens: bool = False
    """Whether the schedule's keys count tokens, in the entry `tokens`, rather than items."""
    is_packed: bool = False
    """Whether its samples go into a `pack`, whose node then counts those tokens."""
    find_means: Callable[[], Sequence[float]] | None = None
    """Gives each part's mean length, where the weights are shares of tokens."""

    what = "a mix, which has no index. Move it into the parts."

    def __post_init__(self) -> None:
        self._entry, self.tokens = self.info.entry("mix"), self.info.entry("tokens")
        self._counts_tokens = self.keyed_by_tokens and not self.is_packed
        self.endless = self.length is None
        self.lanes = max(part.node.lanes for part in self.parts)
        self._phase_starts = [start for start, _ in self.schedule]
        # A cache: the seed, the number of the first item, and the tickets from there on.
        self._tickets: tuple[int, int, Array] = -1, 0, np.empty(0, np.uint32)
        self._inner_by_window = {
            part.key: part.node
            for part in self.parts
            if isinstance(part.node, MixNode) and part.node.by_window
        }

    def inputs(self) -> Sequence[Node]:
        return [part.node for part in self.parts]

    def node_of(self, part: int) -> Node:
        return self.parts[part].node

    def spans_by_part(self, span: Span[Drawn]) -> Mapping[int, list[Span]]:
        return span.detail.spans

    def layouts(self) -> list[int]:
        return [n for part in self.parts for n in part.node.layouts()] if self.shuffled else []

    def with_parts(self, change: Callable[[CyclingPart], Node]) -> Self:
        """This mix, with `change(part)` as each part's node."""
        return replace(self, parts=tuple(replace(part, node=change(part)) for part in self.parts))

    def with_inputs(self, change: Callable[[Node], Node]) -> Self:
        return self.with_parts(lambda part: change(part.node))

    def sharded(self, info: StageInfo, own_shards: tuple[int, ...], count: int) -> Self:
        if any(not op.passive for node in self.inputs() for op in node.ops):
            raise info.refuse("cannot follow the maps after a part's batch. Shard in each part.")
        return super().sharded(info, own_shards, count)

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        (drawn,) = entry(carry, self._entry, (0,), adopt)
        if self._counts_tokens:  # A run may get such a schedule at a resume.
            entry(carry, self.tokens, (drawn * self._tokens_each(self._schedule[0][1]),), True)
        elif not self.keyed_by_tokens:
            carry.pop(self.tokens, None)
        if self._is_reweighed(carry) and not self._fits(carry[WEIGHTS]):
            if not adopt:
                raise StateMismatch(
                    "The state has weights for other parts than this mix's. Give it new ones with "
                    "pipeline.reweigh(state, weights), or None for the mix's own."
                )
            del carry[WEIGHTS]
        for part in self.parts:
            part.admit(carry, adopt)
        return super().admit(carry, cursor, adopt)

    # Weights

    @cached_property
    def _schedule(self) -> Schedule:
        return self.find_schedule() if self.find_schedule else self.schedule

    def _is_reweighed(self, carry: Entries) -> bool:
        """`reweigh` applies to the outermost mix alone."""
        return WEIGHTS in carry and not self.info.branch

    def _fits(self, weights: tuple[int, ...]) -> bool:
        """Whether `reweigh` wrote this entry for a mix with these parts."""
        if len(weights) != len(self.parts) + 1:
            return False
        names = [part.name for part in self.parts]
        return weights[0] == names_digest(names) and sum(weights[1:]) == mixture.TICKETS

    def open_window(self, carry: Entries) -> int | None:
        shares, lasting = self._scheduled(carry)
        for part, share in zip(self.parts, shares, strict=True):
            carry[part.key] = (*carry[part.key][:3], share)
        for mix in self._inner_by_window.values():
            mix.open_window(carry)
        return lasting

    def has_parts_of_window(self, carry: Entries) -> bool:
        shares = {part.key: part.place(carry).share for part in self.parts}
        if sum(shares.values()) != mixture.TICKETS:
            return False
        drawn_from = [mix for key, mix in self._inner_by_window.items() if shares[key]]
        return all(mix.has_parts_of_window(carry) for mix in drawn_from)

    def has_new_weights(self, carry: Entries) -> bool:
        """Whether a window that opened now would get other shares than the open one has."""
        return self._window_shares(carry) != self._scheduled(carry)[0]

    def _window_shares(self, carry: Entries) -> Shares:
        return tuple(part.place(carry).share for part in self.parts)

    def _phase(self, carry: Entries) -> tuple[Shares, int | None]:
        """The shares that the next item is drawn by, and for how many items they hold."""
        return (self._window_shares(carry), None) if self.by_window else self._scheduled(carry)

    def _scheduled(self, carry: Entries) -> tuple[Shares, int | None]:
        """The shares for the next item, and for how many items they hold (`None` for ever)."""
        if self._is_reweighed(carry):
            return carry[WEIGHTS][1:], None
        (now,) = carry[self.tokens if self.keyed_by_tokens else self._entry]
        next_phase = bisect_right(self._phase_starts, now)
        _, shares = self._schedule[next_phase - 1]
        if next_phase == len(self.schedule) or (self.keyed_by_tokens and self.is_packed):
            return shares, None
        each = self._tokens_each(shares) if self.keyed_by_tokens else 1
        return shares, -(-(self._phase_starts[next_phase] - now) // each)

    def tokens_to_next_phase(self, carry: Entries) -> int | None:
        (now,) = carry[self.tokens]
        later = [start - now for start in self._phase_starts if start > now]
        return later[0] if later and not self._is_reweighed(carry) else None

    @cached_property
    def _part_lengths(self) -> list[Fraction]:
        """The tokens that an item of each part counts for: a row's length, or else the mean."""
        lengths: list[float] = [getattr(node, "row_length", 0) for node in self.inputs()]
        if not all(lengths):
            if not self.find_means:
                raise self.info.refuse(
                    'cannot count tokens for schedule_by="tokens". Pack its samples, after the mix '
                    'or in every part, or give by="tokens", which measures them.'
                )
            lengths = [row or mean for row, mean in zip(lengths, self.find_means(), strict=True)]
        return list(map(Fraction, lengths))

    @cached_property
    def _tokens_each(self) -> Callable[[Shares], int]:
        """Gives the mean length of the items that are drawn by some shares."""
        lengths = self._part_lengths
        return lru_cache(4)(lambda shares: ceil(sum(map(mul, shares, lengths)) / mixture.TICKETS))

    def _count(self, carry: Entries, size: int, shares: Shares) -> None:
        """Counts `size` more items as drawn."""
        carry[self._entry] = (carry[self._entry][0] + size,)
        if self._counts_tokens:
            carry[self.tokens] = (carry[self.tokens][0] + size * self._tokens_each(shares),)

    def _stretches(self, carry: Entries, count: int) -> Iterator[tuple[int, int, Shares]]:
        """Counts `count` more items as drawn, and yields them in stretches of constant shares.

        Each stretch is the number of its first item, its size and its shares.
        """
        while count > 0:
            (drawn,) = carry[self._entry]
            shares, lasting = self._phase(carry)
            size = min(count, lasting or count)
            self._count(carry, size, shares)
            count -= size
            yield drawn, size, shares

    # Planning

    def _key(self, seed: int) -> Key:
        return fold(key_of(*split(seed)), *split(self.info.salt))

    def _owners(self, seed: int, drawn: int, size: int, shares: Shares) -> Array:
        """The part of each of the `size` items from number `drawn` on."""
        cached_seed, first, tickets = self._tickets
        if cached_seed != seed or drawn < first or drawn + size > first + len(tickets):
            first = drawn
            tickets = mixture.tickets(self._key(seed), drawn, drawn + max(size, _TICKETS_AHEAD))
            self._tickets = seed, first, tickets
        return mixture.owners(_ends(shares), tickets[drawn - first :][:size])

    @cached_property
    def _most_listed(self) -> int:
        """Beyond this many items, it is faster to count each part's than to list them."""
        return 8192 + 512 * len(self.parts)

    def _counts(self, seed: int, drawn: int, size: int, shares: Shares) -> Array:
        """How many of the `size` items from number `drawn` on each part gives."""
        if size <= self._most_listed:
            return np.bincount(self._owners(seed, drawn, size, shares))
        return np.array(mixture.counts(self._key(seed), shares, drawn, drawn + size))

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span[Drawn]]]:
        if self.length is not None:
            count = min(count, self.length - cursor)
        spans = []
        for drawn, size, shares in self._stretches(context.carry, count):
            counts = self._counts(context.seed, drawn, size, shares)
            drawn_from = counts.nonzero()[0]
            taken, plans = {}, {}
            for number, each in zip(drawn_from.tolist(), counts[drawn_from].tolist(), strict=True):
                if found := self.parts[number].take_at_once(context.carry, each):
                    taken[number] = found
                else:
                    share = context.share * shares[number] / mixture.TICKETS
                    plans[number] = self.parts[number].take(replace(context, share=share), each)
            taken |= yield from together(plans)
            spans.append(Span(epoch, cursor, size, Drawn(drawn, shares, taken)))
            cursor += size
        return spans

    def jump(self, context: PlanContext, count: int) -> Planning[None]:
        for drawn, size, shares in self._stretches(context.carry, count):
            counts = mixture.counts(self._key(context.seed), shares, drawn, drawn + size)
            for part, each in zip(self.parts, counts, strict=True):
                if each:
                    yield from part.jump(context, each)

    def route(self, seed: int, span: Span[Drawn], rows: Rows) -> Route:
        drawn, shares, taken = span.detail
        if span.size > self._most_listed:
            ranges = np.split(np.asarray(rows), np.flatnonzero(np.diff(rows) != 1) + 1)
            if rows and len(ranges) * self._most_listed + 8 * len(rows) < span.size:
                return self._route_ranges(seed, drawn, shares, ranges)
        owners = self._owners(seed, drawn, span.size, shares)
        if rows == range(span.size):
            every_row = {part: range(total(spans)) for part, spans in taken.items()}
            return Route(owners.tolist(), every_row)
        # A row's rank among the rows of the same part is its row within that part's spans.
        by_part = owners.argsort(kind="stable")
        sorted_owners = owners[by_part]
        ranks = np.empty_like(by_part)
        ranks[by_part] = np.arange(span.size) - sorted_owners.searchsorted(sorted_owners)
        chosen = np.asarray(rows, np.int64)
        chosen_owners = owners[chosen].tolist()
        rows_by_part: dict[int, list[int]] = {}
        for part, rank in zip(chosen_owners, ranks[chosen].tolist(), strict=True):
            rows_by_part.setdefault(part, []).append(rank)
        return Route(chosen_owners, rows_by_part)

    def _route_ranges(self, seed: int, drawn: int, shares: Shares, ranges: list[Array]) -> Route:
        """The route of a few ranges of rows in a long span, at a cost that ignores its length."""
        key = self._key(seed)
        owners: list[int] = []
        rows_by_part: dict[int, list[int]] = {}
        for rows in ranges:
            first = drawn + int(rows[0])
            given = mixture.counts(key, shares, drawn, first)
            tickets = mixture.tickets(key, first, first + len(rows))
            for part in mixture.owners(_ends(shares), tickets).tolist():
                owners.append(part)
                rows_by_part.setdefault(part, []).append(given[part])
                given[part] += 1
        return Route(owners, rows_by_part)

    # Loading by columns

    @cached_property
    def has_columns(self) -> bool:
        has_no_maps = all(op.passive for op in self.ops)
        return has_no_maps and all(node.has_columns for node in self.inputs())

    def _gather(self, span: Span[Drawn], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        return run_each(self.ops, self._columns_or_rows(span, rows, load), load)

    def _columns_or_rows(
        self, span: Span[Drawn], rows: Rows, load: LoadContext
    ) -> Iterator[Sample]:
        route = self.route(load.seed, span, rows)
        self.fetch_parts(span, route, load)

        def gather(part: int, _: object) -> Iterator[Sample]:
            return self.node_of(part).gather(span.detail.spans[part], route.rows[part], load)

        if self.has_columns:
            joined = join_parts(np.array(route.owners), gather, span.epoch, span.start, load)
            if joined:
                yield joined
                return
        yield from self._from_parts(span, rows, route, load)


def names_digest(names: list[str]) -> int:
    """Identifies a mix's parts, in few enough bits for any JSON reader."""
    return digest(names) >> 12


@lru_cache(64)
def _ends(shares: Shares) -> Array:
    return np.cumsum(shares, dtype=np.int64)
