"""Run by both versions: `manifest_and_caches.py <URL> [states]` prints states and batches."""

import sys

import numpy as np
from resuming import print_runs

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
print_runs(pipelines, saved, skipped=3, steps=30)
