"""Reads containers, packets and frames with PyAV, for `video`, `audio` and their sources."""
