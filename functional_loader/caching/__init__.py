"""Builds the caches that `sources.Cache` reads."""
