"""What the two decoders of sound have in common."""

from typing import Protocol

from functional_loader.sources.media.inputs import check_fits
from functional_loader.tensors import Array

NO_SAMPLES = "audio has no samples. Leave it out of the data."


class Sound(Protocol):
    """An open sound, at the rate and with the channels that it is stored in."""

    rate: int
    channels: int

    def count(self) -> int:
        """The true number of samples."""

    def read(self, start: int, stop: int | None) -> Array:
        """That slice of the sound, as float32, samples × channels."""


def check_samples(samples: int, channels: int) -> None:
    advice = "Ask for a part of it, with start= and seconds=."
    check_fits("audio", f"{samples:,} × {channels} samples", 4 * samples * channels, advice)
