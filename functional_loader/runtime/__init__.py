"""Runs plans ahead of time, on workers that own nothing. It sees only opaque work and results."""
