"""Recipes that decide which samples share a row or a batch.

They cover graphs, contrastive pairs, aspect buckets, text with images, encoder-decoder packing,
fill in the middle, and a loss for each domain. Each resumes exactly on another number of hosts. The
script writes its toy data into the working folder.
"""

import io
import json
import tarfile

import jraph
import numpy as np
from PIL import Image

import functional_loader as fl
from functional_loader import images, sources

rank, world = 0, 2
rng = np.random.default_rng(0)


def first_batch(pipeline):
    return pipeline.step(pipeline.init(seed=0))[0]


# --- Graphs
#
# A measure and a budget may be dicts. Each row is one device's graphs, which jraph pads to one
# shape. Its padding needs a node and a graph of its own, so the budget has one fewer of each.


def random_graph(nodes, edges):
    senders, receivers = rng.integers(0, nodes, (2, edges))
    counts = {"n_node": np.array([nodes]), "n_edge": np.array([edges])}
    features = {"nodes": rng.random((nodes, 4)), "edges": rng.random((edges, 2)), "globals": None}
    return jraph.GraphsTuple(senders=senders, receivers=receivers, **features, **counts)


molecules = [random_graph(n, 2 * n + n % 5) for n in rng.integers(2, 40, 1000)]

graphs = (
    fl.source(molecules)
    .shuffle()
    .combine(
        lambda graph: {"nodes": len(graph.nodes), "edges": len(graph.edges), "graphs": 1},
        {"nodes": 255, "edges": 512, "graphs": 31},
    )
    .map(lambda some: jraph.pad_with_graphs(jraph.batch_np(some), 256, 512, 32))
    .batch(8, "drop")
    .shard(rank, world)
)

