"""Loads datasets and pipelines for PyTorch. Importing it changes nothing in torch."""

from functional_loader._util.extras import require as _require

_require("torch", "torch", "functional_loader.torch")

from functional_loader.torch.dropin.loader import DataLoader  # noqa: E402
from functional_loader.torch.loader import PipelineLoader  # noqa: E402
from functional_loader.torch.packing import check_packing  # noqa: E402
from functional_loader.torch.ranks import should_stop  # noqa: E402

__all__ = ["DataLoader", "PipelineLoader", "check_packing", "should_stop"]
