"""The Hugging Face `Trainer`, with pipelines for its datasets."""

from functional_loader._util.extras import require as _require

_require("transformers", "transformers", "functional_loader.transformers")

from functional_loader.transformers.trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
