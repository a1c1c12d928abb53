"""Descriptions of pipelines, and the two halves of a step: plan and load."""
