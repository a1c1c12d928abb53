"""Tries each optional feature, and prints its extra beside the error that it gave."""

import json
from importlib import import_module
from pathlib import Path

import numpy as np

import functional_loader as fl
from functional_loader import audio, images, sources, tools, video

Path("data").write_bytes(b"\x01" + bytes(63))
pipeline = fl.source(np.zeros((4, 8, 8, 3), np.uint8)).batch(2)
crop = pipeline.map(lambda batch: images.CenterCrop(4)(batch[0]))

FEATURES = [
    ("images", lambda: images.decode(b"data")),
    ("images", lambda: fl.Loader(crop, workers=1).step(crop.init())),
    ("images", lambda: tools.preview(pipeline, "batch.png")),
    ("video", lambda: video.decode(b"data")),
    ("video", lambda: sources.Clips("data", 1)),
    ("audio", lambda: audio.decode(b"RIFF", 8000)),
    ("lerobot", lambda: sources.LeRobot("data")),
    ("tensorstore", lambda: sources.TensorStore("data")),
    ("parquet", lambda: sources.Parquet("data")),
    ("arrow", lambda: sources.Arrow("data")),
    ("arrow", lambda: sources.ArrowTable({"n": [1]})),
    ("array-record", lambda: sources.ArrayRecord("data")),
    ("tfrecord", lambda: sources.TFRecord("data")),
    ("cache", lambda: fl.cache(fl.source(range(4)), "cached", version="1")),
    ("cache", lambda: sources.Cache("cached")),
    ("remote", lambda: sources.Files("http://127.0.0.1:1/data")),
    ("jax", lambda: import_module("functional_loader.jax").traceable(pipeline)),
    ("torch", lambda: import_module("functional_loader.torch").DataLoader(pipeline)),
    *(
        (name, lambda name=name: import_module(f"functional_loader.{name}"))
        for name in ("lightning", "transformers", "trl", "accelerate")
    ),
    ("ray", lambda: fl.Loader(pipeline, workers=1, executor="ray")),
]


def error_of(feature):
    try:
        feature()
    except ImportError as error:
        return str(error)
    return "no error"


print(json.dumps([(extra, error_of(feature)) for extra, feature in FEATURES]))
