"""Readers for the files that people already have. Each is a `Source`: pass it to `fl.source`."""
