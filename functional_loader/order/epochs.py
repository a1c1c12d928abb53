"""Steps and epochs by arithmetic, where an epoch's length is known."""

from typing import NamedTuple


class EpochSteps(NamedTuple):
    """Epochs of `length` samples, cut into batches of `size` with this `remainder`."""

    length: int
    size: int
    remainder: str

    @property
    def regular(self) -> bool:
        """Whether every epoch has the same number of steps."""
        return self.remainder != "wrap" or not self.length % self.size

    def steps_in(self, samples: int) -> int:
        return samples // self.size if self.remainder == "drop" else -(-samples // self.size)

    def steps_until(self, cursor: int, epochs: int) -> int:
        """The steps from `cursor` until `epochs` epochs have ended."""
        if self.remainder == "wrap" or not epochs:
            return self.steps_in(max(epochs * self.length - cursor, 0))
        return self.steps_in(self.length - cursor) + (epochs - 1) * self.steps_in(self.length)

    def after(self, cursor: int, steps: int) -> tuple[int, int, int]:
        """The epochs that end within `steps` steps, the cursor then, and the samples drawn."""
        length, size, remainder = self
        if remainder == "wrap":
            return *divmod(cursor + steps * size, length), steps * size
        if steps < (left := self.steps_in(length - cursor)):
            return 0, cursor + steps * size, steps * size
        each = self.steps_in(length)
        epochs, rest = divmod(steps - left, each)
        drawn = min(left * size, length - cursor) + epochs * min(each * size, length)
        return epochs + 1, rest * size, drawn + rest * size
