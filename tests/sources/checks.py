"""Checks that the tests of the table and array readers share."""

import itertools
import pickle
import subprocess
import sys
import traceback
from dataclasses import replace

import cloudpickle
import numpy as np


def shipped(value):
    """A copy such as a worker gets: its arrays travel out of band and are read-only."""
    buffers = []
    data = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])


def in_fresh_process(code, value=None, **environment):
    """What `code` prints in a new interpreter, where `value` is a copy of the one given."""
    start = "import pickle, sys\nvalue = pickle.load(sys.stdin.buffer)\n"
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", start + code],
        input=pickle.dumps(value),
        capture_output=True,
        **({"env": environment} if environment else {}),
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def plain(value):
    """`value` with lists in place of arrays."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def records_of(source):
    return [plain(source[index]) for index in range(len(source))]


def block_sizes(source):
    blocks, length = source.blocks, len(source)
    if isinstance(blocks, int):
        return [min(blocks, length - start) for start in range(0, length, blocks)]
    return list(blocks)


def assert_every_way_reads(source, expected):
    """By index, in shuffled batches and by block, here and in a worker's copy."""
    assert records_of(source) == expected
    copy, rng = shipped(source), np.random.default_rng(0)
    order = rng.integers(len(expected), size=2 * len(expected)).tolist()
    assert plain(list(copy.__getitems__(order))) == [expected[index] for index in order]
    assert len(copy.__getitems__([])) == 0
    if hasattr(source, "blocks"):
        assert sum(block_sizes(source)) == len(expected) and min(block_sizes(source)) > 0
    if hasattr(source, "read_block"):
        edges = np.cumsum([0, *block_sizes(source)]).tolist()
        others = [sorted(rng.choice(len(expected) + 1, 2, replace=False).tolist()) for _ in "abcd"]
        for start, stop in [*itertools.pairwise(edges), *others]:
            assert records_of(shipped(copy.read_block(start, stop))) == expected[start:stop]


def is_outage(error):
    """Whether `on_error` must let this error through."""
    while error is not None:
        if isinstance(error, OSError) and error.errno is not None:
            return True
        error = error.__cause__
    return False


def everything_said(error):
    """The messages of an error and of all that is chained to it, shown or not."""
    if error is None:
        return ""
    said = "".join(traceback.format_exception_only(error))
    return said + everything_said(error.__cause__) + everything_said(error.__context__)


def mutations(data, count, seed=0):
    """Copies of `data` with a few bytes changed."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        changed, at = bytearray(data), rng.integers(len(data) - 4)
        size = rng.integers(1, 5)
        changed[at : at + size] = rng.bytes(size) if rng.random() < 0.7 else b"\xff" * size
        yield bytes(changed)


def without_notes(state):
    """The state without the notes that release 0.2 did not write."""
    return replace(state, carry=tuple(entry for entry in state.carry if entry[0][0] != "~"))
