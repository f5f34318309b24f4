"""Runs a model on example inputs."""

from collections.abc import Mapping
from typing import Any

from torch.nn import Module


def run(model: Module, batch: Any) -> Any:
    """Call a model with a mapping of keywords, a tuple or list of arguments, or one argument."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)
