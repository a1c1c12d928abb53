"""Runs a built pipeline: plans its steps, keeps shared results, and loads in the calling thread."""
