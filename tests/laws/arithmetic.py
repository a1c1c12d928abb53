"""The arithmetic of docs/formats.md, on Python integers and lists. It uses none of the package."""

import hashlib
import json
import math
import struct
from bisect import bisect_right
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

WORD = 2**32


def scramble(x):
    x = (x ^ x >> 16) * 0x21F0AAAD % WORD
    x = (x ^ x >> 15) * 0x735A2D97 % WORD
    return x ^ x >> 15


def fold(key, *words):
    a, b = key
    for word in words:
        a = scramble(a ^ word)
        b = scramble((a + b + 0x61C88647) % WORD)
        a ^= b
    return a, b


def words(*numbers):
    return [word for number in numbers for word in (number % WORD, number // WORD)]


def key(*numbers):
    return fold((0x243F6A88, 0x13198A2E), *words(*numbers))


def digest_bytes(data):
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def digest(*values):
    return digest_bytes(json.dumps(values, separators=(",", ":")).encode())


def packed(code, numbers):
    return struct.pack(f"<{len(numbers)}{code}", *numbers)


@lru_cache(1024)
def _sorted_by_hash(k, n):
    return sorted(range(n), key=lambda i: fold(k, i)[1])


def permute(k, n, i):
    if n <= 1024:
        return _sorted_by_hash(k, n)[i]
    bits = (n - 1).bit_length()
    lows, highs = 2 ** (bits // 2), 2 ** (bits - bits // 2)
    while True:
        high, low = divmod(i, lows)
        for r in range(3):
            a, b = fold(k, r)
            high ^= scramble(low ^ a) % highs
            low ^= scramble(high ^ b) % lows
        if (i := high * lows + low) < n:
            return i


@lru_cache(64)
def block_shuffle(k, edges, group, lanes):
    """The record at each position."""
    blocks = [range(a, b) for a, b in pairwise(edges)]
    count, length = len(blocks), edges[-1]
    slots = [None] * count
    for number, block in enumerate([0, count - 1][:count]):
        slots[permute(fold(k, 0), count, number)] = block
    free = [slot for slot in range(count) if slots[slot] is None]
    for rank, slot in enumerate(free):
        slots[slot] = 1 + permute(fold(k, 1), count - 2, rank)
    line = [(slot, record) for slot, block in enumerate(slots) for record in blocks[block]]

    order, start = [None] * length, 0
    for lane in range(lanes):
        stretch, groups = line[start : start + len(range(lane, length, lanes))], {}
        for slot, record in stretch:
            groups.setdefault((slot - stretch[0][0]) // group, []).append(record)
        mixed = []
        for records in groups.values():
            own, n = fold(k, 2, *words(start)), len(records)
            mixed += [records[permute(own, n, i)] for i in range(n)]
            start += n
        order[lane::lanes] = mixed
    return order


def common_edges(parts):
    edges, *others = sorted(parts, key=len, reverse=True)
    most = len(edges) - 1
    for other in others:
        common = tuple(sorted(set(edges) & set(other)))
        if 16 * (len(common) - 1) >= most:
            edges = common
    return edges


def layout(edges):
    sizes = [b - a for a, b in pairwise(edges)]
    runs = [(n, size) for n, size in enumerate(sizes) if not n or size != sizes[n - 1]]
    return digest_bytes(packed("q", [number for run in runs for number in run]))


def _running(weights):
    totals = list(accumulate((Fraction(float(weight)) for weight in weights), initial=0))
    return [total / totals[-1] for total in totals]


def split_edges(fractions, length):
    return [round(length * part) for part in _running(fractions)]


def thresholds(weights):
    totals = list(accumulate(weight / max(weights) for weight in weights))
    return [math.floor(total / totals[-1] * 2**52) for total in totals]


def weighted(k, ends, position):
    a, b = fold(k, *words(position))
    return bisect_right(ends, (a >> 12) * WORD + b)


def shares(weights):
    return [b - a for a, b in pairwise(math.floor(WORD * part) for part in _running(weights))]


def owner(k, part_shares, n):
    turn, place = divmod(n, 256)
    number = 256 * turn + permute(fold(k, *words(turn)), 256, place)
    return bisect_right(list(accumulate(part_shares)), (number * 0x9E3779B9 + k[0]) % WORD)


def cut_rows(lengths, width, most=math.inf):
    """Rows of (document, token) pairs."""
    rows = []
    for document, length in enumerate(lengths):
        for t in range(length):
            if not rows or len(rows[-1]) == width or len({document, *dict(rows[-1])}) > most:
                rows.append([])
            rows[-1].append((document, t))
    return rows


def fitted_rows(lengths, width, most=math.inf):
    fewest = max(sum(lengths) / width, np.count_nonzero(lengths) / most)
    rows = [[] for _ in range(math.ceil(fewest))]

    def room(row):
        return width - sum(lengths[document] for document in row)

    for document in sorted(range(len(lengths)), key=lambda d: -lengths[d]):
        if length := lengths[document]:
            fitting = [row for row in rows if room(row) >= length and len(row) < most]
            fitting.sort(key=room)
            if not fitting:
                rows.append([document])
            else:
                fitting[-1 if room(fitting[-1]) >= 4 * length else 0].append(document)
    rows.sort(key=lambda row: row[0])
    return [[(d, t) for d in sorted(row) for t in range(lengths[d])] for row in rows]


def balanced(rows, cost, microbatches):
    """The rows of one lane, in the order that `balance=` gives them."""
    ranked, size, ordered = sorted(rows, key=lambda row: -cost(row)), len(rows) // microbatches, []
    for start in range(0, len(rows), size):
        count = math.gcd(size, 2**62)
        shards = [(0.0, [])] * count
        for first in range(start, start + size, count):
            cheapest = sorted(range(count), key=lambda number: shards[number][0])
            for number, row in zip(cheapest, ranked[first:], strict=False):
                shards[number] = shards[number][0] + cost(row), [*shards[number][1], row]
        while len(shards) > 1:
            shards.sort(key=lambda shard: -shard[0])
            pairs = zip(shards[: len(shards) // 2], shards[::-1], strict=False)
            shards = [(a[0] + b[0], a[1] + b[1]) for a, b in pairs]
        ordered += shards[0][1]
    return ordered


def in_units(measures, budget):
    units = [Fraction(2) ** (math.floor(math.log2(limit)) - 39) for limit in budget]
    widths = [Fraction(limit) // unit for limit, unit in zip(budget, units, strict=True)]
    return [
        [min(-(-Fraction(m) // u), w) for m, u, w in zip(own, units, widths, strict=True)]
        for own in measures
    ], widths


def budgeted_rows(sizes, widths, most=math.inf):
    """Rows of documents, for a window of one run."""

    def bulk(row):
        return sum(sizes[d][k] * 2**20 // width for d in row for k, width in enumerate(widths))

    def needed(row):
        return [-(-sum(sizes[d][k] for d in row) // width) for k, width in enumerate(widths)]

    documents = range(len(sizes))
    rows = [[] for _ in range(max(1, *needed(documents), math.ceil(len(sizes) / most)))]
    for document in sorted(documents, key=lambda d: -bulk([d])):
        fitting = [row for row in rows if max(needed([*row, document])) <= 1 and len(row) < most]
        if not fitting:
            rows.append([document])
        elif max(needed(min(fitting, key=bulk) + 4 * [document])) <= 1:
            min(fitting, key=bulk).append(document)
        else:
            max(fitting, key=bulk).append(document)
    return [sorted(row) for row in sorted(rows) if row]


def entropy(*numbers):
    return hashlib.blake2b(packed("Q", numbers), digest_size=32).digest()


class _Seed(np.random.bit_generator.ISeedSequence):
    def __init__(self, data):
        self.data = data

    def generate_state(self, n_words, dtype=None):
        return np.array(struct.unpack("<4Q", self.data), np.uint64)


def generator(data):
    return np.random.Generator(np.random.PCG64(_Seed(data)))
