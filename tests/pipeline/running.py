"""Short ways to run a pipeline."""

import functional_loader as fl


def epoch(pipeline, seed=0, number=0):
    """The batches, or the samples, of one epoch."""
    state = pipeline.adopt(fl.State(seed, epoch=number))
    return [batch for batch, _ in pipeline.iterate(state, epochs=1)]


def take(pipeline, steps, state=None):
    """Some batches, and the state after them."""
    taken = list(pipeline.iterate(state or pipeline.init(0), steps=steps))
    return [batch for batch, _ in taken], taken[-1][1]


def first(pipeline):
    return pipeline.step(pipeline.init(0))[0]


def lists(batches):
    return [batch.tolist() for batch in batches]


def flat(batches):
    return [row for batch in batches for row in batch.tolist()]


def numbers(count):
    return fl.source(range(count))


def failing_on(*bad, error=ValueError):
    def check(number):
        if number in bad:
            raise error(f"no use for {number}")
        return number

    return check
