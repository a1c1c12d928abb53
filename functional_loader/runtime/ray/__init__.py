"""The Ray executor: one actor for each worker, on the cluster that the user has connected to."""

from functional_loader._util.extras import require

require("ray", "ray", 'executor="ray"')
