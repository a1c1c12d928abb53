"""What each stage means, in the reference."""

import copy
import math
import random
from dataclasses import replace
from functools import cache
from itertools import accumulate, count, groupby
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np

from tests.laws import arithmetic as ar
from tests.laws.recipe import Recipe
from tests.laws.reference import Steps, WholeBatches
from tests.laws.streams import (
    FAILED,
    WHOLE,
    Barren,
    Cut,
    EpochGroups,
    Indexed,
    Item,
    Lanes,
    Mix,
    Once,
    Read,
    Sequence,
    Site,
    Stream,
    Windows,
)

_ATTEMPTS = []
"""The tries of "replace" whose substitutes are being made."""


def _noted(stream, ordering):
    return replace(stream, orderings=(*stream.orderings, ordering))


def _in_lane(above, site):
    if not (site.lane and isinstance(above, Indexed) and above.lanes > 1):
        return above
    stream = _sliced(above, range(site.lane[0], above.length, above.lanes))
    return replace(stream, lanes=1, lane=site.lane, shuffled=True)


def _windows(above, site, first=""):
    above = _in_lane(above, site)
    if isinstance(above, Windows):
        return above
    kept = above.partition, above.identities, above.orderings, above.layouts
    above.begin(names := {})
    marks = (first + "+" * n for n in count())
    mark = next(mark for mark in marks if site.entry("offset" + mark) not in names)
    return Cut(*kept, endless=above.endless, lanes=above.lanes, site=site, mark=mark, above=above)


def _dependent(above, site, step, ordering, window=None, default=256):
    return _noted(_windows(above, site).through(step, window, default), ordering)


def _each_good(fn):
    """A window's step that gives `fn(item)` for each item, and hands failures on."""
    return lambda items: [o for i in items for o in ([i] if i.value is FAILED else fn(i))]


def _mapping(above, site, call, field, draws):
    """Every call is seeded, but that shows only where the function `draws`."""

    def apply(item):
        if item.value is FAILED:
            return item
        numbers = site.seed, site.salt, item.epoch, item.position, *item.path
        value = copy.deepcopy(item.value)
        saved = draws and random.getstate()
        if draws:
            data = ar.entropy(*numbers, 0)
            random.seed(int.from_bytes(data[:8], "little"))
            np.random.seed(np.frombuffer(data[8:16], "<u4"))
        try:
            result = call(value if field is None else value[field], ar.entropy(*numbers), item)
        except ValueError:
            return replace(item, value=FAILED)
        finally:
            if saved:
                random.setstate(saved)
        return replace(item, value=result if field is None else {**value, field: result})

    return above.each(apply)


def _numbered(site, parts):
    streams = [
        interpret(part, site.seed, f"{site.branch}#{n}", None, site.choices)
        for n, part in enumerate(parts)
    ]
    return streams, {
        "identities": ([stream.identities for stream in streams],),
        "layouts": tuple(layout for s in streams if s.length for layout in s.layouts),
        "compressed": any(getattr(stream, "compressed", False) for stream in streams),
    }


def _end_to_end(edges):
    joined = (0,)
    for own in edges:
        joined = joined and own and (*joined, *(joined[-1] + edge for edge in own[1:]))
    return joined


def _in_place(stream):
    return replace(stream, record=lambda _, index: index, size=stream.length, storage=stream.edges)


def _sequence(site, parts, limit=None, **kept):
    layouts = tuple(n for part in parts for n in (part.window or 0, *part.layouts))
    return Sequence(**{**kept, "layouts": layouts}, site=site, parts=parts, limit=limit)


def _unused(name, above):
    above.begin(names := {})
    return next(name + "+" * n for n in count() if name + "+" * n not in names)


def _as_items(above, site):
    """The stream, with its batches as its items if it ends in `batch` or `bucket`."""
    if not above.batched:
        return above
    (size, remainder), length = above.batch, None
    if above.length is not None and not (remainder == "wrap" and above.length % size):
        length = above.length // size if remainder == "drop" else -(-above.length // size)
    kept = above.partition, above.identities, above.orderings, (*above.layouts, size)
    name = _unused(site.entry("batch"), above)
    return WholeBatches(*kept, length=length, endless=above.endless, above=above, name=name)


def _has_blocks(stream):
    return bool(stream.edges or (stream.storage and stream.size))


