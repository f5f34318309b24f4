"""Replaces a model's linear layers."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch.nn import Module

from fp8_iree.errors import ArgumentError
from fp8_iree.torch import gated
from fp8_iree.torch.linear import Linear, float_weight
from fp8_iree.torch.recipes import Recipe, find_recipe


def quantize_model(
    model: Module,
    recipe: str | Recipe = "row",
    *,
    skip: str | Sequence[str] = (),
    accumulate: str = "precise",
    fuse: bool = True,
) -> Module:
    """Swap each linear layer for a `Linear`, in place, and give the model.

    `skip` has shell patterns for the names of layers, or of modules, to leave as they are.
    With `fuse`, each module that is a gated MLP becomes a `GatedMLP`.
    """
    recipe = find_recipe(recipe)
    modules = dict(model.named_modules(remove_duplicate=False))
    kept: set[Module] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        matches = [module for name, module in modules.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise ArgumentError(f"the model has no module called '{pattern}' to skip")
        kept.update(each for module in matches for each in module.modules())
    layers = [each for each in model.modules() if float_weight(each) is not None]
    swaps = {
        layer: Linear.from_float(layer, recipe, accumulate=accumulate)
        for layer in layers
        if layer not in kept
    }
    model = swap(model, swaps)
    return fuse_gated(model) if fuse else model


def fuse_gated(model: Module) -> Module:
    return swap(model, {each: mlp for each in model.modules() if (mlp := gated.fused(each))})


def swap(model: Module, swaps: Mapping[Module, Module]) -> Module:
    """Put each module's replacement in every place that it has."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in swaps:
                parent._modules[name] = swaps[child].train(child.training)
        # These have fused paths that read a layer's weights, and never call it.
        if isinstance(parent, torch.nn.TransformerEncoderLayer):
            parent.activation_relu_or_gelu = 0
        elif isinstance(parent, torch.nn.TransformerEncoder):
            parent.use_nested_tensor = False
    return swaps.get(model, model)
