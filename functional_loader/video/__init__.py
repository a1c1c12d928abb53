"""Decodes frames and clips. Every result is upright RGB uint8, time × height × width × 3."""

from functional_loader.video.decoding import Info, decode, info
from functional_loader.video.random_clip import RandomClip

__all__ = ["Info", "RandomClip", "decode", "info"]
