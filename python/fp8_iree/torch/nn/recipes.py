"""How a layer's weights and activations are quantised."""

import re
from dataclasses import dataclass, replace

import numpy as np
import torch

from compiler_plugin.rounding import ceil_div
from fp8_iree.errors import ArgumentError
from fp8_iree.quant import quantisation
from fp8_iree.quant.quantisation import Block, Quantized
from fp8_iree.runtime.arrays import Array
from fp8_iree.torch.dtypes import FP8, from_numpy
from fp8_iree.torch.nn import quantising, sparsity

#: The rows and the columns that share a scale. Zero stands for all of them.
Extents = tuple[int, int]

_TEXT = re.compile(
    r"format=(\w+),block=(tensor|row|\d+x\d+)(?:,activations=(tensor|row|\d+))?(,zero_point)?"
    r"(?:,activation_format=(\w+))?(?:,activation_limit=(\d+(?:\.\d+)?(?:e[+-]\d+)?))?(,sparse)?"
)
#: The FP8 formats that PyTorch has types for.
FP8_FORMATS = dict(zip(FP8, ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"), strict=True))
_ACTIVATION_FORMATS = (*FP8_FORMATS.values(), "s8", "mxfp8", "mxfp4", "nvfp4")


@dataclass(frozen=True)
class Recipe:
    """A way to quantise a layer.

    Args:
        format: The weights' format, as `fp8_iree.quantize` names it.
        block: The weights that share a scale, as for `fp8_iree.quantize`.
        activations: The inputs that share a scale: `"tensor"`, `"row"` or a count of columns.
            Without it, the input is left as it is.
        zero_point: Give integer weights a zero point for each scale.
        activation_format: An FP8 format, `"s8"`, `"mxfp8"`, `"mxfp4"` or `"nvfp4"`. It defaults to
            the weights' format.
        activation_limit: The magnitude to which inputs are clamped before they are quantised.
        sparse: Keep only the two largest of each four weights along K. They must be FP8 or `"s8"`.
    """

    format: str = "e4m3"
    block: Block | None = None
    activations: Block | None = None
    zero_point: bool = False
    activation_format: str | None = None
    activation_limit: float | None = None
    sparse: bool = False

    def __post_init__(self) -> None:
        from_numpy(self.quantize(np.zeros((1, 1))).data)
        if self.sparse and (self.format not in (*FP8_FORMATS.values(), "s8") or self.zero_point):
            raise ArgumentError("sparse weights must be FP8 or 's8', with no zero points")
        inputs, format, limit = self.activations, self.input_format, self.activation_limit
        if inputs is None:
            if (self.activation_format, limit) != (None, None):
                raise ArgumentError("activation_format and activation_limit need activations")
            return
        if inputs not in ("tensor", "row") and not (isinstance(inputs, int) and inputs > 0):
            raise ArgumentError(f"activations must be 'tensor', 'row' or a count, not {inputs!r}")
        if format not in _ACTIVATION_FORMATS:
            known = ", ".join(_ACTIVATION_FORMATS)
            raise ArgumentError(f"activation_format must be one of {known}, not {format}")
        if (width := quantisation.fixed_block(format)) not in (None, inputs):
            raise ArgumentError(f"activations must be {width} for {format}, not {inputs!r}")
        if limit is not None and not (isinstance(limit, int | float) and 0 < limit < np.inf):
            raise ArgumentError(f"activation_limit must be a positive number, not {limit!r}")

    @property
    def input_format(self) -> str:
        """The format to which the input is quantised, if it is."""
        return self.activation_format or self.format

    @property
    def takes_input_scale(self) -> bool:
        """Whether a layer can quantise its input with a stored scale. MX has no place for one."""
        return self.activations is not None and not self.input_format.startswith("mx")

    @property
    def scales_whole_input(self) -> bool:
        """Whether one scale is for all of a call's input, as NVFP4's second level is."""
        is_nvfp4 = self.activations is not None and self.input_format == "nvfp4"
        return self.activations == "tensor" or is_nvfp4

    def quantize(self, weight: Array) -> Quantized:
        return quantisation.quantize(weight, self.format, self.block, zero_point=self.zero_point)

    def tensors(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        """The codes and scales of N x K float weights. Meta weights give meta tensors."""
        if weight.is_meta:
            return self._meta_tensors(*weight.shape)
        if self.sparse:
            dense = replace(self, sparse=False).tensors(sparsity.pruned(weight.detach()))
            return dense | sparsity.compressed(dense["codes"])
        how = self.format, self.weight_extents, self.zero_point
        if weight.numel() and (parts := quantising.quantize(weight.detach(), *how)):
            return parts
        stored = self.quantize(weight.detach().cpu().float().numpy())
        arrays = {
            "codes": stored.data,
            "scale": stored.scale,
            "zero_point": stored.zero_point,
            "tensor_scale": stored.tensor_scale,
        }
        return {
            name: _as_grid(from_numpy(array)).to(weight.device)
            for name, array in arrays.items()
            if array is not None
        }

    def _meta_tensors(self, n: int, k: int) -> dict[str, torch.Tensor]:
        height, _ = self.weight_extents
        tensors = self.tensors(torch.zeros(1, k, device="cpu"))
        for name, row in tensors.items():
            is_per_row = name in ("codes", "metadata")
            shape = (n if is_per_row else ceil_div(n, height), -1) if row.dim() else ()
            tensors[name] = torch.empty_like(row.expand(shape), device="meta")
        return tensors

    @property
    def weight_extents(self) -> Extents:
        return extents_of(self.quantize(np.zeros((1, 1))).block)

    @property
    def text(self) -> str:
        """The recipe as a state dict records it. Recipes that mean the same have the same text."""
        height, width = self.weight_extents
        block = f"{height}x{width}" if width else "row" if height else "tensor"
        fields = {
            f"format={self.format},block={block}": True,
            f"activations={self.activations}": self.activations,
            "zero_point": self.zero_point,
            f"activation_format={self.input_format}": self.input_format != self.format,
            f"activation_limit={float(self.activation_limit or 0)}": self.activation_limit,
            "sparse": self.sparse,
        }
        return ",".join(field for field, is_stated in fields.items() if is_stated)

    @staticmethod
    def parse(text: str) -> "Recipe":
        """The recipe whose `text` this is."""
        found = _TEXT.fullmatch(text)
        if not found:
            raise ArgumentError(f"the recipe '{text}' is not one that this release can read")

        def block(word: str) -> Block:
            if word in ("tensor", "row"):
                return "tensor" if word == "tensor" else "row"
            *height, width = map(int, word.split("x"))
            return (height[0], width) if height not in ([], [1]) else width

        activations = block(found[3]) if found[3] else None
        rest = found[5], float(found[6]) if found[6] else None, bool(found[7])
        return Recipe(found[1], block(found[2]), activations, bool(found[4]), *rest)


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
    "sparse": Recipe("e4m3", "row", activations="row", sparse=True),
    "int8": Recipe("s8", "row", activations="row"),
    "int4-fp8": Recipe("s4", 128, activations="row", activation_format="e4m3"),
    "mxfp4-fp8": Recipe("mxfp4", activations="row", activation_format="e4m3"),
    "mxfp8": Recipe("mxfp8", activations=32),
    "mxfp4": Recipe("mxfp4", activations=32),
    "nvfp4": Recipe("nvfp4", activations=16),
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
