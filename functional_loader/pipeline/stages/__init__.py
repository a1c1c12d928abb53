"""The frozen descriptions that a pipeline is made of. Each builds a node from the node above it."""
