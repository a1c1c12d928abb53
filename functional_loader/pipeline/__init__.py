"""Descriptions of pipelines, and the two halves of a step: plan and load."""

# cloudpickle sends a class by name only if the module that it names is imported. Otherwise a
# worker's batch would arrive in a copy of `Padded`, which `isinstance` does not know.
from functional_loader.pipeline import collate  # noqa: F401
