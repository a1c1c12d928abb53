"""The order of a chunked array's patches is a format. If this fails, mend the code."""

import numpy as np

import functional_loader as fl
from functional_loader.sources import Patches


class Chunked:
    shape, dtype, chunks = (40, 30), np.dtype("u1"), (4, 3)

    def __getitem__(self, box):
        return np.zeros(self.shape, self.dtype)[box]


def test_a_stored_state_gives_the_same_patches():
    patches = Patches(Chunked(), (6, 5), stride=(1, 2))
    pipeline = fl.source(patches).shuffle(blocks=2).batch(3)
    stored = {"format": 1, "seed": 7, "epoch": 0, "cursor": 150, "carry": {}}
    state = fl.State.from_dict(stored | {"fingerprint": 3656858394879241})
    assert patches.blocks.tolist() == [48, 48, 48, 48, 16, 48, 48, 48, 48, 16, 9, 9, 9, 9, 3]
    assert pipeline.step(state)[0]["start"].tolist() == [[2, 18], [5, 6], [10, 10]]
