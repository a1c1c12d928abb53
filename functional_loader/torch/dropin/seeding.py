"""Makes the draws of samplers, datasets and collators independent of the trainer and the workers.

There are two cases. A map-style batch is seeded on its own (`BatchDraws`), so any worker gives the
same bytes. Code that iterates in the trainer's process draws from `Streams`, which begin as the
trainer's global generators. So a sampler gives the order that it would under torch, and goes on the
same after a resume, whatever the model draws between two batches.
"""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch.utils.data._utils.worker import _generate_state

from functional_loader._util.generator_search import held_generators
from functional_loader._util.generators import Generator, global_generators, seed_all
from functional_loader._util.hashing import entropy

T = TypeVar("T")
States: TypeAlias = dict[str, Any]
"""Generators' states by name. A state is never edited, so it can be shared."""

_REMEMBERED = 8


def capture(generators: Mapping[Any, Generator]) -> States:
    return {name: generator.state() for name, generator in generators.items()}


def restore(generators: Mapping[Any, Generator], states: States) -> None:
    for name in generators.keys() & states.keys():
        generators[name].restore(states[name])


def _reseed(generators: Mapping[Any, Generator], draw: bytes) -> None:
    """Seeds the generators, but keeps `torch.initial_seed()`, by which code tells workers apart."""
    initial = torch.initial_seed()
    seed_all(generators, draw)
    if "torch" in generators:
        state = torch.default_generator.get_state()
        state.numpy()[:8].view(np.uint64)[0] = initial
        torch.default_generator.set_state(state)


class BatchDraws:
    """Calls a dataset and a collator as if every generator within their reach had been seeded.

    Args:
        holder: Refers to the user's objects.
        is_shared: Whether this is the trainer's process. There the generators are put back after
            each call, which is slow, so only those that the code is seen to draw from are seeded.
    """

    def __init__(self, holder: Any, is_shared: bool) -> None:
        self._holder, self._is_shared = holder, is_shared
        self._held = held_generators(holder)
        self._generators = self._reachable()
        self._drawn: dict[Any, Generator] | None = None
        """Those that it is known to draw from, once it has been called."""
        self._others: list[Generator] = []
        self._is_first = True

    def _reachable(self) -> dict[Any, Generator]:
        return {**global_generators(), **dict(enumerate(self._held))}

    def call(self, numbers: tuple[int, ...], fetch: Callable[[], T]) -> T:
        """`fetch()`, with draws that follow from `numbers`."""
        if not self._is_first:
            return self._call(numbers, fetch)
        batch = self._call(numbers, fetch)
        self._is_first = False
        known, self._held = self._held, held_generators(self._holder)
        if [id(each.wrapped) for each in known] == [id(each.wrapped) for each in self._held]:
            return batch
        # The first call has made a generator, and drew from it unseeded.
        self._generators, self._drawn = self._reachable(), None
        return self._call(numbers, fetch)

    def _call(self, numbers: tuple[int, ...], fetch: Callable[[], T]) -> T:
        if not self._is_shared:
            _reseed(self._generators, entropy(*numbers))
            return fetch()
        if self._drawn is None:
            return self._probe(numbers, fetch)
        drawn, others = self._drawn, self._others
        trainers = capture(drawn) if drawn else {}
        before = [generator.state() for generator in others]
        try:
            if drawn:
                _reseed(drawn, entropy(*numbers))
            batch = fetch()
        finally:
            if drawn:
                restore(drawn, trainers)
            is_exact = before == [generator.state() for generator in others]
            if not is_exact:
                for generator, state in zip(others, before, strict=True):
                    generator.restore(state)
        return batch if is_exact else self._probe(numbers, fetch)

    def _probe(self, numbers: tuple[int, ...], fetch: Callable[[], T]) -> T:
        """Seeds every generator for the call, and notes those that it draws from."""
        generators = self._generators
        trainers = capture(generators)
        try:
            _reseed(generators, entropy(*numbers))
            seeded = capture(generators)
            batch = fetch()
            moved = {n: each for n, each in generators.items() if each.state() != seeded[n]}
        finally:
            restore(generators, trainers)
        self._drawn = {**(self._drawn or {}), **moved}
        self._others = [each for name, each in generators.items() if name not in self._drawn]
        return batch


