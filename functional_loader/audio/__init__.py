"""Decodes and resamples sound. Every result is float32, with time first and full scale at 1."""

from functional_loader.audio.decoding import Info, RandomSegment, decode, info

__all__ = ["Info", "RandomSegment", "decode", "info"]
