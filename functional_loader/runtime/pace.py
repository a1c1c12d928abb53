"""Decides how many items go in a job, and how far to prefetch.

It learns from the time and the bytes that finished jobs took. That affects only speed and memory,
never what a batch holds.
"""

from collections import defaultdict

from functional_loader.pipeline import Task
from functional_loader.runtime.executor import JOBS_EACH
from functional_loader.runtime.jobs import STEPS, Job, Report
from functional_loader.runtime.settings import Settings

# A job should take much longer than its two messages, and still fit in the processor's cache.
_JOB_SECONDS, _JOB_BYTES, _LONGEST_RUN = 0.016, 4 << 20, 64
_RAY_JOB_SECONDS = 0.03  # A message through Ray costs many times as much.
_SHARED_SECONDS = 0.05  # A quicker step gains too little from being shared among workers.
_DEEPEST, _DEEP_BYTES = 1024, 64 << 20


class Pace:
    """The scheduler's current limits.

    Attributes:
        runs: By track, how many items go in one job.
        depth: How many steps are planned ahead of the caller.
        refill: How many steps are taken before more are planned. Planning them together is faster.
        deep: How many are planned while one slow batch holds the caller up.
        deepest: How many after a long wait. New buffers cost page faults, so it takes a long one.
        tasks_ahead: How many windows are computed before a step needs them.
        affordable: By track, how many such tasks the memory limit has room for.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._jobs = settings, JOBS_EACH * settings.workers
        self._costs: dict[str, tuple[float, float]] = {}
        self._job_seconds = _RAY_JOB_SECONDS if settings.executor == "ray" else _JOB_SECONDS
        self.runs = {STEPS: 1}
        self.affordable = defaultdict[str, int](lambda: 0 if settings.stated_limit else 2**62)
        self.tasks_ahead = 0 if settings.prefetch == 0 else settings.workers + 2
        # Until a batch's size is known, only one is sure to respect a stated limit.
        ahead = self._jobs if settings.prefetch is None else settings.prefetch
        self.depth = self.deep = self.deepest = 0 if settings.stated_limit else ahead
        self.refill = 1
        self._in_portions = 0.0  # What the samples of a whole step take, going by the last portion.

    def opening(self) -> list[list[int]]:
        """The sizes of the portions of each of the first steps, for workers that are all idle.

        All share the first step. The next are each cut in two at another place, so that the
        workers end at evenly spaced times, and their whole batches then do not come in waves.
        """
        settings, count = self._settings, self._settings.workers
        is_quick = self._costs.get(STEPS, (_SHARED_SECONDS,))[0] < _SHARED_SECONDS
        # Portions take memory beside their batch, and on Ray they would cross the network.
        if is_quick or settings.stated_limit or settings.executor == "ray":
            return []
        return [[1] * count, *([long, count - long] for long in range(count // 2 + 1, count))]

    def learn(self, job: Job, report: Report) -> None:
        """Updates the estimates for the job's track, and the limits that follow from them."""
        if not report.seconds:
            return
        seconds, size = report.seconds / len(job.items), report.size / len(job.items) + 1
        if not isinstance(first := job.items[0], Task):
            seconds += self._in_portions if first.portions else 0
        elif first.is_portion:
            self._in_portions = seconds / first.args.share
            return
        before = self._costs.get(job.track, (seconds, size))
        # One cheap item must not make a long run of slow ones, so costs fall slowly and rise fast.
        seconds, size = max(seconds, (seconds + before[0]) / 2), max(size, (size + before[1]) / 2)
        self._costs[job.track] = seconds, size
        run = int(min(self._job_seconds / seconds, _JOB_BYTES / size, _LONGEST_RUN)) or 1
        if job.track == STEPS:
            # Half the limit is for batches that the caller holds. The awaited one takes room too.
            fits = max(int(self._settings.memory_limit / 2 / size) - 1, 0)
            prefetch = self._settings.prefetch
            self.depth = min(self._jobs * run if prefetch is None else prefetch, fits)
            spare = min(fits // 2, _DEEPEST) if prefetch is None else 0
            self.deepest = max(self.depth, spare)
            self.deep = min(self.deepest, self.depth + int(_DEEP_BYTES / size))
            run = min(run, self.depth // self._jobs) or 1
            self.refill = run * (self.depth // run // 4 or 1)
        else:
            share = self._settings.memory_limit / 4 / len(self._costs)
            self.affordable[job.track] = int(share / size)
        self.runs[job.track] = run
