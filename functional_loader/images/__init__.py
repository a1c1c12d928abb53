"""Decodes, crops and resizes images. Every result is RGB uint8, height × width × 3."""

from functional_loader.images.crops import CenterCrop, RandomResizedCrop
from functional_loader.images.decoding import decode

__all__ = ["CenterCrop", "RandomResizedCrop", "decode"]
