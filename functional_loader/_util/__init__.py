"""Helpers that know nothing of pipelines, storage or workers."""
