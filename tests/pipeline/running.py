"""Short ways to run a pipeline, and small pipelines that several test files use."""

import numpy as np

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


def odd(number):
    return number % 2


def even_mix(*parts, **options):
    named = dict(zip("ab", parts, strict=False))
    return fl.mix(named, dict.fromkeys(named, 1), **options)


def mix_of_ranges(*names):
    parts = {name: numbers(50 * (n + 1))[50 * n :] for n, name in enumerate(names)}
    return fl.mix(parts, dict.fromkeys(names, 1))


def document(number):
    """Its tokens are all different from any other's, and none is 0."""
    return np.arange(LENGTHS[number]) + 100 * (number + 1)


LENGTHS = np.arange(300) % 11 + 1
STREAM = fl.stream([0, 100, 200], lambda at: range(at, at + 100))
DOCUMENTS = numbers(300).shuffle().map(document)


def chosen(pipeline, seed=0):
    """What `init` chooses, by name."""
    return {name[1:]: own[0] for name, own in pipeline.init(seed).carry if name[0] == "="}
