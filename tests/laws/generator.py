"""Random small pipelines. To add a stage, add it to `STAGES` here and its meaning to `stages.py`.

A stage is tried wherever it falls, and left out where the package refuses it. `test_generator.py`
shows that the combinations that matter are still reached.
"""

import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from random import Random

import functional_loader as fl
from tests.laws import material as m
from tests.laws.recipe import BEGIN, Recipe, build, every_call, parts_of
from tests.laws.stages import interpret, run
from tests.laws.streams import Barren

STEPS = 14


class Dice(Random):
    threads = False
    """Whether the pipeline must be able to run in threads, which one with global draws cannot."""

    def __call__(self, *options):
        return self.choice(options)

    def window(self):
        return self(None, None, 1, 2, 3, 5, 8)

    def weights(self, count):
        weights = [self(0, 0.1, 1, 1, 2.5) for _ in range(count)]
        return weights if any(weights) else [1] * count

    def slice(self, n):
        return slice(self(None, 1, n // 3), self(None, -1, n), self(None, None, 2, 3))


def _lengths(r, d):
    """A substitute has a length of its own, and so has a sample that a map has shortened."""
    changed = any(c.verb in ("on_error", "pack") for c in every_call(r))
    return d(None, None if changed else True)


def _pack(r, d, n):
    how = d({"split": True}, {"too_long": "truncate"}, {"too_long": "skip"})
    options = {"pad": d(0, -1), "window": d.window(), "lengths": _lengths(r, d)}
    options["max_segments"] = d(None, None, 1, 2)
    options["spare"] = d(0, 0, 2) if options["lengths"] else 0
    return r.pack(d(4, 8, 8), fields=["tokens"], **how, **options)


def _pack_pairs(r, d, n):
    options = {"keep": ["tag"], "max_segments": d(None, 2), "window": d.window()}
    pairs, too_long = r.map(m.as_pair), d("truncate", "skip")
    apart = pairs.pack({"tokens": 8, "targets": d(2, 4)}, too_long=too_long, **options)
    return d(apart, apart, pairs.pack(8, fields=["tokens"], split=True, **options)).map(m.fold)


def _stated(r, d, *entries):
    """One of `entries` for each record, and for a mix a dict of those by part."""
    first = r.calls[0]
    if first.verb == "mix":
        return {name: _stated(part, d, *entries) for name, part in first.args[0].items()}
    return d.choices(entries, k=getattr(interpret(Recipe([first]), 0), "size", 0))


def _combine(r, d, n):
    choices = [(m.size, 12), (m.sizes, {"tokens": 16, "seconds": 0.6})]
    stated = _stated(r, d, 0, 0.1, 0.2, 0.5, 0.7), 0.7
    measure, budget = d(*choices, *(3 * [stated] if accepted(lambda: r.combine(*stated)) else []))
    if measure is not m.sizes and d(True, False):
        return r.combine(measure, arrange=m.by_lot, window=d.window()).map(m.join)
    return r.combine(measure, budget, window=d.window()).map(m.join)


def _attach(r, d, n):
    length, first = d(1, 3, 40), 100 * d.randrange(50)
    other = BEGIN.source(d(m.Listed(length, first), m.Compressed(length, first, 2)))
    other = d(other, other[::-1].random_map(m.jitter), other.sample([1] * length, 5))
    name, count = f"extra{len(r.calls)}", d(None, None, 1, 3)
    sound = r.attach(name, other, count).map(m.absorb)
    failing = r.attach(name, other.map(m.fragile), count).on_error(d("replace", "skip"))
    return d(sound, sound, failing.map(m.absorb))


def _arranged(r, d, collate):
    """A batch with microbatches, or a balanced one where the package can measure the rows."""
    arguments = d(6, 12, 12, 24), d("keep", "drop", "wrap", "pad"), collate
    options = {"microbatches": d(None, 1, 2, 3), "balance": m.cost}
    if not accepted(lambda: r.batch(*arguments, **options)):
        options["balance"] = None
    batches = r.batch(*arguments, **options)
    return batches.map(m.by_column) if options["microbatches"] else batches


# Each takes the recipe so far, the dice, and the length of an epoch (9 where none is known).
STAGES = [
    lambda r, d, n: r.shuffle(),
    lambda r, d, n: r.shuffle(),
    lambda r, d, n: r.shuffle(blocks=d(1, 2, 3)),
    lambda r, d, n: r[d(d.slice(n), slice(None, None, -1))],
    lambda r, d, n: r[[d.randrange(-n, n) for _ in range(d(1, 5, 12))]],
    lambda r, d, n: r.split(d([0.5, 0.5], [0.7, 0.2, 0.1]), d(0, 1), which=d(0, 1)),
    lambda r, d, n: r.sample(d.weights(n), d(1, 7, 20)),
    lambda r, d, n: r.shuffle(blocks=d(None, 2), lanes=2),
    lambda r, d, n: d(r, r.shuffle())[: d(1, 5, 20)],
    lambda r, d, n: r.split([0.7, 0.3], which=0).shuffle(blocks=2),
    lambda r, d, n: r.repeat_each(d(1, 2, 3)),
    lambda r, d, n: r.partition(*d((0, 1), (0, 2), (1, 2), (2, 3))),
    lambda r, d, n: r.partition(1, 2).random_map(m.jitter),
    lambda r, d, n: r.map(m.shift),
    lambda r, d, n: r.map(m.double, field="tokens"),
    lambda r, d, n: r if d.threads else r.map(m.use_globals, seed_globals=n % 2 == 1),
    lambda r, d, n: r.map(m.shift_all if d.threads or n % 2 else m.all_use_globals, batched=True),
    lambda r, d, n: r.map(m.all_fragile, batched=True).on_error(d("replace", "skip")),
    lambda r, d, n: r.random_map(m.jitter),
    lambda r, d, n: r.map_with_context(m.stamp),
    lambda r, d, n: r.profile(),
    _attach,
    _attach,
    lambda r, d, n: r.map(m.fragile).on_error("replace"),
    lambda r, d, n: r.map(m.fragile).on_error("skip"),
    lambda r, d, n: r.map(m.fragile).filter(m.most).on_error("skip"),
    lambda r, d, n: r.filter(d(m.most, m.most, m.few), window=d.window()),
    lambda r, d, n: r.flat_map(m.copies, window=d.window()),
    lambda r, d, n: r.map_many(m.by_company, window=d.window()),
    _pack,
    _pack,
    lambda r, d, n: _pack(r.filter(m.most), d, n),
    lambda r, d, n: _pack(r, d, n).filter(m.most),
    lambda r, d, n: _pack(r, d, n).shuffle(),
    _pack_pairs,
    lambda r, d, n: d(_pack_pairs, _combine)(r.shuffle(lanes=2), d, n),
    _combine,
    _combine,
    lambda r, d, n: d(_combine(r, d, n).shuffle(), _combine(r, d, n).random_map(m.jitter)),
]


def _source(d, depth):
    n, first = d(0, 1, 2, 5, 6, 9, 12, 12, 17, 17, 24, 31), 100 * d.randrange(50)
    cuts = sorted(d.randint(0, n) for _ in range(d(1, 3, 6)))
    blocks = d(1, 2, 5, [b - a for a, b in zip([0, *cuts], [*cuts, n], strict=True)])
    stored = m.Stored(n, first, blocks), m.Compressed(n, first, blocks)
    unruly = m.Unruly(n, first, blocks), m.Wrapper(m.Compressed(n, first, blocks))
    return BEGIN.source(d(m.Table(n, first), m.Listed(n, first), *stored, *stored, d(*unruly)))


def _stream(d, depth):
    parts = [10 * number + d(0, 1, 3, 4, 9) for number in range(d(1, 2, 5))]
    return BEGIN.stream(parts, m.read_part, d(None, 2, 3), window=d.window())


def _alike(parts):
    """The parts, as documents unless all of them are packed alike."""
    if len(set(map(form, parts))) == 1:
        return parts
    return [part.map(m.as_document) if isinstance(form(part), int) else part for part in parts]


def _concat(d, depth):
    indexed = d(True, False)
    return BEGIN.concat(_alike([_samples(d, depth - 1, indexed) for _ in range(d(1, 2, 3))]))


def _zip(d, depth):
    sides = [_samples(d, depth - 1, indexed=True) for _ in range(2)]
    n = min(build(side).steps_per_epoch for side in sides)
    return BEGIN.zip({"right": sides[0][:n], "left": sides[1][-n:]}).map(m.merge)


def _mix(d, depth):
    names, indexed = d.sample(["web", "code", "a/b:c", "é"], d(1, 2, 2, 3)), d(True, False)
    parts = _alike([_samples(d, depth - 1, indexed and d.random() < 0.9) for _ in names])
    phases = {n: dict(zip(names, d.weights(len(names)), strict=True)) for n in (0, d(1, 7), 19)}
    weights, length = d(phases, phases[0], phases[0]), d(None, None, 7, 12, 20)
    length, keys = "once" if length == 12 and len(names) > 1 else length, {}
    if weights is phases and length is None:
        rows = {"fields": ["tokens"], "split": True}
        keys, weights = {"schedule_by": "tokens"}, {3 * n: w for n, w in phases.items()}
        if indexed:
            mixed = BEGIN.mix(dict(zip(names, parts, strict=True)), weights, **keys)
            return mixed.pack(4, **rows, window=d.window())
        parts = [part.pack(4, **rows) for part in parts]
    return BEGIN.mix(dict(zip(names, parts, strict=True)), weights, length, **keys)


def form(recipe):
    """The width of packed rows, or "fixed" or "ragged" for documents."""
    found = "ragged"
    for call in recipe.calls:
        if parts_of(call):
            forms = set(map(form, parts_of(call)))
            found = forms.pop() if len(forms) == 1 else "ragged"
        elif call.verb == "pack":
            found = call.args[0]
        elif call.verb == "source" and isinstance(call.args[0], m.Table):
            found = "fixed"
        elif call.verb == "map" and call.args[0] in (m.as_document, m.merge, m.join, m.fold):
            found = "ragged"
    return found


def accepted(make, *args):
    try:
        recipe = make(*args)
        return recipe, build(recipe)
    except fl.PipelineError:
        return None


def _length(pipeline):
    try:
        return pipeline.steps_per_epoch or 9
    except fl.PipelineError:  # It has lanes, and no batch yet.
        return 9


def _has_index(recipe):
    return accepted(lambda: BEGIN.concat([recipe.on_error("replace")]))


def _samples(d, depth, indexed=False):
    beginnings = [_source] * 3 + ([] if indexed else [_stream])
    if depth:
        beginnings += [_concat, _zip] + ([] if indexed else [_mix] * 4)
    found = None
    while not found or (indexed and not _has_index(found[0])):
        found = accepted(d.choice(beginnings), d, depth)
    for _ in range(d(0, 1, 2, 3, 4, 6)):
        tried = accepted(d.choice(STAGES), found[0], d, _length(found[1]))
        if tried and not (indexed and not _has_index(tried[0])):
            found = tried
    return found[0]


def _of_batches(r, d):
    """Now and then, stages that take the recipe's batches as their items."""
    while d.random() < 0.2:
        outer = r.batch(d(1, 2, 3), d("keep", "drop", "wrap", "pad"), list)
        r = d(outer, r[: d(1, 2, 5)], outer[:2], r[:3].batch(2, "pad", list))
    return r


_SKIPPABLE = {"source", "shuffle", "subset", "split", "sample", "repeat_each", "filter", "flat_map"}
_SKIPPABLE |= {"map", "random_map", "map_with_context"}


def lanes_in(recipe):
    return any(call.options.get("lanes", 1) > 1 for call in every_call(recipe))


def propose(d):
    if d.random() < 0.08:
        parts = {
            name: _samples(d, 0).batch(d(4, 6), d("drop", "wrap", "pad"), list) for name in "ab"
        }
        parts["b"] = _of_batches(parts["b"], d)
        return _of_batches(BEGIN.mix(parts, {"a": 2, "b": 1}, d(None, 5)), d)
    r = _samples(d, d(0, 1, 1, 2))
    if lanes := accepted(
        lambda: r.shuffle(blocks=d(None, 1, 2), lanes=d(2, 3)).random_map(m.jitter)
    ):
        r = d(r, r, lanes[0])
    collate = list if form(r) == "ragged" else d(None, None, list)
    sizes = {12: d(2, 6), 3: d(2, 4, 6), 6: d(2, 6)}
    batches = [r.batch(d(1, 4, 6, 6, 12), e, collate) for e in ("keep", "drop", "wrap", "pad")]
    options = {"remainder": d("pad", "pad", "drop", "keep"), "window": d.window()}
    options["drop_rare"] = True
    too_long = {"too_long": "skip"} if d.random() < 0.2 and sizes.pop(12) else {}
    bucket = r.bucket(sizes, pad=d(0, -1), lengths=_lengths(r, d), **too_long, **options)
    groups = [
        r.group(key, d(2, {0: 2, 1: 6, 2: 4}), **own).random_map(m.jitter).batch(collate=list)
        for key in (m.third, _stated(r, d, 0, 1, 2))
        for own in [options if callable(key) else {**options, "window": d(None, None, None, 5)}]
    ]
    if {call.verb for call in every_call(r)} <= _SKIPPABLE and not lanes_in(r) and d.random() < 0.3:
        records = _length(build(Recipe(r.calls[:1])))
        return d(*batches[1:4]).exclude([0, *range(2, records, 3)], skip=True)
    chosen = d(r, bucket, bucket, *groups, groups[1], *batches, *batches)
    if d.random() < 0.25:
        chosen = _arranged(r, d, collate)
    return r if chosen is r else _of_batches(chosen, d)


@dataclass
class Case:
    recipe: Recipe
    seed: int
    choices: tuple = ()

    def first(self, pipeline):
        """The first state of `pipeline`, with this case's choices in place of those of `init`."""
        return pipeline.adopt(fl.State(self.seed, carry=self.choices))

    @cached_property
    def _reference(self):
        """The reference's run, its first state and its steps so far. It is slow, so it is kept."""
        reference = run(self.recipe, self.seed, self.choices)
        return reference, reference.state(), []

    def expected(self, steps=STEPS):
        """The reference's first state, and its steps."""
        reference, first, taken = self._reference
        while len(taken) < steps:
            taken.append(reference.step())
        return first, taken[:steps]


def _runs(pipeline):
    """False for the two kinds of pipeline that `init` must refuse. Any other error is a fault."""
    try:
        pipeline.init()
    except fl.PipelineError as error:
        if not re.match("Lanes are shares of a batch|The pipeline's epoch is empty", str(error)):
            raise
        return False
    return True


def _has_refused_slice(recipe, pipeline):
    """Whether it has one of the slices of a mix that the package refuses at a run's first step."""
    if {"mix", "subset"} <= {call.verb for call in every_call(recipe)}:
        try:
            pipeline.explain(pipeline.init())
        except fl.LoaderError as error:  # Any other is for the laws to judge.
            return "would end each epoch within a window" in str(error)
    return False


def _branches(recipe, branch=""):
    first = recipe.calls[0]
    yield branch, first
    for number, part in enumerate(parts_of(first)):
        name = list(first.args[0])[number] if first.verb == "mix" else ""
        escaped = "".join(f"%{ord(c):02X}" if c in "%/:#" else c for c in name)
        yield from _branches(part, f"{branch}/{escaped}" if name else f"{branch}#{number}")


def _choices(recipe, d):
    """Any that a state might hold. For data this small, `init` itself would make few."""
    values = {"window": (2, 3, 7), "window+": (4,), "blocks": (1, 2), "split": (1, 2), "keep": (1,)}
    chosen = {}
    for branch, first in _branches(recipe):
        of_stream = {"dealing": (1,)} if first.verb == "stream" else {}
        if of_stream and first.args[2] is None:
            of_stream["interleave"] = 2, 3
        for kind, options in (values | of_stream).items():
            if d.random() < 0.7:
                chosen[f"={branch}:{kind}" if branch else f"={kind}"] = (d(*options),)
    return tuple(sorted(chosen.items()))


def generate(number, threads=False):
    d = Dice(number)
    d.threads = threads
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* decompresses")
        while True:
            if (found := accepted(propose, d)) and _runs(found[1]):
                other = Dice(number)
                choices = other((), _choices(found[0], other))
                case = Case(found[0], d(0, 1, d.getrandbits(64)), choices)
                try:
                    case.expected(STEPS + 1)
                except Barren:
                    continue
                # Only now, since the package takes millions of samples to give up on a barren one.
                if not _has_refused_slice(*found):
                    return case
