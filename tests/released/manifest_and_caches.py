"""Run by both versions: `manifest_and_caches.py <URL> [states]` prints states and batches."""

import json
import sys

import numpy as np

import functional_loader as fl
from functional_loader import sources

url, *saved = sys.argv[1:]


def tokenize(text):
    return {"tokens": np.frombuffer(text.encode(), np.uint8)}


def cached(texts, name):
    samples = texts.filter(lambda text: "3" not in text).map(tokenize)
    stored = fl.cache(samples, f"stored/{name}", version="1", workers=0)
    return stored.shuffle().pack(40, lengths=True).map(lambda row: row["tokens"].tolist())


archives = sources.with_manifest(
    "stored/manifest", lambda: sources.Tar([f"{url}/{n}.tar" for n in range(2)]), write=not saved
)
pipelines = {
    "manifest": fl.source(archives).shuffle().map(repr),
    "indexed": cached(fl.source(sources.JsonLines("data/*.jsonl")), "indexed"),
    "stream": cached(fl.stream("data/*.jsonl", sources.read_json_lines), "stream"),
}
states, batches = {}, {}
for name, pipeline in pipelines.items():
    if saved:
        state = fl.State.from_dict(json.loads(saved[0])[name])
    else:
        state = pipeline.skip(pipeline.init(5), 3)
    states[name] = state.to_dict()
    batches[name] = [batch for batch, _ in pipeline.iterate(state, steps=30)]
print(json.dumps({"package": fl.__path__[0], "states": states, "batches": batches}))
