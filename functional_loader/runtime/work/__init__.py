"""What a worker does, and how a pipeline and its results travel between processes."""
