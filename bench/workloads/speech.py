"""FLAC files from a manifest, resampled from 24 to 16 kHz, padded in groups of about 128 s."""

import json
import math
from pathlib import Path

import numpy as np

from bench.contenders import CORES, Contender, ours

RATE, SECONDS_IN_A_BATCH = 16_000, 128
UNIT = "seconds of sound"
FILES = ["speech"]


def consume(batch):
    sound, lengths = map(np.asarray, batch)
    sound.reshape(-1)[::1024].max()
    return int(lengths.sum()) / RATE, sound.size / RATE


def duration_bin(row):
    return 2 * math.ceil(row["duration"] / 2)


def load(row):
    from functional_loader import audio

    sound = audio.decode(row["audio"], RATE)
    return {"sound": sound, "length": len(sound)}


def from_manifest(data):
    import functional_loader as fl
    from functional_loader.sources import JsonLines

    sizes = {longest: SECONDS_IN_A_BATCH // longest for longest in range(2, 17, 2)}
    rows = fl.source(JsonLines(f"{data['speech']}/manifest.jsonl")).shuffle()
    pipeline = (
        rows.group(duration_bin, sizes, remainder="keep").map(load).batch(collate=fl.PadToLongest())
    )
    for batch in ours(pipeline):
        yield batch["sound"], batch["length"]


class LhotseBatches:
    def __getitem__(self, cuts):
        from lhotse.dataset.collation import collate_audio

        return collate_audio(cuts)


def with_lhotse(data):
    import torch
    from lhotse import CutSet, Recording
    from lhotse.dataset import DynamicBucketingSampler

    torch.set_num_threads(1)
    lines = Path(data["speech"], "manifest.jsonl").read_text().splitlines()
    cuts = CutSet.from_cuts(
        Recording.from_file(json.loads(line)["audio"]).to_cut() for line in lines
    )
    sampler = DynamicBucketingSampler(
        cuts.resample(RATE).repeat(),
        max_duration=SECONDS_IN_A_BATCH,
        duration_bins=list(range(2, 16, 2)),
        shuffle=True,
        buffer_size=2000,
    )
    return torch.utils.data.DataLoader(LhotseBatches(), None, sampler=sampler, num_workers=CORES)


CONTENDERS = [
    Contender("functional_loader", "ours", from_manifest),
    Contender("torch, Lhotse", "peer", with_lhotse),
]
