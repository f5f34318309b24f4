"""`fuse=True`, which runs a model's MLPs through the `torch.compile` backend, and nothing else."""

from functools import cache, partial
from typing import Any

import torch
from torch.nn import Module

from fp8_iree.torch.nn.gated import GatedMLP
from fp8_iree.torch.nn.linear import is_watched, quantized_weight


def fuse_mlps(model: Module) -> None:
    """Take each module that has several quantised layers of its own, and one argument."""
    for module in model.modules():
        layers = sum(quantized_weight(child) is not None for child in module.children())
        code = getattr(type(module).forward, "__code__", None)
        if layers > 1 and code and code.co_argcount == 2 and not is_fused(module):
            vars(module).setdefault("forward", partial(_forward, module))


def is_fused(module: Module) -> bool:
    if isinstance(module, GatedMLP):
        return module.fusable_layers is not None
    return getattr(vars(module).get("forward"), "func", None) is _forward


def _forward(module: Module, *args: Any, **kwargs: Any) -> Any:
    # A compiled function does not notice hooks that are added later.
    forward = type(module).forward
    if is_watched(module.children()) or torch.compiler.is_compiling():
        return forward(module, *args, **kwargs)
    return _compiled(forward)(module, *args, **kwargs)


@cache
def _compiled(forward: Any) -> Any:
    return torch.compile(forward, backend="fp8_iree", dynamic=True)
