"""Decides which steps and tasks to compute ahead of the caller, and how many at once."""
