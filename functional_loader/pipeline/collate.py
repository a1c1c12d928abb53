"""The module in which pickles look for `Padded`, those that earlier releases wrote included."""

from functional_loader.pipeline.batching.collate import Padded

__all__ = ["Padded"]
