"""See inside a pipeline: where its time goes, what a batch holds, and whether it is pure."""

from functional_loader.tools.laws import check_pipeline
from functional_loader.tools.previews.preview import preview
from functional_loader.tools.profiling import profile

__all__ = ["check_pipeline", "preview", "profile"]
