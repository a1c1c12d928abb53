"""The data and the user functions of the law tests. Workers import this, so it imports little.

A document is `{"id": int, "tokens": int32 array}`. The functions edit their argument in place, and
draw only raw bits, which are the same in every release of NumPy.
"""

import os
import random
import threading
from dataclasses import dataclass

import numpy as np


def document(number):
    return {"id": number, "tokens": np.arange(number * 7 % 10, dtype=np.int32) + number % 10**6}


class Table(dict):
    """Columns, which a batch gathers in one go."""

    def __init__(self, length, first=0):
        ids = np.arange(first, first + length)
        super().__init__(id=ids, tokens=(ids[:, None] + np.arange(3)).astype(np.int32))
        self.shown = f"Table({length}, {first})"

    def __repr__(self):
        return self.shown


class Listed(list):
    def __init__(self, length, first=0):
        super().__init__(map(document, range(first, first + length)))
        self.shown = f"Listed({length}, {first})"

    def __repr__(self):
        return self.shown


@dataclass
class Stored:
    """Documents in blocks, with their lengths and an identity."""

    length: int
    first: int
    blocks: object

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return document(range(self.first, self.first + self.length)[index])

    @property
    def lengths(self):
        return [len(self[index]["tokens"]) for index in range(self.length)]

    @property
    def identity(self):
        return f"from {self.first}"


class Compressed(Stored):
    def read_block(self, start, stop):
        return [self[index] for index in range(start, stop)]


class Unruly(Stored):
    """Each bulk read reuses the memory of the one before."""

    def __getitems__(self, indices):
        arrays = vars(self).setdefault(threading.get_ident(), {})
        records = [self[index] for index in indices]
        for row, record in enumerate(records):
            reused = arrays.setdefault(row, np.zeros(10, np.int32))[: len(record["tokens"])]
            reused[:], record["tokens"] = record["tokens"], reused
        return records


class Wrapper:
    """Forwards attributes, but has records of its own."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return object.__getattribute__(object.__getattribute__(self, "inner"), name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return shift(self.inner[index])

    def __repr__(self):
        return f"Wrapper({self.inner})"

    def __reduce__(self):
        return Wrapper, (self.inner,)


def read_part(part):
    """Part 120 holds no document, and part 123 holds three."""
    for number in range(part % 10):
        yield document(10 * part + number)


def shift(sample):
    sample["tokens"] += 1
    return sample


def double(tokens):
    tokens *= 2
    return tokens


def jitter(sample, rng):
    sample["tokens"] += rng.bit_generator.random_raw() % 1000
    return sample


def stamp(sample, context):
    seeds = context.seeds.shared_seed("a") + context.seeds.seed("b")
    sample["tokens"] += 100 * context.epoch + context.position + seeds % 100 + context.shard[0]
    return jitter(sample, context.rng)


def use_globals(sample):
    sample["tokens"] += random.getrandbits(8) + int(np.random.randint(256))
    return sample


def _mark(sample):
    return int(sample["tokens"].sum()) + int(sample.get("id", 0))


def fragile(sample):
    if _mark(sample) % 5 == 0:
        raise ValueError("a bad record")
    return sample


def most(sample):
    kept = _mark(sample) % 4 != 0
    sample["tokens"][:] = -1
    return kept


def few(sample):
    return _mark(sample) % 5 == 1


def shift_all(samples):
    return list(map(shift, samples))


def all_fragile(samples):
    return list(map(fragile, samples))


def all_use_globals(samples):
    return list(map(use_globals, samples))


def by_company(samples):
    """Each result shows how many samples came with it, so that another grouping cannot pass."""
    return [shift(sample) if len(samples) % 2 else sample for sample in samples]


def third(sample):
    return _mark(sample) % 3


def copies(sample):
    for _ in range(_mark(sample) % 4):
        yield shift(sample)


def absorb(sample):
    """Takes the attached documents out, and leaves a trace of each in the tokens."""
    for name in [name for name in sample if name.startswith("extra")]:
        attached = sample.pop(name)
        for place, other in enumerate(attached if isinstance(attached, list) else [attached], 1):
            sample["tokens"] += place * _mark(other) % 1000
    return sample


def cost(measures):
    lengths = [each["tokens"] if isinstance(each, dict) else each for each in measures]
    return (np.array(lengths) ** 2).sum() / 7


def by_column(batch):
    """Microbatches as one axis, column after column, so that shards' rows join end to end."""
    if isinstance(batch, tuple):
        return batch._make(map(by_column, batch))
    if isinstance(batch, dict):
        return {name: by_column(field) for name, field in batch.items()}
    if isinstance(batch, list):
        return [row for column in zip(*batch, strict=True) for row in column]
    return batch.swapaxes(0, 1).reshape(-1, *batch.shape[2:])


def as_document(row):
    return {"id": _mark(row), "tokens": row["tokens"][row["segment_ids"] > 0]}


def size(sample):
    return len(sample["tokens"])


def sizes(sample):
    sample["tokens"] += 1
    return {"tokens": size(sample), "seconds": _mark(sample) % 5 / 10}


def by_lot(measures, rng):
    """Lists of two or three, by measure and by lot. The last sample of some windows is left out."""
    lots = [(measure, int(rng.bit_generator.random_raw())) for measure in measures]
    order, each = sorted(range(len(lots)), key=lots.__getitem__), 2 + lots[0][1] % 2
    order = order[:-1] if len(order) % 3 == 0 else order
    return [order[start : start + each] for start in range(0, len(order), each)]


def join(samples):
    """One document, whose id shows which samples it was made of, and in what order."""
    marks = sum(n * _mark(shift(sample)) for n, sample in enumerate(samples, 1))
    return {"id": marks % 10**6, "tokens": np.concatenate([s["tokens"] for s in samples])[:9]}


def as_pair(sample):
    tokens = sample["tokens"]
    return {"tokens": tokens, "targets": tokens[: _mark(sample) % 4] + 1, "tag": _mark(sample)}


def fold(row):
    """A packed row as a document, whose id shows every value of every field."""
    values = np.concatenate([row[field] for field in sorted(row)]).astype(np.int64)
    return {"id": int(values @ np.arange(len(values))) % 10**6, "tokens": row["tokens"]}


def merge(pair):
    tokens = np.concatenate([pair["left"]["tokens"][:4], pair["right"]["tokens"][:4]])
    return {"id": _mark(pair["left"]) + _mark(pair["right"]), "tokens": tokens}


@dataclass
class Log:
    """Lines that any process or thread can add to."""

    path: object

    def add(self, *fields):
        file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        try:
            os.write(file, (" ".join(map(str, fields)) + "\n").encode())
        finally:
            os.close(file)

    def lines(self):
        return self.path.read_text().splitlines() if self.path.exists() else []

    def numbers(self):
        return sorted(map(int, self.lines()))


def note_visit(log, source, sample, context):
    log.add(source, sample["id"], context.epoch, context.position)
    return sample


FLAKY = 4


def time_out_once(folder, sample):
    """Fails `FLAKY` times in all, in whichever process first meets such a record."""
    if (kind := sample["id"] % 11) < FLAKY:
        try:
            (folder / str(kind)).touch(exist_ok=False)
        except FileExistsError:
            return sample
        raise TimeoutError
    return sample
