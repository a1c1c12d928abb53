"""Writes a cache's chunks, and tells which are missing.

A *job* is what one worker is given. It is either a run of positions, which makes one chunk, or a
stream's part, which makes a chunk for each run of its samples.

A chunk is done once its files exist, and it has the same bytes whoever writes it. So a *claim*, an
empty file, only keeps builders from doing the same work twice. Nobody waits for a claim, which is
why those of a killed builder need not expire.
"""

import contextlib
import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import TypeVar

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.caching.format import CHUNKS, ROW, crc32
from functional_loader.caching.inputs import Encoded, Inputs
from functional_loader.caching.recipe import RECIPE, Delivery
from functional_loader.errors import SourceError
from functional_loader.pipeline import Job
from functional_loader.storage.writing import Folder

T = TypeVar("T")

CLAIM = ".claim"
NOTES = "build/"
_DIGEST_SIZE = 32


class ChunkFiles:
    """Writes and reads the chunks of one recipe, with the notes that builders keep of them."""

    def __init__(self, folder: Folder, recipe: str) -> None:
        self.folder, self._recipe = folder, recipe

    def rows(self, name: str) -> Array:
        """A chunk's share of the index, counted from the chunk's own first byte."""
        return self._read_note(rows_note(name)).view(ROW)

    def _write(self, name: str, samples: Iterable[Encoded]) -> None:
        if not self.folder.exists(RECIPE):
            raise SourceError(
                f"A worker cannot see {self.folder.shown(RECIPE)}. Build in a bucket, or in a "
                "folder that all machines share, and do not delete it meanwhile."
            )
        with self.folder.writing(CHUNKS + name) as file:

            def written() -> Iterator[tuple[int, int, int]]:
                stop = 0
                for data, length in samples:
                    stop += file.write(data)
                    yield stop, crc32()(data), length

            self._write_note(rows_note(name), np.fromiter(written(), ROW).tobytes())

    def _write_note(self, name: str, data: bytes) -> None:
        """Writes one of the builders' own files, with a digest that ties it to the recipe."""
        self.folder.write(name, data + self._digest(name, data))

    def _read_note(self, name: str) -> Array:
        stored = self.folder.read(name)
        data, digest = stored[:-_DIGEST_SIZE], stored[-_DIGEST_SIZE:]
        if digest != self._digest(name, data):
            raise SourceError(
                f"{self.folder.shown(name)} is corrupt, or was written for another pipeline. "
                "Delete it, and call fl.cache again."
            )
        return np.frombuffer(data, np.uint8)

    def _digest(self, name: str, data: bytes) -> bytes:
        return hashlib.sha256((self._recipe + name).encode() + data).digest()


class Chunks(ChunkFiles):
    """The chunks of one delivery. `jobs` are the numbers of the jobs that make them."""

    def __init__(self, folder: Folder, inputs: Inputs, delivery: Delivery, first_job: int) -> None:
        super().__init__(folder, delivery.recipe.digest)
        self.inputs, self._cuts = inputs, delivery.recipe.cuts
        count = delivery.stop - delivery.start if inputs.stream else len(self._cuts) - 1
        self.jobs = range(first_job, first_job + count)

    def describe(self, job: int) -> str:
        if self.inputs.stream:
            return f"the chunks of {self.inputs.name_of(job)}"
        start, stop = self._positions(job)
        return f"the chunk of positions {start} to {stop - 1}"

    def _positions(self, job: int) -> tuple[int, int]:
        number = self.jobs.index(job)
        return self._cuts[number], self._cuts[number + 1]

    def of_job(self, job: int, stored: set[str]) -> list[str] | None:
        """The names of a job's chunks, if all of them are among the folder's `stored` names."""
        chunks = 1
        if self.inputs.stream:
            if _end(job) not in stored:
                return None
            chunks = self._read_note(_end(job)).view("<i8").item()
        names = [_name(job, number) for number in range(chunks)]
        return names if all(stored >= {CHUNKS + name, rows_note(name)} for name in names) else None

    def build(self, job: Job, force: bool) -> None:
        """Writes a job's missing chunks that nobody has claimed. With `force`, the others too.

        A worker joins a part that another has begun only once all parts have been given out.
        """
        if self.inputs.stream:
            self._build_part(job, force)
            return
        name = _name(job.number, 0)
        with self._claimed(name, force) as mine:
            if mine:
                start, stop = self._positions(job.number)
                self._write(name, _ticking(self.inputs.of_positions(start, stop), job))

    def _build_part(self, job: Job, force: bool) -> None:
        part, is_helper = job.number, job.again
        samples = _ticking(self.inputs.read(part), job)
        for number in count():
            if is_helper and self.folder.exists(_end(part)):
                return
            name = _name(part, number)
            with self._claimed(name, force) as mine:
                is_taken = number == 0 and not mine
                if is_taken and not is_helper and not force:
                    return  # Another builder has begun this part. Go on to one that nobody has.
                run = islice(samples, self._cuts)
                first = list(islice(run, 1))
                if not first:
                    self._write_note(_end(part), number.to_bytes(8, "little"))
                    return
                if mine:
                    made = self.inputs.of_samples(part, number * self._cuts, chain(first, run))
                    self._write(name, _ticking(made, job))
                deque(run, maxlen=0)  # Read past the samples of a chunk that another builder has.

    @contextlib.contextmanager
    def _claimed(self, name: str, force: bool) -> Iterator[bool]:
        """Claims a chunk for the block, and gives whether this builder should write it."""
        folder, claim = self.folder, NOTES + name + CLAIM
        if self._is_done(name):
            yield False
        elif not folder.create(claim):
            yield force
        else:
            try:  # Its writer may have finished, and dropped its claim, since the first look.
                yield not self._is_done(name)
            finally:
                with contextlib.suppress(SourceError):  # A claim that stays only costs time.
                    folder.delete([claim])

    def _is_done(self, name: str) -> bool:
        return self.folder.exists(CHUNKS + name) and self.folder.exists(rows_note(name))


def _ticking(items: Iterator[T], job: Job) -> Iterator[T]:
    """The items, each of which resets the loader's `timeout`."""
    for item in items:
        job.tick()
        yield item


def _name(job: int, number: int) -> str:
    return f"{job:06}-{number:06}.msgpack"


def rows_note(name: str) -> str:
    return f"{NOTES}{name}.rows"


def _end(job: int) -> str:
    return f"{NOTES}{job:06}.end"
