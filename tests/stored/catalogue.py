"""A pipeline for every kind of stage. `states.json` holds a state of each, and what follows it.

Never change an entry. After adding one, `python -m tests.stored.catalogue` stores its state.
"""

import json
from pathlib import Path

import functional_loader as fl
from tests.laws import material as m
from tests.laws.compare import rows
from tests.laws.compare import stored as without_notes
from tests.laws.recipe import BEGIN, build

FILE = Path(__file__).with_name("states.json")
SEED, SAVED_AFTER, FOLLOWING = 2**40 + 7, 3, 3

TABLE = BEGIN.source(m.Table(17))
DOCUMENTS = BEGIN.source(m.Stored(23, 100, 4))
COMPRESSED = BEGIN.source(m.Compressed(29, 200, [3, 5, 0, 4, 6, 2, 5, 4]))
STREAM = BEGIN.stream([19, 20, 34, 41, 59], m.read_part, 2, window=5)
PACKING = {"fields": ["tokens"], "window": 7}
PACKED = DOCUMENTS.shuffle().filter(m.most).pack(8, split=True, **PACKING)
PAIR = {"web": DOCUMENTS.shuffle(), "code/c": COMPRESSED.shuffle(blocks=2)}
SCHEDULE = {0: {"web": 0.9, "code/c": 0.1}, 11: {"web": 1, "code/c": 2}}