def _shuffled_records(above, site, blocks, lanes):
    if blocks is None and _has_blocks(above):
        blocks = site.chosen("blocks", above.branch)
    if lanes > 1 and above.compressed and (above.edges or above.storage):
        blocks = blocks or 1
    if blocks is None:
        stream = above.reordered(
            above.length, lambda e, i: ar.permute(site.key(e), above.length, i)
        )
        return replace(stream, shuffled=True, scatters=True, lanes=lanes)

    @cache  # Or nested shuffles would take exponential time.
    def order(epoch):
        places, edges = range(above.length), above.edges
        if not edges:
            places = sorted(places, key=lambda place: above.record(epoch, place))
            records = [above.record(epoch, place) for place in places]
            edges = tuple(sorted({sum(r < edge for r in records) for edge in above.storage}))
        return [places[n] for n in ar.block_shuffle(site.key(epoch), edges, blocks, lanes)]

    layouts = (ar.layout(above.edges or above.storage),)
    return replace(
        above.reordered(above.length, lambda epoch, index: order(epoch)[index]),
        lanes=lanes,
        layouts=layouts,
        shuffled=True,
        scatters=False,
    )


def _shuffled_below(above, site, blocks, lanes, direct=False):
    def outputs(items):
        good = [item for item in items if item.value is not FAILED]
        key = good and ar.fold(site.key(good[0].epoch), *ar.words(good[0].position))
        failed = [item for item in items if item.value is FAILED]
        return failed + [good[ar.permute(key, len(good), n)] for n in range(len(good))]

    if isinstance(above, Indexed):
        blocks = blocks if above.edges or (above.storage and above.size) else None
        gathers = blocks and above.scatters and above.lanes == 1 and not site.lane
        if above.shuffled and lanes == 1 and not gathers:
            return above
        return _in_lane(_shuffled_records(above, site, blocks, lanes), site)
    if isinstance(above, Mix):
        parts = {}
        for branch, part in above.parts.items():
            name = unquote(branch.rpartition("/")[2])
            parts[branch] = _shuffled_below(
                part, site._replace(salt=ar.digest(site.salt, name)), blocks, lanes
            )
        if isinstance(above, Once) and above.length:  # Lanes shorten the parts.
            above = replace(above, length=sum(part.length for part in parts.values()))
        return replace(
            above,
            parts=parts,
            lanes=max(p.lanes for p in parts.values()),
            layouts=sum((p.layouts for p in parts.values()), ()),
        )
    if isinstance(above, Sequence):
        windows = _windows(above, site) if direct else _windows(above, above.site, "*")
        outputs.of_slice = True
        return windows.through(outputs, None, above.limit)
    if isinstance(above, Cut):
        is_mixed = any(hasattr(step, "of_slice") for step in above.steps)
        feed = above.above if is_mixed else _shuffled_below(above.above, site, blocks, lanes)
        above = replace(above, above=feed, lanes=feed.lanes, layouts=feed.layouts)
    elif lanes > 1:
        own = {"lane": site.lane} if site.lane else {"lanes": lanes}
        above = replace(above, shuffles=(*above.shuffles, site), **own)
    elif not above.shuffles or (direct and not above.steps):
        above = replace(above, shuffles=(*above.shuffles, site))
    if above.packs:
        return replace(above, steps=(*above.steps, outputs))
    return above.through(outputs, None, 0) if above.steps else above


def _sorted_by(key, sizes, remainder, first=()):
    """A window's step that forms batches of one key. `sizes(key)` is a full one's size."""

    def step(items):
        waiting, batches = {each: [] for each in first}, []
        for item in items:
            waiting.setdefault(own := key(item), []).append(item)
            if len(waiting[own]) == sizes(own):
                batches.append((own, waiting[own]))
                waiting[own] = []
        batches += [] if remainder == "drop" else waiting.items()
        return [
            replace(i, bucket=(remainder, sizes(k), len(own))) for k, own in batches for i in own
        ]

    return step


def _stating(above, stated):
    """The stream, with each item's entry of an array or, for a mix, of one for each part."""
    if isinstance(above, Cut):
        return replace(above, above=_stating(above.above, stated))
    if isinstance(above, Mix):
        parts = {
            branch: _stating(part, stated[unquote(branch.rpartition("/")[2])])
            for branch, part in above.parts.items()
        }
        return replace(above, parts=parts)

    def at(epoch, index, position):
        return replace(above.at(epoch, index, position), stated=stated[above.record(epoch, index)])

    return replace(above, at=at)


