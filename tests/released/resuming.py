"""Imported by the scripts that both versions run, so it uses only what every release has."""

import json

import functional_loader as fl


def print_runs(pipelines, saved, skipped, steps):
    """Prints each pipeline's state and the batches that follow it.

    `saved` is empty, or holds the JSON of the states to go on from.
    """
    states, batches = {}, {}
    for name, pipeline in pipelines.items():
        if saved:
            state = fl.State.from_dict(json.loads(saved[0])[name])
        else:
            state = pipeline.skip(pipeline.init(5), skipped)
        states[name] = state.to_dict()
        batches[name] = [batch for batch, _ in pipeline.iterate(state, steps=steps)]
    print(json.dumps({"package": fl.__path__[0], "states": states, "batches": batches}))
