"""Batches as `jax.Array`s, and steps under `jit`. Importing this makes `State` a pytree."""

from functional_loader._util.extras import require as _require

_require("jax", "jax", "functional_loader.jax")

from functional_loader.jax.loader import Loader  # noqa: E402
from functional_loader.jax.processes import should_stop  # noqa: E402
from functional_loader.jax.tracing import traceable  # noqa: E402

__all__ = ["Loader", "should_stop", "traceable"]
