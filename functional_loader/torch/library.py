"""torch itself, or an error that names its extra."""

from functional_loader._util.extras import require

torch = require("torch", "torch", "functional_loader.torch")
