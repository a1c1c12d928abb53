"""Imports an optional library, or says which extra installs it."""

import importlib
from typing import Any

from functional_loader.errors import MissingExtra


def require(module: str, extra: str, feature: str) -> Any:
    """Returns `module`. `feature` names what the user asked for, as in "sources.Parquet"."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        raise MissingExtra(
            f"{feature} needs {missing}, which is not installed. "
            f'Install it with: pip install "functional-loader[{extra}]"'
        ) from error