def _measuring(above, measure):
    """The stream, and a function from its items to their measures."""
    if callable(measure):
        return above, lambda item: measure(copy.deepcopy(item.value))
    return _stating(above, measure), lambda item: item.stated


def _joined(value, items, measures, offset):
    records = sum((item.records for item in items), ())
    return Item(
        value, records, items[0].epoch, items[0].position, (offset,), measures=tuple(measures)
    )


def _packed(segments, width, pad, field="tokens", prefix=""):
    spare = width - sum(map(len, segments))
    value = {
        field: [token for segment in segments for token in segment] + [pad] * spare,
        f"{prefix}segment_ids": [n for n, s in enumerate(segments, 1) for _ in s] + [0] * spare,
        f"{prefix}positions": [n for s in segments for n in range(len(s))] + [0] * spare,
    }
    return {name: np.array(numbers, np.int32) for name, numbers in value.items()}


def _epoch_groups(above, site, step, keys):
    @cache
    def batches(epoch):
        items, found = step([above.draw({}, epoch, n) for n in range(above.length)]), []
        while items:
            found.append(items[: items[0].bucket[2]])
            items = items[len(found[-1]) :]
        return found

    distinct = list(dict.fromkeys(keys))
    layout = ar.digest_bytes(ar.packed("q", list(map(distinct.index, keys))))
    kept = above.partition, above.identities, above.orderings, (*above.layouts, layout)
    length = len(batches(0)) if _is_alike_in_all_epochs(Recipe(site.calls))[0] else None
    return EpochGroups(*kept, length=length, batches=batches)


def _is_alike_in_all_epochs(recipe):
    """Whether an indexed stream has the same records in every epoch, and the same order too."""
    same_records = same_order = True
    for call in recipe.calls:
        if call.verb == "concat":
            filled = [part for part in call.args[0] if interpret(part, 0).length]
            parts = list(map(_is_alike_in_all_epochs, filled))
            same_records, same_order = (all(part[n] for part in parts) for n in (0, 1))
        elif call.verb == "sample":
            same_records = same_order = False
        elif call.verb == "shuffle":
            same_order = False
        elif call.verb in ("subset", "split", "partition"):
            same_records = same_order
    return same_records, same_order


def _sliced(above, picked):
    edges = None
    if above.edges and picked.step > 0:
        edges = tuple(sorted({sum(index < edge for index in picked) for edge in above.edges}))
    return above.reordered(len(picked), lambda _, index: picked[index], edges)


