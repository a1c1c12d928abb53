"""Checkpoints made by `torch.save` or `pickle` may hold these classes under their first names."""

import pickle

import functional_loader as fl

WRITTEN_BY_THE_FIRST_RELEASE = (
    b"(ccopy_reg\n_reconstructor\np0\n(cfunctional_loader.state\nState\np1\nc__bui"
    b"ltin__\nobject\np2\nNtp3\nRp4\n(dp5\nVseed\np6\nI7\nsVepoch\np7\nI2\nsVcursor\np8\nI"
    b"640\nsVcarry\np9\n((Voffset\np10\n(I3\ntp11\ntp12\ntp13\nsVfingerprint\np14\nI99\n"
    b"sbg0\n(cfunctional_loader.pipeline.collate\nPadded\np15\nc__builtin__\ntupl"
    b"e\np16\n((lp17\nI1\naI2\na(lp18\nI01\naI00\natp19\ntp20\nRp21\ntp22\n."
)


def test_a_pickled_state_and_padded_batch_open_and_are_written_alike():
    expected = fl.State(7, 2, 640, (("offset", (3,)),), 99), fl.Padded([1, 2], [True, False])
    state, padded = pickle.loads(WRITTEN_BY_THE_FIRST_RELEASE)
    assert (state, padded, type(padded)) == (*expected, fl.Padded)
    assert pickle.dumps(expected, 0) == WRITTEN_BY_THE_FIRST_RELEASE
