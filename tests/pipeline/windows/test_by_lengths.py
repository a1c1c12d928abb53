"""With `lengths=`, batches load their own documents, and still load each one once."""

import pytest

from tests.pipeline.running import LENGTHS, document, epoch, numbers


@pytest.mark.parametrize("shuffles_rows", [False, True])
@pytest.mark.parametrize("size", [1, 4, 7])
def test_a_document_that_is_cut_across_batches_is_loaded_once(shuffles_rows, size):
    loaded = []

    def logged(number):
        loaded.append(number)
        return document(number)

    rows = numbers(300).shuffle().map(logged).pack(4, split=True, lengths=LENGTHS)
    epoch((rows.shuffle() if shuffles_rows else rows).batch(size))
    assert sorted(loaded) == list(range(300))