class Streams:
    """A loader's own continuation of the trainer's global generators.

    While nothing else draws from one of them, the two are the same, and a draw here moves the
    trainer's too, as under torch. Once the trainer draws, each goes its own way. Seeding the
    trainer's again makes the next pass begin from there.

    Attributes:
        states: Where the loader's streams stand. Empty before their first use.
        parted: The trainer's generators that have been moved away from these streams' numbers.
    """

    def __init__(self) -> None:
        self.states: States = {}
        self.parted: set[str] = set()
        self._initial_seed = 0
        self._trainers: States = {}
        """The trainer's generators as they were last seen."""
        self._beginnings: dict[str, list[Any]] = {}
        """The recent states that were taken over, by which a repeated seed is recognised."""

    def follow_seeds(self) -> None:
        """Takes over the trainer's generators that have been seeded since the last pass."""
        has_new_seed = not self.states or torch.initial_seed() != self._initial_seed
        trainers = capture(global_generators())
        for name, state in trainers.items():
            beginnings = self._beginnings.setdefault(name, [])
            has_moved = name in self._trainers and state != self._trainers[name]
            if has_new_seed or (has_moved and (state in beginnings or _is_fresh(name, state))):
                self.states = {**self.states, name: state}
                self.parted.discard(name)
                if state not in beginnings:
                    beginnings[:] = [*beginnings[-_REMEMBERED:], state]
        self._initial_seed, self._trainers = torch.initial_seed(), trainers

    def resume(self, states: States, parted: Iterable[str]) -> None:
        """Goes on from saved streams. How the trainer was seeded until now has no effect."""
        self.states, self.parted, self._beginnings = states, set(parted), {}
        self._initial_seed, self._trainers = torch.initial_seed(), capture(global_generators())

    def run(self, action: Callable[[], T], is_midway: bool = False) -> T:
        """`action()`, with these streams in the place of the global generators.

        `is_midway` says that the action is a later step of a pass. If such steps draw, they use
        many of the numbers that the trainer's generator, and the next new loader, would draw too.
        So that generator is then moved elsewhere, once.
        """
        generators, before = global_generators(), self.states
        trainers = capture(generators)
        apart = {name: each for name, each in generators.items() if trainers[name] != before[name]}
        restore(apart, before)
        try:
            return action()
        finally:
            self.states = capture(generators)
            restore(apart, trainers)
            self._trainers = {**self.states, **{name: trainers[name] for name in apart}}
            for name in apart.keys() - self.parted if is_midway else ():
                if self.states[name] != before[name]:
                    self.parted.add(name)
                    _reseed({name: generators[name]}, entropy(_draw_from(name)))


def _draw_from(name: str) -> int:
    if name == "torch":
        return draw_seed(None)
    return random.getrandbits(63) if name == "random" else int(np.random.randint(2**31))


def draw_seed(generator: Any) -> int:
    """The seed of a pass, drawn as torch draws it."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def _is_fresh(name: str, state: Any) -> bool:
    """Whether a global generator has drawn nothing since it was seeded."""
    if name == "torch":
        fresh = torch.Generator().manual_seed(torch.initial_seed())
        return bool(torch.equal(fresh.get_state(), torch.default_generator.get_state()))
    if name == "random":
        words = state[1]
    elif state.value["bit_generator"] == "MT19937":
        words = state.value["state"]["key"][:2].tolist()
    else:
        return False
    # The two ways of seeding a Mersenne Twister leave these marks, which its first draw erases.
    by_integer = (1812433253 * (words[0] ^ words[0] >> 30) + 1) % 2**32
    return bool(words[0] == 2**31 or words[1] == by_integer)


def seed_worker(base_seed: int, worker: int) -> None:
    """Seeds a worker's global generators as torch does."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    np.random.seed(_generate_state(base_seed, worker))
