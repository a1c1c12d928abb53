"""zarr and N5 arrays, read by TensorStore."""
