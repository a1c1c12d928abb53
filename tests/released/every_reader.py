"""Run by both versions: `every_reader.py <readers> [states]` prints states and what follows."""

import sys

import numpy as np
from resuming import print_runs

import functional_loader as fl
from functional_loader import sources

READERS = {
    "ArrayRecord": lambda: sources.ArrayRecord("more/*.array_record"),
    "Arrow": lambda: sources.Arrow("more/*.arrow"),
    "Documents": lambda: sources.Documents("more/megatron/0"),
    "Files": lambda: sources.Files("more/images/*/*.jpg"),
    "ImageFolder": lambda: sources.ImageFolder("more/images"),
    "Parquet": lambda: sources.Parquet("more/*.parquet"),
    "TensorStore": lambda: sources.TensorStore("more/array.zarr"),
    "TimeWindows": lambda: sources.TimeWindows({"x": np.arange(30)}, {"x": [-1, 0, 2]}),
    "Tokens": lambda: sources.Tokens("more/*.bin", 4, dtype="uint16"),
    "Clips": lambda: sources.Clips("more/*.mp4", 2),
    "Csv": lambda: sources.Csv("more/*.csv"),
    "Zip": lambda: sources.Zip("more/*.zip"),
}
IN_BLOCKS = {"ArrayRecord", "Arrow", "Parquet", "TensorStore", "Tokens", "Clips", "Csv", "Zip"}

names, *saved = sys.argv[1:]
pipelines = {}
for name in names.split():
    reader = READERS[name]()
    orders = {"plain": fl.source(reader).shuffle()}
    if name in IN_BLOCKS:
        orders["blocks"] = fl.source(reader).shuffle(blocks=2)
    for order, shuffled in orders.items():
        pipelines[f"{name}, {order}"] = shuffled.map(repr).batch(3)
print_runs(pipelines, saved, skipped=2, steps=15)
