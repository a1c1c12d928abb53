"""The frozen descriptions that a pipeline is made of. Each builds a node on its upstream node."""
