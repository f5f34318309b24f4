"""How a layer's weights and activations are quantised."""

from dataclasses import dataclass

import numpy as np
import torch

from compiler_plugin.rounding import ceil_div
from fp8_iree import quantisation
from fp8_iree.arrays import Array
from fp8_iree.errors import ArgumentError
from fp8_iree.quantisation import Block, Quantized
from fp8_iree.torch.dtypes import FP8, from_numpy

#: The rows and the columns that share a scale. Zero stands for all of them.
Extents = tuple[int, int]


@dataclass(frozen=True)
class Recipe:
    """`format`, `block` and `zero_point` are `fp8_iree.quantize`'s, for the weights."""

    format: str = "e4m3"
    block: Block | None = None
    #: "tensor", "row" or a count of columns: quantise the input too, to the weights' FP8 format.
    activations: Block | None = None
    zero_point: bool = False

    def __post_init__(self) -> None:
        is_fp8 = from_numpy(self.quantize(np.zeros((1, 1))).data).dtype in FP8
        if self.activations is not None and not (is_fp8 and self.format.startswith("e")):
            raise ArgumentError(f"activations can be quantised only to FP8, not to {self.format}")
        inputs = self.activations
        if inputs not in (None, "tensor", "row") and not (isinstance(inputs, int) and inputs > 0):
            raise ArgumentError(f"activations must be 'tensor', 'row' or a count, not {inputs!r}")

    def quantize(self, weight: Array) -> Quantized:
        return quantisation.quantize(weight, self.format, self.block, zero_point=self.zero_point)

    def tensors(self, weight: torch.Tensor) -> dict[str, torch.Tensor | None]:
        """A `Linear`'s buffers for float weights. Of meta weights, only their shapes and types."""
        if weight.is_meta:
            return self._empty_tensors(*weight.shape)
        stored = self.quantize(weight.detach().cpu().float().numpy())
        arrays = {
            "weight": stored.data,
            "weight_scale": stored.scale,
            "weight_zero_point": stored.zero_point,
            "weight_scale_2": stored.tensor_scale,
        }
        return {
            name: None if each is None else _as_grid(from_numpy(each)).to(weight.device)
            for name, each in arrays.items()
        }

    def _empty_tensors(self, n: int, k: int) -> dict[str, torch.Tensor | None]:
        height, _ = self.weight_extents
        tensors = self.tensors(torch.zeros(1, k, device="cpu"))
        for name, row in tensors.items():
            if row is not None:
                shape = (n if name == "weight" else ceil_div(n, height), -1) if row.dim() else ()
                tensors[name] = torch.empty_like(row.expand(shape), device="meta")
        return tensors

    @property
    def weight_extents(self) -> Extents:
        return extents_of(self.quantize(np.zeros((1, 1))).block)


def extents_of(block: Block) -> Extents:
    if isinstance(block, str):
        return (0, 0) if block == "tensor" else (1, 0)
    height, width = block if isinstance(block, tuple | list) else (1, block)
    return int(height), int(width)


def _as_grid(scales: torch.Tensor) -> torch.Tensor:
    """Checkpoints keep a scale for each row as a column."""
    return scales[:, None] if scales.dim() == 1 else scales


RECIPES = {
    "tensor": Recipe("e4m3", "tensor", activations="tensor"),
    "row": Recipe("e4m3", "row", activations="row"),
    "block": Recipe("e4m3", (128, 128), activations=128),
    "fp8-weights": Recipe("e4m3", "row"),
    "int8-weights": Recipe("s8", "row"),
    "int4-weights": Recipe("u4", 128, zero_point=True),
    "mxfp8-weights": Recipe("mxfp8"),
    "mxfp4-weights": Recipe("mxfp4"),
    "nvfp4-weights": Recipe("nvfp4"),
}


def find_recipe(recipe: str | Recipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise ArgumentError(f"unknown recipe {recipe!r}; the recipes are {', '.join(RECIPES)}")
    return RECIPES[recipe]
