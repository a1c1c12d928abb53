"""Decodes, crops and resizes images. A picture comes as RGB uint8, height × width × 3."""

from functional_loader.images.combined import Together, Views
from functional_loader.images.crops import CenterCrop, RandomResizedCrop, Resize, Shrink
from functional_loader.images.decoding import decode
from functional_loader.images.rand_augment import RandAugment
from functional_loader.images.resizing import backend

__all__ = [
    "CenterCrop",
    "RandAugment",
    "RandomResizedCrop",
    "Resize",
    "Shrink",
    "Together",
    "Views",
    "backend",
    "decode",
]
