"""A gated MLP, `down(activation(gate(x)) * up(x))`, in three or four launches."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module, functional
from torch.overrides import has_torch_function_unary

from fp8_iree.errors import ArgumentError
from fp8_iree.torch.nn import products
from fp8_iree.torch.nn.linear import Linear, is_watched, quantized_weight
from fp8_iree.torch.nn.recipes import FP8_FORMATS
from fp8_iree.torch.ops import gradients, layer_ops

#: Each activation's name in the compiler, and PyTorch's function for it.
ACTIVATIONS = {
    "silu": ("silu", functional.silu),
    "gelu": ("erf", functional.gelu),
    "gelu_tanh": ("tanh", partial(functional.gelu, approximate="tanh")),
}


class GatedMLP(Module):
    """`down(activation(gate(x)) * up(x))`, for `Linear`s that quantise their inputs.

    `names` are those that the three layers have in the module and in its state dict. A call that
    needs a gradient, or whose layers have hooks or stored input scales, takes them one by one.
    """

    def __init__(
        self,
        gate: Linear,
        up: Linear,
        down: Linear,
        activation: str = "silu",
        names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ArgumentError(f"activation must be one of {', '.join(ACTIVATIONS)}")
        if reason := why_not_gated(gate, up, down):
            raise ArgumentError(f"these layers make no gated MLP: {reason}")
        if len({*names}) != 3 or len(names) != 3:
            raise ArgumentError(f"the layers need three different names, not {names}")
        self.activation, self.in_features = activation, gate.in_features
        self.names = names[0], names[1], names[2]
        for name, layer in zip(names, (gate, up, down), strict=True):
            self.add_module(name, layer)

    def forward(self, input: Tensor) -> Tensor:
        gate, up, down = (self._modules[name] for name in self.names)
        if can_fuse(input, gate, up, down):
            return fused(input, gate, up, down, self.activation)
        return down(ACTIVATIONS[self.activation][1](gate(input)) * up(input))

    @property
    def fusable_layers(self) -> tuple[Module, ...] | None:
        """The gate, up and down layers, unless they always rule out the fused kernel."""
        layers = tuple(self._modules[name] for name in self.names)
        return None if why_not_gated(*layers) or has_input_scales(*layers[:2]) else layers

    def extra_repr(self) -> str:
        return f"activation={self.activation}"


def why_not_gated(gate: Module, up: Module, down: Module) -> str | None:
    """Why one kernel cannot compute the first two layers, and quantise the third one's input."""
    layers = gate, up, down
    if not all(
        isinstance(layer, Linear) and quantized_weight(layer) is not None for layer in layers
    ):
        return "each must be a Linear"
    first, second, last = (layer.weight.scheme for layer in layers)
    if not all(_is_plain_fp8(layer.weight) for layer in layers):
        return "each must quantise its input, to the FP8 format of its dense weights"
    if first.shape != second.shape or last.in_features != first.out_features:
        return "their sizes do not fit"
    is_alike = first.recipe.format == second.recipe.format and first.accumulate == second.accumulate
    blocks = [(scheme.weight_extents, scheme.input_extents) for scheme in (first, second)]
    if not is_alike or blocks[0] != blocks[1] or (gate.bias is None) != (up.bias is None):
        return "gate and up must have one recipe, and both or neither a bias"
    return None


def _is_plain_fp8(weight: Any) -> bool:
    """Whether the weight and its input are FP8 matrices that need nothing but their scales."""
    recipe = weight.scheme.recipe
    is_fp8 = recipe.format == recipe.input_format and recipe.format in FP8_FORMATS.values()
    is_special = recipe.sparse or recipe.activation_limit or weight.input_order is not None
    return bool(recipe.activations and is_fp8 and not is_special)


def has_input_scales(gate: Module, up: Module) -> bool:
    """Stored scales may differ, and comparing them would wait for the device at every call."""
    return gate.weight.input_scale is not None or up.weight.input_scale is not None


def can_fuse(input: Tensor, gate: Module, up: Module, down: Module) -> bool:
    """Whether `fused` gives what calling the three layers would give, but for rounding."""
    layers = gate, up, down
    if why_not_gated(*layers) or any(type(layer) is not Linear for layer in layers):
        return False
    if is_watched(layers) or has_torch_function_unary(input):
        return False
    if has_input_scales(gate, up) or products.why_no_kernel(input):
        return False
    parameters = [p for layer in layers for p in (layer.weight, layer.bias)]
    return not gradients.are_needed((input, *parameters))


def fused(input: Tensor, gate: Module, up: Module, down: Module, activation: str) -> Tensor:
    """Quantise the input once, and make one op of both products, the gate and the next codes."""
    first, second, last = gate.weight, up.weight, down.weight
    rows = products.checked_rows(products.autocast(input), first)
    how, extents = (
        (first.scheme.input_extents, first.scheme.recipe.format),
        products.input_extents(last),
    )
    codes, scale = layer_ops.call(layer_ops.quantize, (rows, None), *how)
    x = products.Operand(codes, scale, how[0])
    hidden, *computed = layer_ops.gated(
        x.codes,
        first.codes,
        x.scale,
        first.scale,
        gate.bias,
        second.codes,
        second.scale,
        up.bias,
        last.input_scale,
        *products.options(x, first),
        rows.dtype,
        ACTIVATIONS[activation][0],
        extents,
        last.scheme.recipe.format,
    )
    operand = products.Operand(hidden, computed[0] if computed else last.input_scale, extents)
    return products.shaped_like(products.multiply(operand, last, down.bias, rows.dtype), input)
