"""Evaluates a video classifier on several evenly spaced clips of each video.

It reads the folder that `sample_data.py media` writes.
"""

from pathlib import Path

import numpy as np

import functional_loader as fl
from functional_loader import video
from functional_loader.images import Resize

files = sorted(Path("videos").glob("*/*.mp4"))
classes = sorted({file.parent.name for file in files})
labels = np.array([classes.index(file.parent.name) for file in files])
videos = fl.source({"video": [str(file) for file in files], "label": labels})


def spaced_clips(path, count=5, frames=8, stride=4):
    last, offsets = video.info(path).frames - 1, stride * np.arange(frames)
    starts = np.linspace(0, max(0, last - offsets[-1]), count).round().astype(int)
    numbers = (starts[:, None] + offsets).clip(max=last)
    decoded = video.decode(path, numbers.ravel(), size=Resize(64, "cover"))
    return decoded.reshape(count, frames, *decoded.shape[1:])


def model(clips):  # Stands for one that gives each clip a score for each class.
    return np.ones((*clips.shape[:2], len(classes)))


evaluate = videos.map(spaced_clips, field="video").batch(4, remainder="pad")
right = seen = 0
for (batch, valid), _ in evaluate.iterate(evaluate.init(), epochs=1):
    guesses = model(batch["video"]).mean(axis=1).argmax(axis=-1)
    right, seen = right + (valid & (guesses == batch["label"])).sum(), seen + valid.sum()
assert (right, seen) == (1, 2)