class Stages:
    """For each verb, a function of the stream above and the stage's site."""

    def source(_, site, data):
        columns = isinstance(data, dict)
        length, edges = len(data["id"] if columns else data), None
        if isinstance(blocks := getattr(data, "blocks", None), int):
            edges = (*range(0, length, blocks), length)
        elif blocks is not None:
            edges = tuple(sorted({0, *accumulate(blocks)}))

        lengths = getattr(data, "lengths", ())

        def at(epoch, index, position):
            value = {name: data[name][index] for name in data} if columns else data[index]
            return Item(value, (index,), epoch, position, measures=tuple(lengths[index:][:1]))

        identity = [length, *([data.identity] if hasattr(data, "identity") else [])]
        stream = Indexed(identities=(identity,), length=length, at=at, edges=edges)
        return replace(_in_place(stream), compressed=hasattr(type(data), "read_block"))

    def stream(_, site, parts, read, interleave=None, window=None):
        identity = [len(parts), ar.digest([f"part {part}" for part in parts])]
        stream = Read(
            identities=(identity,), site=site, asked=window, default=256 if site.lane else 1024
        )
        slots = min(interleave or site.chosen("interleave") or 1, len(parts))
        stream = replace(stream, parts=parts, reader=read, slots=slots)
        return _noted(stream, ["stream", interleave or 1])

    def concat(_, site, parts):
        streams, shared = _numbered(site, parts)
        ordering = ["concat", *(part.orderings for part in streams)]
        if not all(isinstance(stream, Indexed) for stream in streams):
            return _noted(_sequence(site, streams, identities=shared["identities"]), ordering)
        places = [(stream, index) for stream in streams for index in range(stream.length)]
        firsts = dict(
            zip(map(id, streams), accumulate((s.size for s in streams), initial=0), strict=False)
        )
        edges = _end_to_end(stream.edges for stream in streams if stream.length)
        shared["storage"] = _end_to_end(stream.storage for stream in streams if stream.size)
        shared["substitutes"] = [
            (cell, firsts[id(s)] + first) for s in streams for cell, first in s.substitutes
        ]
        shared["size"] = sum(stream.size for stream in streams)

        def record(epoch, index):
            return firsts[id(places[index][0])] + places[index][0].record(epoch, places[index][1])

        def at(epoch, index, position):
            return places[index][0].at(epoch, places[index][1], position)

        stream = Indexed(length=len(places), at=at, record=record, edges=edges, **shared)
        return _noted(stream, ordering)

    def zip(_, site, parts):
        streams, shared = _numbered(site, parts.values())
        stored = [s.edges for s in streams if s.edges and s.compressed == shared["compressed"]]

        def at(epoch, index, position):
            items = [stream.at(epoch, index, position) for stream in streams]
            value = {name: item.value for name, item in zip(parts, items, strict=True)}
            failed = any(item.value is FAILED for item in items)
            records = sum((item.records for item in items), ())
            return Item(FAILED if failed else value, records, epoch, position)

        edges = ar.common_edges(stored) if stored else None
        stream = Indexed(length=streams[0].length, at=at, edges=edges, **shared)
        return _noted(_in_place(stream), ["zip", *(part.orderings for part in streams)])

    def mix(_, site, parts, weights, length=None, schedule_by=None):
        once = length == "once"
        streams, digests = {}, {}
        for name in sorted(parts):
            escaped = "".join(f"%{ord(c):02X}" if c in "%/:#" else c for c in name)
            branch = f"{site.branch}/{escaped}"
            part = interpret(parts[name], site.seed, branch, site.lane, site.choices)
            digest, part, branch = (
                part.fingerprint(),
                _in_lane(part, site),
                f"{site.scope}/{escaped}",
            )
            if part.gives_batches:
                name = _unused(f"{branch}:batch", part)
                part = WholeBatches(part.partition, above=part, name=name, cycles=True)
            streams[branch], digests[branch] = part, digest
        phases = weights if 0 in weights else {0: weights}
        lanes = site.lane[1] if site.lane else 1
        schedule = {
            -(-n // lanes): ar.shares([phases[n].get(p, 0) for p in sorted(parts)])
            for n in sorted(phases)
        }
        partition = min({stream.partition for stream in streams.values()} - {WHOLE}, default=WHOLE)
        lengths = [stream.length for stream in streams.values()]
        stream = (Once if once else Mix)(
            partition,
            length=(None if None in lengths else sum(lengths)) if once else length,
            by_tokens=schedule_by == "tokens",
            endless=length is None,
            digests=digests,
            lanes=max(s.lanes for s in streams.values()),
        )
        return _noted(replace(stream, site=site, parts=streams, schedule=schedule), ["mix", length])

    def shuffle(above, site, blocks=None, lanes=1):
        above = _noted(above, ["shuffle", blocks, lanes])
        if isinstance(above, Indexed):
            return _shuffled_records(above, site, blocks, lanes)
        return _shuffled_below(above, site, blocks, lanes, direct=True)

    def subset(above, site, index):
        above = _as_items(above, site)
        if not isinstance(above, Indexed):
            kept = {name: getattr(above, name) for name in ("partition", "identities", "orderings")}
            if above.gives_batches and above.length is not None:
                kept["length"] = min(index.stop, above.length)
            return _noted(_sequence(site, [above], index.stop, **kept), ["first", index.stop])
        if isinstance(index, slice):
            picked = range(above.length)[index]
            stream = replace(_sliced(above, picked), shuffled=above.shuffled)
            return _noted(stream, ["slice", picked.start, picked.step, len(picked)])
        listed = [number % above.length for number in index]
        stream = above.reordered(len(listed), lambda _, i: listed[i])
        return _noted(stream, ["pick", ar.digest_bytes(ar.packed("q", listed))])

    def split(above, site, fractions, key=0, *, which):
        start, stop = ar.split_edges(fractions, above.length)[which : which + 2]
        k = ar.key(ar.digest("split", key))
        stream = above.reordered(stop - start, lambda _, i: ar.permute(k, above.length, start + i))
        earlier = sum(call.verb == "split" for call in site.calls)
        if _has_blocks(stream) and (blocks := site.chosen("split" + "+" * earlier)):
            fixed = SimpleNamespace(key=lambda epoch: ar.fold((0, 0), *ar.words(0)))
            stream = replace(_shuffled_records(stream, fixed, blocks, 1), shuffled=False)
        return _noted(stream, ["split", start, stop, key])

    def sample(above, site, weights, length):
        ends = ar.thresholds(weights)
        weighted = {above.record(0, n) for n, end in enumerate(ends) if end > [0, *ends][n]}
        for cell, first in above.substitutes:
            cell.allowed = sorted(n - first for n in weighted if 0 <= n - first < cell.size)
        stream = above.reordered(length, lambda e, i: ar.weighted(site.key(e), ends, i))
        halves = [end // ar.WORD for end in ends] + [end % ar.WORD for end in ends]
        return _noted(
            replace(stream, shuffled=True, scatters=True),
            ["sample", length, ar.digest_bytes(ar.packed("I", halves))],
        )

    def repeat_each(above, site, n):
        def repeated(items):
            return [replace(item, path=(*item.path, k)) for item in items for k in range(n)]

        if not isinstance(above, Indexed) or above.lanes > 1:
            return _dependent(above, site, repeated, ["repeat_each", n])
        edges = above.edges and tuple(edge * n for edge in above.edges)
        stream = above.reordered(above.length * n, lambda _, index: index // n, edges)
        return _noted(stream, ["repeat_each", n])

    def partition(above, site, index, hosts):
        if isinstance(above, Indexed):
            stream = replace(
                _sliced(above, range(index, above.length, hosts)), shuffled=above.shuffled
            )
        else:
            stream = replace(_windows(above, site), own=(index, hosts))
        return _noted(replace(stream, partition=(index, hosts)), ["partition", index, hosts])

    def map(above, site, fn, field=None, batched=False, seed_globals=False):
        def call(value, *_):
            return fn([value])[0] if batched else fn(value)

        if getattr(fn, "__name__", "") == "by_column":  # `expected_rows` does its work.
            return above
        draws = getattr(fn, "__name__", "").endswith("use_globals")
        return _mapping(above, site, call, field, draws)

    def random_map(above, site, fn):
        return _mapping(above, site, lambda x, data, _: fn(x, ar.generator(data)), None, False)

    def map_with_context(above, site, fn):
        def call(value, data, item):
            root = int.from_bytes(data[24:], "little")
            seeds = SimpleNamespace(
                seed=lambda name: ar.digest("own", root, [site.partition[0]], name) >> 32,
                shared_seed=lambda name: ar.digest("shared", root, name) >> 32,
            )
            place = {"epoch": item.epoch, "position": item.position, "shard": site.partition}
            return fn(value, SimpleNamespace(rng=ar.generator(data), seeds=seeds, **place))

        return _mapping(above, site, call, None, False)

    def attach(above, site, name, other, count=None):
        other = interpret(other, site.seed, f"{site.branch}/{name}")

        def apply(item):
            if item.value is FAILED:
                return item
            path, drawn = (*item.path, *_ATTEMPTS), []
            for number in range(item.position * (count or 1), (item.position + 1) * (count or 1)):
                cycle, place = divmod(number, other.length)
                key = ar.fold(site.key(item.epoch), *ar.words(cycle, *path))
                data = ar.entropy(site.seed, site.salt, item.epoch, number, *path)
                index = ar.permute(key, other.length, place)
                drawn.append(other.at(item.epoch, index, int.from_bytes(data[:7], "little")))
            values = [each.value for each in drawn]
            if any(value is FAILED for value in values):
                return replace(item, value=FAILED)
            records = sum((each.records for each in drawn), item.records)
            value = {**item.value, name: values if count else values[0]}
            return replace(item, value=value, records=records)

        return above.each(apply)

    def exclude(above, site, records, skip):
        """Only with `skip`, after the last batch of a pipeline that has one source."""
        return replace(above, skipped=frozenset(records))

    def profile(above, site):
        return above

    def on_error(above, site, action):
        if action == "skip":
            return _dependent(
                above, site, lambda items: [i for i in items if i.value is not FAILED], ["skip"]
            )

        cell = SimpleNamespace(allowed=None, size=above.size)

        def substitute(item):
            planned = item
            for attempt in range(16):
                if item.value is FAILED:
                    data = ar.entropy(site.seed, site.salt, item.epoch, item.position, attempt)
                    index = (number := int.from_bytes(data[:16], "little")) % above.length
                    if cell.allowed and above.record(0, index) not in cell.allowed:
                        records = [above.record(0, n) for n in range(above.length)]
                        index = records.index(cell.allowed[number % len(cell.allowed)])
                    _ATTEMPTS.append(attempt)
                    try:
                        item = above.at(item.epoch, index, item.position)
                    finally:
                        _ATTEMPTS.pop()
            if item.value is FAILED:
                raise Barren
            return replace(item, records=planned.records, measures=planned.measures)

        return replace(above.each(substitute), substitutes=[*above.substitutes, (cell, 0)])

    def filter(above, site, fn, window=None):
        step = _each_good(lambda item: [item] if fn(copy.deepcopy(item.value)) else [])
        return _dependent(above, site, step, ["filter"], window)

    def map_many(above, site, fn, window=None):
        def together(items):
            good = [copy.deepcopy(item.value) for item in items if item.value is not FAILED]
            made = iter(fn(good) if good else ())
            return [i if i.value is FAILED else replace(i, value=next(made)) for i in items]

        return _dependent(above, site, together, ["map_many"], window)

    def flat_map(above, site, fn, window=None):
        def expand(item):
            values = map(copy.deepcopy, fn(copy.deepcopy(item.value)))
            return [replace(item, value=v, path=(*item.path, n)) for n, v in enumerate(values)]

        return _dependent(above, site, _each_good(expand), ["flat_map"], window)

    def pack(above, site, length, split=False, too_long="error", pad=0, window=None, **options):
        most, spare = options.get("max_segments") or math.inf, options.get("spare", 0)
        widths = length if isinstance(length, dict) else {"tokens": length}

        def fitted(item):
            lengths = {field: len(item.value[field]) + spare for field in widths}
            if too_long == "skip" and any(lengths[field] > widths[field] for field in widths):
                return [0]
            return [lengths[f] if split else min(lengths[f], widths[f]) for f in widths]

        def in_step(items):
            lengths = [fitted(item)[0] for item in items]
            for row in (ar.cut_rows if split else ar.fitted_rows)(lengths, length, most):
                pieces = [(items[d], list(run)) for d, run in groupby(row, lambda pair: pair[0])]
                segments = [i.value["tokens"][run[0][1] : run[-1][1] + 1] for i, run in pieces]
                value = _packed(list(filter(len, segments)), length, pad)
                yield [i for i, _ in pieces], value, [len(run) for _, run in pieces]

        def apart(items):
            items = [item for item in items if any(fitted(item))]
            for row in ar.budgeted_rows(list(map(fitted, items)), list(widths.values()), most):
                own, value = [items[d] for d in row], {}
                for field, width in widths.items():
                    segments = [item.value[field][:width] for item in own]
                    value |= _packed(segments, width, pad, field, f"{field}_")
                yield own, value, [dict(zip(widths, fitted(i), strict=True)) for i in own]

        def pack_window(items):
            outputs = []
            for own, value, measures in (apart if isinstance(length, dict) else in_step)(items):
                kept = {field: [i.value[field] for i in own] for field in options.get("keep", ())}
                outputs.append(_joined(value | kept, own, measures, len(outputs)))
                if not isinstance(length, dict):
                    runs = [[i.position] * n for i, n in zip(own, measures, strict=True)]
                    outputs[-1] = replace(outputs[-1], runs=tuple(p for run in runs for p in run))
            return outputs

        stated = sorted(map(list, length.items())) if isinstance(length, dict) else length
        ordering, width = ["pack", stated, split, too_long], sum(widths.values())
        ordering += [options.get("max_segments"), spare] if spare or most < math.inf else []
        default = min(max(4 * width, 1024), 8192)
        default = min(max(width // 4, 256), 2048) if site.lane else default
        windows = _dependent(above, site, pack_window, ordering, window, default)
        if isinstance(windows, Cut) and isinstance(windows.above, Mix):
            windows = replace(windows, above=replace(windows.above, packed=True))
        return replace(windows, packs=True, width=width)

    def combine(above, site, measure, budget=None, arrange=None, window=None):
        above, measure_of = _measuring(above, measure)

        def rows(items):
            measures, first = list(map(measure_of, items)), items[0]
            if arrange:
                draw = ar.entropy(site.seed, site.salt, first.epoch, first.position, *first.path)
                return arrange(measures, ar.generator(draw))
            if isinstance(budget, dict):
                measures = [[measure[key] for key in budget] for measure in measures]
                return ar.budgeted_rows(*ar.in_units(measures, budget.values()))
            return ar.budgeted_rows(*ar.in_units([[measure] for measure in measures], [budget]))

        def step(items):
            lists = [[items[n] for n in row] for row in items and rows(items) if row]
            values = [[copy.deepcopy(item.value) for item in own] for own in lists]
            measures = [map(measure_of, own) for own in lists]
            return list(map(_joined, values, lists, measures, count()))

        if isinstance(budget, dict):
            ordering = ["combine", sorted([key, float(limit)] for key, limit in budget.items())]
        else:
            ordering = ["combine", budget and float(budget)]
        default = 1024 if site.lane else 4096
        return replace(_dependent(above, site, step, ordering, window, default), packs=True)

    def bucket(above, site, sizes, pad=0, window=None, remainder="pad", too_long="error", **_):
        def boundary(item):
            return min((b for b in sizes if b >= len(item.value["tokens"])), default=None)

        def padded(item):
            value = dict(item.value)
            for name in value.keys() - {"id"}:
                spare = boundary(item) - len(value[name])
                value[name] = np.pad(value[name], (0, spare), constant_values=pad)
            return replace(item, value=value)

        def step(items):
            sort = _sorted_by(boundary, sizes.get, remainder, sorted(sizes))
            return list(map(padded, sort(filter(boundary, items))))

        changes = [word for word in (too_long, remainder) if word in ("skip", "drop")]
        ordering = ["bucket", sorted(sizes.items()), *changes]
        stream = _dependent(
            above, site, step, ordering, window, max(32 * sum(sizes.values()), 1024)
        )
        return replace(stream, batched=True)

    def group(above, site, key, size, remainder="pad", window=None, **_):
        one = isinstance(size, int)
        above, key_of = _measuring(above, key)
        step = _sorted_by(key_of, lambda k: size if one else size[k], remainder)
        stated = size if one else sorted([str(k), n] for k, n in size.items())
        default = max(256 * size if one else 32 * sum(size.values()), 1024)
        ordering = ["group", stated, remainder == "drop"]
        if isinstance(above, Indexed) and not callable(key) and not window:
            return _noted(_epoch_groups(above, site, step, key), ordering)
        return _dependent(above, site, step, ordering, window, default)

    def batch(above, site, size=1, remainder="keep", collate=None, microbatches=1, balance=None):
        above = _as_items(above, site)
        if above.lanes > 1 and not isinstance(above, Indexed):
            own = [(lane, above.lanes) for lane in range(above.lanes)]
            recipe = Recipe(site.calls)
            parts = [interpret(recipe, site.seed, site.branch, lane, site.choices) for lane in own]
            kept = WHOLE, above.identities, above.orderings, parts[0].layouts
            above = Lanes(*kept, endless=True, parts=parts, size=size)
        above = replace(above, microbatches=microbatches or 1, balance=balance)
        return replace(above, batch=(size, remainder), batched=True)


def _kind(call):
    if call.verb == "map" and call.options.get("seed_globals"):
        return "seeded map"
    return "skip" if call.args == ("skip",) else call.verb


def interpret(recipe, seed, branch="", lane=None, choices=None):
    stream, kinds = Stream(), []
    for call in recipe.calls:
        kind, partition = _kind(call), stream.partition
        apart = partition if partition[1] > 1 else ()
        if (
            lane
            and kind != "shuffle"
            and (kind == "mix" or (kinds and not isinstance(stream, Indexed)))
        ):
            apart += lane[:1]
        salt = ar.digest(branch, kind, kinds.count(kind), *apart)
        site = Site(seed, branch, salt, partition, lane, recipe.calls[: len(kinds)], choices)
        stream = getattr(Stages, call.verb)(stream, site, *call.args, **call.options)
        stream.branch = branch
        kinds.append(kind)
    return stream


def run(recipe, seed, choices=()):
    carry = {name: list(numbers) for name, numbers in choices}
    stream = interpret(recipe, seed, choices=dict(carry))
    stream.begin(carry)
    return Steps(stream, seed, carry)
