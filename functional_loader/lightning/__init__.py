"""A Lightning data module for pipelines."""

from functional_loader._util.extras import require as _require

_require("lightning", "lightning", "functional_loader.lightning")

from functional_loader.lightning.data_module import DataModule  # noqa: E402

__all__ = ["DataModule"]