RECIPES = {
    "source": TABLE.batch(4),
    "no batch": TABLE.shuffle(),
    "shuffle": TABLE.shuffle().batch(4),
    "long shuffle": BEGIN.source(m.Table(5000)).shuffle().batch(4),
    "block shuffle": COMPRESSED.shuffle(blocks=2).batch(4, "drop", list),
    "lanes": COMPRESSED.shuffle(blocks=2, lanes=2).batch(6, "pad", list),
    "slice": TABLE[2:16:2].shuffle().batch(2),
    "indices": TABLE[[5, -1, 5, 0, 9]].shuffle().batch(2),
    "split": TABLE.split([0.7, 0.3], 1, which=0).batch(2),
    "sample": TABLE.sample([n % 4 / 3 for n in range(17)], 14).batch(4),
    "repeat_each": TABLE.shuffle().repeat_each(2).random_map(m.jitter).batch(4),
    "concat": BEGIN.concat([TABLE[:5].shuffle(), BEGIN.source(m.Table(9, 50)).shuffle()]).batch(4),
    "zip": BEGIN.zip({"left": DOCUMENTS, "right": BEGIN.source(m.Stored(23, 400, 2))})
    .map(m.merge)
    .shuffle(blocks=2)
    .batch(4, "keep", list),
    "map": TABLE.map(m.shift).map(m.double, field="tokens").batch(4),
    "random_map": TABLE.random_map(m.jitter).shuffle().random_map(m.jitter).batch(4),
    "map_with_context": TABLE.shuffle().map_with_context(m.stamp).batch(4),
    "seed_globals": TABLE.map(m.use_globals, seed_globals=True).batch(4),
    "global draws": TABLE.map(m.shift).shuffle().map(m.use_globals).batch(4),
    "profile": TABLE.shuffle().profile().batch(4),
    "replace": TABLE.shuffle().map(m.fragile).on_error("replace").batch(4),
    "skip": TABLE.shuffle().map(m.fragile).on_error("skip").batch(4),
    "drop": TABLE.shuffle().batch(4, "drop"),
    "wrap": TABLE.shuffle().batch(4, "wrap"),
    "pad": TABLE.shuffle().batch(4, "pad"),
    "filter": DOCUMENTS.shuffle().filter(m.most, window=5).batch(4, "drop", list),
    "flat_map": TABLE.shuffle().flat_map(m.copies).random_map(m.jitter).batch(4, "wrap"),
    "batched map": TABLE.shuffle()
    .map(m.all_fragile, batched=True)
    .on_error("replace")
    .map(m.all_use_globals, batched=True)
    .batch(4),
    "map_many": TABLE.shuffle().map_many(m.by_company, window=5).batch(4),
    "pack": DOCUMENTS.shuffle().pack(8, fields=["tokens"], too_long="truncate").batch(2),
    "pack, split": PACKED.random_map(m.jitter).batch(2, "pad"),
    "pack, lengths": COMPRESSED.shuffle(blocks=2)
    .pack(4, split=True, lengths=True, **PACKING)
    .batch(4, "wrap"),
    "bucket": DOCUMENTS.shuffle().bucket({3: 4, 9: 2}),
    "bucket, lengths": DOCUMENTS.shuffle().bucket({3: 4, 9: 2}, lengths=True, window=9),
    "stream": STREAM.batch(4, "keep", list),
    "shuffled stream": STREAM.shuffle().random_map(m.jitter).batch(4, "pad", list),
    "packed stream": BEGIN.stream([19, 29, 39], m.read_part)
    .shuffle()
    .pack(8, fields=["tokens"], split=True)
    .batch(2, "drop"),
    "partition": TABLE.shuffle().partition(1, 2).random_map(m.jitter).filter(m.most).batch(2),
    "partitioned stream": STREAM.partition(1, 3).batch(2, "keep", list),
    "mix": BEGIN.mix(PAIR, {"web": 0.7, "code/c": 0.3}).random_map(m.jitter).batch(4, "keep", list),
    "schedule": BEGIN.mix(PAIR, SCHEDULE, 18).batch(4, "drop", list),
    "mix of packed parts": BEGIN.mix(
        {"a": PACKED, "b": STREAM.pack(8, fields=["tokens"], too_long="skip")}, {"a": 2, "b": 1}
    ).batch(4),
    "mix, once": BEGIN.mix({"a": TABLE[:5], "b": STREAM}, {"a": 1, "b": 1}, "once").batch(
        5, "keep", list
    ),
    "schedule by tokens": BEGIN.mix(
        {"a": PACKED, "b": STREAM.pack(8, fields=["tokens"], too_long="skip")},
        {0: {"a": 1, "b": 0}, 70: {"a": 0, "b": 1}},
        schedule_by="tokens",
    ).batch(2),
    "schedule by the tokens of a pack": BEGIN.mix(
        PAIR, {0: {"web": 1}, 70: {"code/c": 1}}, schedule_by="tokens"
    )
    .pack(8, fields=["tokens"], split=True, window=40)
    .batch(2),
    "exclude, skip": TABLE.shuffle().batch(3, "wrap").exclude([0, 2, 3, 9, 11, 16], skip=True),
    "mix of a mix": BEGIN.mix(
        {"text": BEGIN.mix(PAIR, SCHEDULE, 9), "table": TABLE}, {"text": 3, "table": 1}
    ).batch(4, "keep", list),
    "pack below a mix": BEGIN.mix(PAIR, SCHEDULE)
    .filter(m.most)
    .pack(8, split=True, **PACKING)
    .batch(2),
    "shuffle below a filter": DOCUMENTS.filter(m.most, window=9).shuffle().batch(2, "drop", list),
    "shuffle below a pack": PACKED.shuffle().batch(2),
    "shuffle below a mix": BEGIN.mix({"a": TABLE, "b": STREAM}, {"a": 1, "b": 1})
    .shuffle()
    .batch(4, "keep", list),
    "block shuffle of a split": COMPRESSED.split([0.7, 0.3], which=0)
    .shuffle(blocks=2)
    .batch(4, "keep", list),
    "pack below a mix of streams": BEGIN.mix(
        {"a": STREAM, "b": TABLE.filter(m.most)}, {"a": 1, "b": 2}
    )
    .pack(8, split=True, **PACKING)
    .batch(2),
    "repeats of a stream": STREAM.repeat_each(3).random_map(m.jitter).batch(4, "keep", list),
    "slice of a stream": STREAM[:13].filter(m.most).batch(2, "pad", list),
    "concat of a stream": BEGIN.concat([STREAM, DOCUMENTS.filter(m.most)]).batch(6, "keep", list),
    "mix of batches": BEGIN.mix({"a": TABLE.batch(4), "b": PACKED.batch(2)}, {"a": 1, "b": 1}),
    "slice of a shuffle": TABLE.shuffle()[:10].batch(4),
    "slice of batches": TABLE.shuffle().batch(4, "drop")[:2],
    "slice of wrapped batches": PACKED.batch(4, "wrap")[:5],
    "batches of batches": TABLE.shuffle().batch(3, "wrap").batch(4, "pad", list),
    "batches of buckets": DOCUMENTS.shuffle().bucket({3: 4, 9: 2}).batch(2, "keep", list),
    "mix of a mix of batches": BEGIN.mix(
        {"a": BEGIN.mix({"b": TABLE.batch(4)[:2]}, {"b": 1}, 3), "c": PACKED.batch(2)},
        {"a": 3, "c": 1},
    ),
    "lanes above a pack": COMPRESSED.shuffle(lanes=3)
    .filter(m.most)
    .pack(8, fields=["tokens"], split=True)
    .batch(3),
    "lanes of a mix": BEGIN.mix({"a": STREAM, "b": DOCUMENTS}, {"a": 1, "b": 1})
    .shuffle(lanes=2)
    .random_map(m.jitter)
    .batch(4, "keep", list),
    "attach": TABLE.shuffle()
    .attach("extra", DOCUMENTS[:5].random_map(m.jitter), 2)
    .map(m.absorb)
    .batch(4),
    "attach to packed rows": PACKED.attach("extra", BEGIN.source(m.Table(5000)))
    .map(m.absorb)
    .batch(2),
    "attach, replace": TABLE.attach("extra", DOCUMENTS.map(m.fragile))
    .on_error("replace")
    .map(m.absorb)
    .batch(4),
    "microbatches": TABLE.shuffle(lanes=2).batch(8, "pad", microbatches=2).map(m.by_column),
    "balance": PACKED.batch(12, "wrap", balance=m.cost),
    "balance in lanes": DOCUMENTS.shuffle(lanes=2)
    .pack(8, split=True, lengths=True, **PACKING)
    .batch(16, microbatches=2, balance=m.cost)
    .map(m.by_column),
    "group by an array": TABLE.shuffle()
    .group([n * n % 3 for n in range(17)], {0: 2, 1: 4})
    .random_map(m.jitter)
    .batch(),
    "combine": DOCUMENTS.shuffle()
    .combine(m.sizes, {"tokens": 16, "seconds": 0.6})
    .map(m.join)
    .random_map(m.jitter)
    .batch(2, "keep", list),
    "combine by a rule": STREAM.combine(m.size, arrange=m.by_lot).map(m.join).batch(2, "pad", list),
    "combine by an array, in lanes": DOCUMENTS.shuffle(lanes=2)
    .combine([n % 5 for n in range(23)], 6)
    .map(m.join)
    .batch(2, "keep", list),
    "pack, max_segments": DOCUMENTS.shuffle().pack(12, max_segments=2, **PACKING).batch(2),
    "pack, spare": DOCUMENTS.shuffle()
    .pack(12, split=True, lengths=True, spare=2, max_segments=2, **PACKING)
    .batch(2),
    "pack, a length for each field": DOCUMENTS.shuffle()
    .map(m.as_pair)
    .pack({"tokens": 12, "targets": 4}, keep=["tag"])
    .map(m.fold)
    .batch(2),
    "group": TABLE.shuffle().group(m.third, {0: 2, 1: 4, 2: 2}).random_map(m.jitter).batch(),
}

