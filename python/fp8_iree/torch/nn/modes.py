"""Puts a model in its mode for inference, for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn import Module


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Turn off dropout and gradients for a while."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
