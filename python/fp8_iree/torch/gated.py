"""A gated MLP as one module, and how one is recognised in a model."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import Module, functional

from fp8_iree.errors import ArgumentError
from fp8_iree.torch import layer_ops
from fp8_iree.torch.linear import Linear

_ACTIVATIONS = {"silu": "silu", "gelu": "erf", "gelu_tanh": "tanh"}


class GatedMLP(Module):
    """`down(activation(gate(x)) * up(x))`, for `Linear`s that quantise their inputs.

    `x` is quantised once, and both products, the gate and the next quantisation are one op.
    `names` are those that the three layers have in the state dict.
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
        if activation not in _ACTIVATIONS:
            raise ArgumentError(f"activation must be one of {', '.join(_ACTIVATIONS)}")
        if reason := _objection(gate, up, down):
            raise ArgumentError(f"these layers make no gated MLP: {reason}")
        self.activation, self.in_features = activation, gate.in_features
        for name, layer in zip(names, (gate, up, down), strict=True):
            self.add_module(name, layer)

    def forward(self, input: Tensor) -> Tensor:
        gate, up, down = self._modules.values()
        x, x_scale = gate.prepare(input)
        hidden, *computed = layer_ops.gated(
            x,
            gate.weight,
            x_scale,
            gate.weight_scale,
            gate.bias,
            down.input_scale,
            up.weight,
            up.weight_scale,
            up.bias,
            *gate.options,
            input.dtype,
            _ACTIVATIONS[self.activation],
            down.input_extents,
            down.weight.dtype,
        )
        return down.multiply(hidden, computed[0] if computed else down.input_scale, input)

    def extra_repr(self) -> str:
        return f"activation={self.activation}"


def _objection(gate: Module, up: Module, down: Module) -> str | None:
    if not all(isinstance(each, Linear) and each.recipe.activations for each in (gate, up, down)):
        return "each must be a Linear that quantises its input"
    if gate.weight.shape != up.weight.shape or down.in_features != gate.out_features:
        return "their sizes do not fit"
    if gate.options != up.options or (gate.bias is None) != (up.bias is None):
        return "gate and up must have one recipe, and both or neither a bias"
    scales = [each.input_scale for each in (gate, up) if each.input_scale is not None]
    if len(scales) == 1 or (scales and not scales[0].is_meta and not torch.equal(*scales)):
        return "gate and up must have the same input scale"
    return None


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: Module, name: str) -> bool:
        return isinstance(module, Linear)


def fused(module: Module) -> GatedMLP | None:
    """`module` as a `GatedMLP`, if tracing it shows that it computes that and nothing else."""
    layers = {name: each for name, each in module.named_children() if isinstance(each, Linear)}
    tensors = sum(len(each.state_dict()) for each in layers.values())
    if len(layers) != 3 or isinstance(module, GatedMLP) or len(module.state_dict()) != tensors:
        return None
    if any(each._forward_hooks or each._forward_pre_hooks for each in module.modules()):
        return None
    try:
        nodes = list(_Tracer().trace(module).nodes)
    except Exception:  # whatever a module raises when it is given a proxy
        return None
    match _expression(nodes[-1].args[0]) if len(nodes) == 7 else None:
        case (down, ("mul", (activation, (gate, "x")), (up, "x"))) | (
            down,
            ("mul", (up, "x"), (activation, (gate, "x"))),
        ):
            names = gate, up, down
        case _:
            return None
    if activation not in _ACTIVATIONS or {*names} != layers.keys():
        return None
    gate, up, down = (layers[name] for name in names)
    return None if _objection(gate, up, down) else GatedMLP(gate, up, down, activation, names)


def _expression(node: Any) -> Any:
    """As nested tuples, each the name of a layer or of a function, and then its arguments."""
    if not isinstance(node, fx.Node):
        return None
    if node.op == "placeholder":
        return "x"
    name = node.target if node.op == "call_module" else None
    if node.target in (operator.mul, torch.mul) and not node.kwargs:
        name = "mul"
    elif node.target is functional.silu:
        name = "silu"
    elif node.target is functional.gelu:
        name = "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    return name, *map(_expression, node.args)
