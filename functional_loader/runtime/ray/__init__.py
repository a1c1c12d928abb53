"""The Ray executor: one actor for each worker, on the cluster that the user has connected to."""
