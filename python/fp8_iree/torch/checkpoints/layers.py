"""Reads one quantised layer of another program's checkpoint, and checks it against its recipe."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from fp8_iree.errors import LoadError, well_formed
from fp8_iree.torch.checkpoints.formats import unstated
from fp8_iree.torch.checkpoints.formats.base import Format, StoredLayer
from fp8_iree.torch.dtypes import text_of
from fp8_iree.torch.nn.recipes import FP8_FORMATS, Recipe
from fp8_iree.torch.nn.schemes import Scheme
from fp8_iree.torch.nn.state import KEYS, State
from fp8_iree.torch.nn.weights import QuantizedWeight


def read(layer: StoredLayer, format: Format | None, accumulate: str) -> QuantizedWeight:
    """The weight of a layer that has codes. Its tensors are taken out of the checkpoint."""
    recipe, parts = unstated.read(layer) if format is None else _stated(layer, format)
    if recipe.format == "e4m3":  # which a configuration says of any FP8
        recipe = replace(recipe, format=FP8_FORMATS.get(parts["codes"].dtype, "e4m3"))
    scheme, wanted = _layout(recipe, accumulate, *layer.shape)
    parts = {name: _fitted(layer, name, part, wanted[name], recipe) for name, part in parts.items()}
    return QuantizedWeight.of(scheme, parts, torch.float32)


def _stated(layer: StoredLayer, format: Format) -> tuple[Recipe, State]:
    name_in_file = layer.tensors[layer.codes_key or ""].name.rpartition(".")[0]
    with well_formed(format.file):
        stated = format.stated((layer.name, name_in_file))
    if stated is None:
        raise LoadError(f"{layer.codes_key} is codes, but {format.file} gives it no scheme")
    return stated.recipe, format.parts(layer, stated)


@cache
def _layout(recipe: Recipe, accumulate: str, n: int, k: int) -> tuple[Scheme, State]:
    """A scheme, and a meta tensor for each part that it may have."""
    scheme = Scheme.of(recipe, accumulate, n, k)
    return scheme, recipe.tensors(torch.empty(n, k, device="meta")) | scheme.optional_parts("meta")


def _fitted(layer: StoredLayer, name: str, part: Tensor, wanted: Tensor, recipe: Recipe) -> Tensor:
    """A stored part in our type and shape. Programs differ in where they put sizes of one."""
    key = layer.key(KEYS[name])
    if wanted.dtype is torch.float32:
        if not part.is_floating_point():
            raise LoadError(f"{key} is {part.dtype}; store E8M0 scales as torch.float8_e8m0fnu")
        part = part.float()
    elif wanted.dtype is torch.float8_e8m0fnu and part.dtype is torch.uint8:
        part = part.view(wanted.dtype)
    is_table = part.dim() == 2 and part.numel() > 1
    fits = (
        part.shape == wanted.shape if is_table else part.squeeze().shape == wanted.squeeze().shape
    )
    if not fits or part.dtype != wanted.dtype:
        needed = (
            f"{recipe.text} needs {text_of(wanted)} for {layer.shape[0]}x{layer.shape[1]} weights"
        )
        raise LoadError(f"{key} is {text_of(part)}, but {needed}")
    return part.reshape(wanted.shape).contiguous()
