"""What each stage means, in the reference."""

import copy
import random
from dataclasses import replace
from itertools import accumulate, groupby
from types import SimpleNamespace

import numpy as np

from tests.laws import arithmetic as ar
from tests.laws.streams import (
    FAILED,
    WHOLE,
    Barren,
    Cut,
    Indexed,
    Item,
    Mix,
    Read,
    Site,
    Stream,
    Windows,
)


def _noted(stream, ordering):
    return replace(stream, orderings=(*stream.orderings, ordering))


def _windows(above, site):
    if isinstance(above, Windows):
        return above
    kept = above.partition, above.identities, above.orderings, above.layouts
    return Cut(*kept, endless=above.endless, site=site, above=above)


def _dependent(above, site, step, ordering, window=None, default=256):
    return _noted(_windows(above, site).through(step, window, default), ordering)


def _each_good(fn):
    """A window's step that gives `fn(item)` for each item, and hands failures on."""
    return lambda items: [o for i in items for o in ([i] if i.value is FAILED else fn(i))]


def _mapping(above, site, call, field, seed_globals):
    def apply(item):
        if item.value is FAILED:
            return item
        numbers = site.seed, site.salt, item.epoch, item.position, *item.path
        value = copy.deepcopy(item.value)
        saved = seed_globals and random.getstate()
        if seed_globals:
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
    streams = [interpret(part, site.seed, f"{site.branch}#{n}") for n, part in enumerate(parts)]
    return streams, {
        "identities": ([stream.identities for stream in streams],),
        "layouts": tuple(layout for s in streams if s.length for layout in s.layouts),
        "compressed": any(stream.compressed for stream in streams),
    }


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

        def at(epoch, index, position):
            value = {name: data[name][index] for name in data} if columns else data[index]
            return Item(value, (index,), epoch, position)

        identity = [length, *([data.identity] if hasattr(data, "identity") else [])]
        stream = Indexed(identities=(identity,), length=length, at=at, edges=edges)
        return replace(stream, compressed=hasattr(type(data), "read_block"))

    def stream(_, site, parts, read, interleave=1, window=None):
        identity = [len(parts), ar.digest([f"part {part}" for part in parts])]
        stream = Read(identities=(identity,), site=site, asked=window, default=1024)
        stream = replace(stream, parts=parts, reader=read, slots=min(interleave, len(parts)))
        return _noted(stream, ["stream", interleave])

    def concat(_, site, parts):
        streams, shared = _numbered(site, parts)
        places = [(stream, index) for stream in streams for index in range(stream.length)]
        edges = (0,)
        for stream in streams:
            if stream.length and edges:
                edges = stream.edges and (*edges, *(edges[-1] + e for e in stream.edges[1:]))

        def at(epoch, index, position):
            return places[index][0].at(epoch, places[index][1], position)

        stream = Indexed(length=len(places), at=at, edges=edges, **shared)
        return _noted(stream, ["concat", *(part.orderings for part in streams)])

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
        return _noted(stream, ["zip", *(part.orderings for part in streams)])

    def mix(_, site, parts, weights, length=None):
        streams = {}
        for name in sorted(parts):
            escaped = "".join(f"%{ord(c):02X}" if c in "%/:#" else c for c in name)
            branch = f"{site.branch}/{escaped}"
            streams[branch] = interpret(parts[name], site.seed, branch)
        phases = weights if 0 in weights else {0: weights}
        schedule = {n: ar.shares([w.get(p, 0) for p in sorted(parts)]) for n, w in phases.items()}
        partition = min({stream.partition for stream in streams.values()} - {WHOLE}, default=WHOLE)
        stream = Mix(partition, length=length, endless=length is None)
        return _noted(replace(stream, site=site, parts=streams, schedule=schedule), ["mix", length])

    def shuffle(above, site, blocks=None, lanes=1):
        above = _noted(above, ["shuffle", blocks, lanes])
        if isinstance(above, Read):
            return replace(above, shuffles=(*above.shuffles, site))
        if blocks is None:
            length = above.length
            return above.reordered(length, lambda e, i: ar.permute(site.key(e), length, i))
        stream = above.reordered(
            above.length, lambda e, i: ar.block_shuffle(site.key(e), above.edges, blocks, lanes)[i]
        )
        return replace(stream, lanes=lanes, layouts=(ar.layout(above.edges),))

    def subset(above, site, index):
        if isinstance(index, slice):
            picked = range(above.length)[index]
            return _noted(_sliced(above, picked), ["slice", picked.start, picked.step, len(picked)])
        listed = [number % above.length for number in index]
        stream = above.reordered(len(listed), lambda _, i: listed[i])
        return _noted(stream, ["pick", ar.digest_bytes(ar.packed("q", listed))])

    def split(above, site, fractions, key=0, *, which):
        start, stop = ar.split_edges(fractions, above.length)[which : which + 2]
        k = ar.key(ar.digest("split", key))
        stream = above.reordered(stop - start, lambda _, i: ar.permute(k, above.length, start + i))
        return _noted(stream, ["split", start, stop, key])

    def sample(above, site, weights, length):
        ends = ar.thresholds(weights)
        stream = above.reordered(length, lambda e, i: ar.weighted(site.key(e), ends, i))
        halves = [end // ar.WORD for end in ends] + [end % ar.WORD for end in ends]
        return _noted(stream, ["sample", length, ar.digest_bytes(ar.packed("I", halves))])

    def repeat_each(above, site, n):
        edges = above.edges and tuple(edge * n for edge in above.edges)
        stream = above.reordered(above.length * n, lambda _, index: index // n, edges)
        return _noted(stream, ["repeat_each", n])

    def partition(above, site, index, hosts):
        if isinstance(above, Indexed):
            stream = _sliced(above, range(index, above.length, hosts))
        else:
            stream = replace(_windows(above, site), own=(index, hosts))
        return _noted(replace(stream, partition=(index, hosts)), ["partition", index, hosts])

    def map(above, site, fn, field=None, seed_globals=False):
        return _mapping(above, site, lambda value, *_: fn(value), field, seed_globals)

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

    def profile(above, site):
        return above

    def on_error(above, site, action):
        if action == "skip":
            return _dependent(
                above, site, lambda items: [i for i in items if i.value is not FAILED], ["skip"]
            )

        def substitute(item):
            planned = item.records
            for attempt in range(16):
                if item.value is FAILED:
                    data = ar.entropy(site.seed, site.salt, item.epoch, item.position, attempt)
                    index = int.from_bytes(data[:16], "little") % above.length
                    item = above.at(item.epoch, index, item.position)
            if item.value is FAILED:
                raise Barren
            return replace(item, records=planned)

        return above.each(substitute)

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

    def pack(above, site, width, fields, split=False, too_long="error", pad=0, window=None, **_):
        def pack_window(items):
            lengths = [len(item.value["tokens"]) for item in items]
            if not split:
                cut = {"truncate": width, "skip": 0}.get(too_long)
                lengths = [length if length <= width else cut for length in lengths]
            outputs = []
            for offset, row in enumerate(
                (ar.cut_rows if split else ar.fitted_rows)(lengths, width)
            ):
                segments = [list(run) for _, run in groupby(row, key=lambda pair: pair[0])]
                spare = width - len(row)
                value = {
                    "tokens": [items[d].value["tokens"][t] for d, t in row] + [pad] * spare,
                    "segment_ids": [n for n, s in enumerate(segments, 1) for _ in s] + [0] * spare,
                    "positions": [n for s in segments for n in range(len(s))] + [0] * spare,
                }
                value = {name: np.array(numbers, np.int32) for name, numbers in value.items()}
                records = sum((items[segment[0][0]].records for segment in segments), ())
                first = items[row[0][0]]
                outputs.append(Item(value, records, first.epoch, first.position, (offset,)))
            return outputs

        ordering, default = ["pack", width, split, too_long], min(max(4 * width, 1024), 8192)
        return _dependent(above, site, pack_window, ordering, window, default)

    def bucket(above, site, sizes, pad=0, window=None, **_):
        def padded(item, boundary, members):
            value = dict(item.value)
            for name in value.keys() - {"id"}:
                value[name] = np.pad(
                    value[name], (0, boundary - len(value[name])), constant_values=pad
                )
            return replace(item, value=value, bucket=(boundary, sizes[boundary], len(members)))

        def sort_window(items):
            waiting, batches = {boundary: [] for boundary in sorted(sizes)}, []
            for item in items:
                boundary = min(b for b in sizes if b >= len(item.value["tokens"]))
                waiting[boundary].append(item)
                if len(waiting[boundary]) == sizes[boundary]:
                    batches.append((boundary, waiting[boundary]))
                    waiting[boundary] = []
            batches += waiting.items()
            return [padded(item, b, members) for b, members in batches for item in members]

        ordering, default = ["bucket", sorted(sizes.items())], max(32 * sum(sizes.values()), 1024)
        return _dependent(above, site, sort_window, ordering, window, default)

    def batch(above, site, *_, **__):
        return above


def _kind(call):
    if call.verb == "map" and call.options.get("seed_globals"):
        return "seeded map"
    return "skip" if call.args == ("skip",) else call.verb


def interpret(recipe, seed, branch=""):
    stream, kinds = Stream(), []
    for call in recipe.calls:
        kind, partition = _kind(call), stream.partition
        salt = ar.digest(branch, kind, kinds.count(kind), *(partition if partition[1] > 1 else ()))
        site = Site(seed, branch, salt, partition)
        stream = getattr(Stages, call.verb)(stream, site, *call.args, **call.options)
        kinds.append(kind)
    return stream
