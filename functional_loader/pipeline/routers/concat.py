"""The router for `concat` and `[:n]` of items that have no index.

It gives its parts one after another, all in the same epoch. A part has ended when it gives fewer
items than were asked for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from functional_loader.pipeline.node import Node, Rows
from functional_loader.pipeline.plan import Entries, PlanContext, Planning, Span, entry, total
from functional_loader.pipeline.routers.router import Route, Router
from functional_loader.pipeline.site import StageInfo


@dataclass(eq=False, repr=False)
class SequenceNode(Router):
    """Parts one after another, up to `limit` items an epoch. Each span is from a single part.

    With several parts, its entry in the carry is the open part's number and the cursor in that
    part. A single part needs no entry, since its cursor is the node's own.
    """

    info: StageInfo
    parts: tuple[Node, ...]
    limit: int | None = None

    what = "a concat or a slice of samples that have no index. Move it upstream."

    def __post_init__(self) -> None:
        self._entry = self.info.entry("concat") if len(self.parts) > 1 else None
        self.uneven = self.partition.count > 1
        # A slice of samples must leave its length unknown: stored states look ahead for its end.
        available = self.parts[0].length
        if self.gives_batches and self.limit is not None and available is not None:
            self.length = min(self.limit, available)
            self.uneven = self.parts[0].uneven

    def inputs(self) -> Sequence[Node]:
        return self.parts

    def node_of(self, part: int) -> Node:
        return self.parts[part]

    def with_inputs(self, change: Callable[[Node], Node]) -> Self:
        return replace(self, parts=tuple(map(change, self.parts)))

    def layouts(self) -> list[int]:
        return [n for part in self.parts for n in (part.window or 0, *part.layouts())]

    def why_empty(self) -> str:
        return self.parts[0].why_empty() if self.limit != 0 else "its slice keeps nothing"

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        open_part, part_cursor = 0, cursor
        if self._entry:
            open_part, part_cursor = entry(carry, self._entry, (0, cursor), adopt)
        for number, part in enumerate(self.parts):
            part.admit(carry, part_cursor if number == open_part else 0, adopt)
        return super().admit(carry, cursor, adopt)

    def restart(self, carry: Entries) -> None:
        if self._entry:
            carry[self._entry] = 0, 0
        for part in self.parts:
            part.restart(carry)

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span[dict[int, list[Span]]]]]:
        stop = cursor + count if self.limit is None else min(cursor + count, self.limit)
        part, part_cursor = context.carry[self._entry] if self._entry else (0, cursor)
        spans = []
        while cursor < stop and part < len(self.parts):
            found = yield from self.parts[part].take(context, epoch, part_cursor, stop - cursor)
            size = total(found)
            if size:
                spans.append(Span(epoch, cursor, size, {part: found}))
            cursor += size
            part_cursor += size
            if cursor < stop:
                part, part_cursor = part + 1, 0
        if self._entry:
            context.carry[self._entry] = part, part_cursor
        return spans

    def route(self, seed: int, span: Span[dict[int, list[Span]]], rows: Rows) -> Route:
        (part,) = span.detail
        return Route([part] * len(rows), {part: rows})
