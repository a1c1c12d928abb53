"""Checkpoints made by `torch.save` or `pickle` may hold a `State` under its first name."""

import pickle

import functional_loader as fl

WRITTEN_BY_THE_FIRST_RELEASE = (
    b"(ccopy_reg\n_reconstructor\np0\n(cfunctional_loader.state\nState\np1\nc__bui"
    b"ltin__\nobject\np2\nNtp3\nRp4\n(dp5\nVseed\np6\nI7\nsVepoch\np7\nI2\nsVcursor\np8\nI"
    b"640\nsVcarry\np9\n((Voffset\np10\n(I3\ntp11\ntp12\ntp13\nsVfingerprint\np14\nI99\n"
    b"sbtp15\n."
)


def test_a_pickled_state_opens_and_is_written_alike():
    expected = (fl.State(7, 2, 640, (("offset", (3,)),), 99),)
    assert pickle.loads(WRITTEN_BY_THE_FIRST_RELEASE) == expected
    assert pickle.dumps(expected, 0) == WRITTEN_BY_THE_FIRST_RELEASE
