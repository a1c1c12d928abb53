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


def test_a_tile_grows_to_exactly_the_documented_limit():
    """Two chunks by one, with their borders, are 4096 x 2048 floats: 2**25 bytes."""

    class Unread:
        shape, chunks, dtype = (8 * 1792, 8 * 1536), (1792, 1536), np.dtype("float32")
        __getitem__ = None

    patches = Patches(Unread(), (768, 768), stride=(256, 256))
    assert patches.blocks[0] == (2 * 1792 // 256) * (1536 // 256)
