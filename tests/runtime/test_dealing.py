"""What every executor does about accidents, shown on workers that do only what the test says."""

import pytest

import functional_loader as fl
from functional_loader.runtime import executor as base
from functional_loader.runtime.jobs import STEPS, Job, Progress
from tests.runtime.support import numbers


class Puppet(base.Worker):
    at = Progress(0, None, None)

    def __init__(self, number):
        super().__init__(number)
        self.ready = True

    def progress(self):
        return self.at

    def stack(self):
        return ""

    send = stop = lambda *_: None


class Puppets(base.Executor):
    _start = staticmethod(Puppet)

    def _receive(self):
        pass

    def give(self, items, track=STEPS, pinned=False):
        self.submit(Job(track, list(items), list(items), {}, pinned), self.free())

    def kill(self, item, address):
        """Kills the first worker that has a job. Returns the items that fail, with their errors."""
        worker = next(worker for worker in self.workers if worker.jobs)
        worker.at = Progress(0, item, address)
        self._died(worker, "crashed")
        return failures(self.collect(False))


def failures(finished):
    return {job.items[0]: str(report.outcomes[0].error) for job, report in finished}


def puppets(count=1, timeout=None):
    loader = fl.Loader(numbers(abs), 0, timeout=timeout)
    loader._settings.workers = count
    executor = Puppets(loader._program, loader._settings, loader._meter, loader._shipper)
    executor.start()
    return executor


@pytest.fixture
def wait(monkeypatch):
    """Lets the trainer wait, on a clock of the test's own."""
    now = [0.0]
    monkeypatch.setattr(base, "monotonic", lambda: now[0])

    def wait(executor, seconds, times=1):
        found = {}
        for _ in range(times):
            now[0] += seconds
            found |= failures(executor.collect(True))
        return found

    return wait


def test_a_job_that_kills_on_ever_new_records_fails_after_ten_workers():
    executor = puppets()
    executor.give("a")
    assert not any(executor.kill(0, (1, record)) for record in range(9))
    assert "cost 10 workers" in executor.kill(0, (1, 9))["a"]


def test_a_death_in_a_bulk_read_counts_against_the_record_found_later():
    executor = puppets()
    executor.give("a")
    assert not executor.kill(0, None) and not executor.kill(0, (1, 5))
    assert "record 5, which has now cost 3" in executor.kill(0, (1, 5))["a"]


def test_only_the_item_in_hand_is_blamed_and_the_others_are_dealt_again():
    executor = puppets()
    executor.give("ab")
    executor.kill(1, (1, 5))
    jobs = executor.workers[0].jobs
    assert [(job.items, job.accidents) for job in jobs] == [(["a"], ()), (["b"], ((1, 5),))]


def test_a_streams_jobs_go_to_the_replacement_even_if_it_is_busy():
    executor = puppets()
    for item in "abc":
        executor.give(item, "stream", pinned=True)
    executor.kill(None, None)
    assert [job.items for job in executor.workers[0].jobs] == [["a"], ["b"], ["c"]]


def test_a_suspended_job_does_not_trip_the_timeout(wait):
    executor = puppets(timeout=1)
    executor.give("a")
    executor.workers[0].at = Progress(0, 0, (1, 5))
    assert not wait(executor, 1000, times=3)
    assert "1 s on record 5" in wait(executor, 0.125, times=8)["a"]


def test_a_hang_in_a_bulk_read_is_tried_again_to_find_its_record(wait):
    executor = puppets(timeout=1)
    executor.give("a")
    executor.workers[0].at = Progress(0, 0, None)
    assert (wait(executor, 0.125, times=10), executor.meter.restarts) == ({}, 1)
    executor.workers[0].at = Progress(0, 0, (1, 5))
    assert "record 5" in wait(executor, 0.125, times=10)["a"]
