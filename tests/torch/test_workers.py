import os

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.torch import DataLoader


def with_pid():
    return fl.source(range(8)).map(lambda n: os.getpid()).batch(2)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_workers_stay_between_epochs_and_resumes_until_close():
    with DataLoader(with_pid(), workers=1) as loader:
        saved = loader.state_dict()
        pids = {int(batch[0]) for _ in range(3) for batch in loader}
        loader.load_state_dict(saved)
        pids |= {int(batch[0]) for batch in loader}
    (pid,) = pids
    assert pid != os.getpid()
    assert not is_running(pid)
    assert loader.state_dict()["epoch"] == 1


def test_a_dropped_loader_ends_its_workers():
    loader = DataLoader(with_pid(), workers=1)
    loader.sampler.set_epoch(1)
    pid = int(next(iter(loader))[0])
    del loader
    assert not is_running(pid)


def test_a_kept_slice_never_changes_and_the_state_ignores_prefetching():
    pipeline = fl.source(range(200)).map(lambda n: np.full(20_000, n)).batch(2)
    kept = []
    with DataLoader(pipeline, workers=2, prefetch=4) as loader:
        for step, batch in enumerate(loader, 1):
            assert loader.state == pipeline.skip(pipeline.init(), step)
            if step % 10 == 1:
                kept.append(batch[1, 5:8])
            else:
                batch.zero_()
    assert [row.tolist() for row in kept] == [[n] * 3 for n in range(1, 200, 20)]


def test_a_failure_in_an_epoch_that_nobody_asks_for_is_not_raised():
    pipeline = fl.source(range(4)).map_with_context(lambda n, c: n // (1 - c.epoch)).batch(2)
    with DataLoader(pipeline, workers=1) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
        with pytest.raises(fl.SampleError, match="ZeroDivisionError"):
            next(iter(loader))
