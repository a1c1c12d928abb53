"""What `.profile()` adds to the images workload, as CPU time for the very same batches."""

import statistics
import time

from bench.workloads.images import BATCH, cropped
from functional_loader.sources import ImageFolder


def run(data, rounds=60):
    samples = cropped(ImageFolder(data["images"]))
    plain, timed = samples.batch(BATCH, "wrap"), samples.profile().batch(BATCH, "wrap").profile()
    state, ratios = plain.init(), []
    for number in range(rounds):
        seconds = {}
        for pipeline in (plain, timed)[:: 1 if number % 2 else -1]:
            started = time.process_time()
            _, after = pipeline.step(state)
            seconds[pipeline] = time.process_time() - started
        ratios.append(seconds[timed] / seconds[plain])
        state = after
    lower, median, upper = statistics.quantiles(ratios)
    return {"with ÷ without": {"median": median, "lower quartile": lower, "upper quartile": upper}}