# Entries whose states hold choices, as `init` makes them for larger data.
OPEN_STREAM = BEGIN.stream([19, 29, 39, 48, 57], m.read_part)
CHOSEN = {
    "chosen window": (
        DOCUMENTS.shuffle().pack(8, fields=["tokens"], split=True).batch(2),
        {"window": 6},
    ),
    "chosen blocks": (COMPRESSED.shuffle().batch(4, "keep", list), {"blocks": 2}),
    "chosen blocks in lanes": (COMPRESSED.shuffle(lanes=2).batch(4, "keep", list), {"blocks": 2}),
    "kept blocks": (COMPRESSED.shuffle().batch(4, "keep", list), {"keep": 1}),
    "chosen split": (COMPRESSED.split([0.7, 0.3], which=0).batch(4, "keep", list), {"split": 2}),
    "chosen interleave": (
        OPEN_STREAM.shuffle().batch(4, "keep", list),
        {"interleave": 3, "window": 5},
    ),
    "dealt parts": (
        OPEN_STREAM.shuffle(lanes=3).batch(9, "keep", list),
        {"dealing": 1, "window": 4},
    ),
    "choices in a mix": (
        BEGIN.mix({"a": OPEN_STREAM, "b": COMPRESSED}, {"a": 1, "b": 1})
        .shuffle()
        .batch(4, "keep", list),
        {"/a:interleave": 2, "/a:window": 3, "/b:blocks": 2},
    ),
}
RECIPES |= {name: recipe for name, (recipe, _) in CHOSEN.items()}


def as_stored(taken):
    steps = [{"rows": rows(batch), "after": after.to_dict()} for batch, after in taken]
    return json.loads(json.dumps(steps))


def store_new_entries():
    stored = json.loads(FILE.read_text()) if FILE.exists() else {}
    for name in RECIPES:
        if name not in stored:
            pipeline = build(RECIPES[name])
            _, chosen = CHOSEN.get(name, (None, {}))
            choices = tuple((f"={kind}", (chosen[kind],)) for kind in sorted(chosen))
            state = pipeline.skip(pipeline.adopt(fl.State(SEED, carry=choices)), SAVED_AFTER)
            state = fl.State.from_dict(without_notes(state))  # The reference writes none.
            steps = as_stored(pipeline.iterate(state, steps=FOLLOWING))
            stored[name] = {"state": state.to_dict(), "steps": steps}
    lines = [f"{json.dumps(k)}: {json.dumps(v, separators=(',', ':'))}" for k, v in stored.items()]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    store_new_entries()
