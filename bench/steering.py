"""Milliseconds for a step with a new list of solved prompts, in a pool of a million."""

import statistics
import time

import numpy as np

import functional_loader as fl

GROUP, BATCH = 8, 512
FORMS = {"mask": lambda mask: mask, "numbers": np.flatnonzero}


def render(number):
    return {"prompt": number, "tokens": np.arange(32)}


def cost(loader, groups, lists):
    """The median time from a list to its batch, all of which the trainer waits for."""
    state, seconds = loader.step(groups.init())[1], []
    for solved in lists:
        started = time.perf_counter()
        loader.switch(groups.exclude(solved, skip=True))
        _, state = loader.step(state)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds) * 1e3


def run(prompts=10**6, steps=40):
    groups = (
        fl.source(np.arange(prompts)).shuffle().repeat_each(GROUP).map(render).batch(BATCH, "wrap")
    )
    difficulty, figures = np.random.default_rng(0).random(prompts), {}
    for workers in 0, 2:
        with fl.Loader(groups, workers=workers) as loader:
            for name, form in FORMS.items():
                row = figures[f"{name}, {workers} workers"] = {}
                for share in 0, 0.5, 0.9, 0.99:
                    lists = (form(difficulty < share + step * 1e-5) for step in range(steps))
                    row[f"{share:.0%} solved"] = cost(loader, groups, lists)
    return figures
