"""Resuming reinforcement learning whose rollouts finish out of order.

A checkpoint must also hold the steps that were handed out and not yet trained on. It keeps the
state before each of them, and the step from which each prompt counts as solved. A resume then hands
out the same prompts again.
"""

import copy

import numpy as np

import functional_loader as fl

groups = fl.source(np.arange(1000)).shuffle().repeat_each(4).batch(32, "wrap")


run = {"step": 0, "state": groups.init(seed=0), "unfinished": {}, "solved_at": np.full(1000, 2**62)}


def load(loader, run, step, state):
    loader.switch(groups.exclude(run["solved_at"] <= step, skip=True))
    return loader.step(state)


def hand_out(loader, run):
    step = run["step"]
    run["unfinished"][step] = run["state"]
    batch, run["state"] = load(loader, run, step, run["state"])
    run["step"] += 1
    return step, batch


def finish(run, step, solved):
    np.minimum.at(run["solved_at"], solved, run["step"])
    del run["unfinished"][step]


with fl.Loader(groups) as loader:
    rollouts = dict(hand_out(loader, run) for _ in range(6))
    for step in 4, 0, 2:
        finish(run, step, solved=rollouts.pop(step)[:8])
    saved = copy.deepcopy(run)  # Save it with the model. The run is killed here.

with fl.Loader(groups) as loader:
    again = {
        step: load(loader, saved, step, state)[0] for step, state in saved["unfinished"].items()
    }

assert all((again[step] == rollouts[step]).all() for step in (1, 3, 5))
