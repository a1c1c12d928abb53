"""Runs pipelines for PyTorch. Importing it changes nothing in torch."""

from functional_loader.torch.loader import DataLoader
from functional_loader.torch.ranks import should_stop

__all__ = ["DataLoader", "should_stop"]
