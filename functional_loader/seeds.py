"""Seeds for everything in a run, from one number."""

import operator
from dataclasses import dataclass

from functional_loader._util.arguments import checked_seed
from functional_loader._util.hashing import digest


@dataclass(frozen=True, init=False, repr=False)
class Seeds:
    """Derives named seeds by hashing, so that neighbouring seeds, ranks and names share nothing.

    Each result is below 2**32, which `random`, NumPy, JAX and torch all accept.

    Examples:
        >>> first, second = Seeds(0).spawn(0), Seeds(0).spawn(1)
        >>> first.seed("dropout") == second.seed("dropout")
        False
        >>> first.shared_seed("data") == second.shared_seed("data")
        True
    """

    _root: int
    _spawns: tuple[int, ...]

    def __init__(self, seed: int) -> None:
        object.__setattr__(self, "_root", checked_seed(seed))
        object.__setattr__(self, "_spawns", ())

    def spawn(self, index: int) -> "Seeds":
        """The seeds of rank `index`."""
        child = Seeds(self._root)
        object.__setattr__(child, "_spawns", (*self._spawns, operator.index(index)))
        return child

    def seed(self, name: str) -> int:
        """A seed that differs between spawns."""
        return digest("own", self._root, self._spawns, name) >> 32

    def shared_seed(self, name: str) -> int:
        """A seed that is the same in every spawn."""
        return digest("shared", self._root, name) >> 32

    def __repr__(self) -> str:
        return f"Seeds({self._root})" + "".join(f".spawn({index})" for index in self._spawns)
