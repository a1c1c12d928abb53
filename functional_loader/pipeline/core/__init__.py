"""What all nodes have in common. It imports nothing else from `pipeline`."""
