"""Gives a rank its rows of a pipeline that a trainer was handed whole.

Workers import this package for its stages, so it must not import torch.
"""
