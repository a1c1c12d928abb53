"""Microseconds of CPU for each sample that a mix draws, with 2 parts and with 200."""

import statistics
import time

import numpy as np

import functional_loader as fl

ROWS, STEPS = np.ones((20_000, 100), np.int32), 20

# What stands in each part, what stands below the mix, and the mix's samples in a batch.
KINDS = {
    "bare arrays": (lambda part: part, lambda mix: mix.batch(256), 256),
    "a random_map in each part": (
        lambda part: part.random_map(lambda row, rng: rng.permutation(row)),
        lambda mix: mix.batch(256),
        256,
    ),
    "pack below the mix": (lambda part: part, lambda mix: mix.pack(400).batch(256), 1024),
}


def run(rounds=7):
    figures = {}
    for kind, (within, below, samples) in KINDS.items():
        batches, costs = {}, {2: [], 200: []}
        for count in costs:
            parts = {str(number): within(fl.source(ROWS).shuffle()) for number in range(count)}
            pipeline = below(fl.mix(parts, dict.fromkeys(parts, 1)))
            batches[count] = pipeline.iterate(pipeline.init())
        for count in list(costs) * rounds:
            started = time.process_time()
            for _ in range(STEPS):
                next(batches[count])
            costs[count].append((time.process_time() - started) / STEPS / samples * 1e6)
        few, many = map(statistics.median, costs.values())
        figures[kind] = {"2 parts": few, "200 parts": many, "ratio": many / few}
    return figures