assert first_batch(graphs).nodes.shape == (8 // world, 256, 4)


# --- Contrastive pairs, by a rule of your own
#
# A text that comes twice in a batch is its own negative. This rule puts each pair into the first
# open batch that has neither of its texts, and leaves out batches that it cannot fill. Each list is
# one pair, and 64 in a row are a batch, so the rule holds across all hosts. If each device has its
# own negatives, give a list for each device and collate it in the map.


def no_text_twice(measures, rng, size=64):
    waiting = []
    for index, texts in enumerate(measures):
        batch = next((batch for batch in waiting if batch["texts"].isdisjoint(texts)), None)
        if batch is None:
            waiting.append(batch := {"texts": set(), "rows": []})
        batch["texts"].update(texts)
        batch["rows"].append([index])
        if len(batch["rows"]) == size:
            waiting.remove(batch)
            yield from batch["rows"]


pairs = [{"query": f"question {n}", "passage": f"answer {n % 300}"} for n in range(3000)]

contrastive = (
    fl.source(pairs)
    .shuffle()
    .combine(lambda pair: (pair["query"], pair["passage"]), arrange=no_text_twice)
    .map(lambda row: row[0])
    .batch(64, "drop")
    .shard(rank, world)
)

assert len(set(first_batch(contrastive)["passage"])) == 64 // world


# --- Aspect buckets from tar archives


def png(height, width):
    Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(
        file := io.BytesIO(), "png"
    )
    return file.getvalue()


def write_tar(path, samples):
    with tarfile.open(path, "w") as archive:
        for key, sample in enumerate(samples):
            for extension, data in sample.items():
                member = tarfile.TarInfo(f"{key}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


shapes = rng.integers(32, 96, (200, 2)).tolist()
write_tar("pictures.tar", [{"png": png(*s), "json": json.dumps(s).encode()} for s in shapes])


buckets = np.array([(48, 24), (32, 32), (24, 48)])


def bucket_of(sample):
    height, width = json.loads(sample["json"])
    return np.abs(np.log(buckets[:, 0] / buckets[:, 1] * width / height)).argmin()


def resized(sample):
    return images.Resize(tuple(buckets[bucket_of(sample)]), fit="cover")(sample["png"])


keys = [bucket_of(sample) for sample in sources.Tar("pictures.tar", fields=["json"])]

pictures = (
    fl.source(sources.Tar("pictures.tar"))
    .shuffle()
    .group(keys, 8, remainder="drop")
    .map(resized)
    .batch()
    .shard(rank, world)
)

assert pictures.steps_per_epoch == sum(np.bincount(keys) // 8)
assert first_batch(pictures).shape[1:3] in [(48, 24), (32, 32), (24, 48)]


# --- Toy conversations for the next recipe


def conversation(count):
    tokens = rng.integers(1, 1000, 20 + 16 * count).tolist()  # With 16 placeholders for each image.
    text = {"input_ids": tokens, "weight": 1 / (1 + count), "rope": [list(range(len(tokens)))] * 3}
    return {"json": json.dumps(text).encode()} | {f"{n}.png": png(8, 8) for n in range(count)}


write_tar("conversations.tar", map(conversation, rng.integers(0, 4, 300).tolist()))


# --- Text with images
#
# The fields in `keep` travel with their document. A row has a list of each, whose entry n belongs
# to segment n + 1. Images stay encoded until their row is known, so a host decodes only its own.


def as_document(sample):
    names = [f"{n}.png" for n in range(len(sample)) if f"{n}.png" in sample]
    return json.loads(sample["json"]) | {"images": [sample[name] for name in names]}


def for_the_model(batch):
    rope = np.zeros((3, *batch["input_ids"].shape), np.int64)
    weights = np.zeros(batch["input_ids"].shape, np.float32)
    for row, (ropes, weight) in enumerate(zip(batch.pop("rope"), batch.pop("weight"), strict=True)):
        lengths = [len(each[0]) for each in ropes]
        rope[:, row, : sum(lengths)] = np.concatenate(ropes, axis=1)
        weights[row, : sum(lengths)] = np.repeat(weight, lengths)
    # Qwen2-VL keeps documents apart by the plain positions, which come before its three.
    batch["position_ids"] = np.concatenate([batch["position_ids"][None], rope])
    batch["images"] = [
        images.decode(file) for row in batch["images"] for own in row for file in own
    ]
    return batch | {"weights": weights}


vision_language = (
    fl.source(sources.Tar("conversations.tar"))
    .shuffle(lanes=4)
    .map(as_document)
    .pack(256, keep=["images", "weight", "rope"])
    .batch(4)
    .shard(rank, world)
    .map(fl.causal_lm)
    .map(for_the_model)
)

assert first_batch(vision_language)["position_ids"].shape == (4, 4 // world, 256)


# --- A length for each field
#
# An encoder-decoder such as T5 packs inputs and targets apart. A pair has the same segment number
# in both, so a target may attend to the inputs whose `inputs_segment_ids` equal its own
# `targets_segment_ids`.


translations = [
    {"inputs": rng.integers(1, 1000, n), "targets": rng.integers(1, 1000, n // 4)}
    for n in rng.integers(8, 200, 1000)
]

t5 = (
    fl.source(translations)
    .shuffle()
    .pack({"inputs": 512, "targets": 128}, max_segments=8)
    .batch(8, "drop")
    .shard(rank, world)
)

batch = first_batch(t5)
assert batch["targets_positions"].shape == (8 // world, 128)
assert (batch["inputs_segment_ids"].max(1) == batch["targets_segment_ids"].max(1)).all()


# --- Fill in the middle
#
# With `lengths`, rows are laid out before any map runs. `spare` leaves room in each document for
# the tokens that a map may add.


PREFIX, SUFFIX, MIDDLE = 1000, 1001, 1002


def fill_in_the_middle(tokens, rng):
    if rng.random() < 0.5:
        return tokens
    prefix, middle, suffix = np.split(tokens, np.sort(rng.integers(0, len(tokens) + 1, 2)))
    joined = np.concatenate([[PREFIX], prefix, [SUFFIX], suffix, [MIDDLE], middle])
    return joined.astype(tokens.dtype)


files = [rng.integers(1, 1000, n, np.uint16) for n in rng.integers(20, 900, 300)]

code = (
    fl.cache(fl.source(files), "code", version="1")
    .shuffle()
    .random_map(fill_in_the_middle)
    .pack(1024, split=True, lengths=True, spare=3)
    .batch(8, "drop")
    .shard(rank, world)
)

assert first_batch(code)["tokens"].shape == (8 // world, 1024)


# --- A loss for each domain
#
# `part_ids` adds each token's part of the mix, or -1 for padding.


parts = {"web": fl.source([[1] * 30] * 9), "code": fl.source([[2] * 50] * 9)}
mixed = fl.mix(parts, {"web": 2, "code": 1}).pack(128, split=True, part_ids=["web", "code"])

batch = first_batch(mixed.batch(4).map(fl.causal_lm(shift=True)))
assert (batch["part_ids"] == batch["input_ids"] - 1).all()
