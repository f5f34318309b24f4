"""Runs a whole module of quantised experts as one compiled program, where its recipe allows."""

import math
from dataclasses import astuple
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from compiler_plugin.layers import Gate
from fp8_iree.torch.nn.gated import ACTIVATIONS
from fp8_iree.torch.nn.linear import is_watched
from fp8_iree.torch.nn.stacks import Stack
from fp8_iree.torch.ops import gradients, layer_ops

_ROLES = "gate", "up", "down"
#: The names under which `transformers`' configurations give the number of choices of a token.
_TOP_K = "num_experts_per_tok", "top_k_experts", "moe_topk"


def find_gate(module: Module) -> None:
    """Record which of the compiler's gates gives what the module's own does, if any does."""
    module._fused_gate = None
    if not module.has_gate:
        return
    _, slope, *limits = _gate_settings(module)
    steps = torch.logspace(-3, 3, 49, device="cpu")
    pairs = torch.cartesian_prod(*[torch.cat([-steps, steps])] * 2)
    try:
        with torch.no_grad():
            wanted = module._apply_gate(pairs.clone()).flatten()
    except Exception:  # whatever a gate with parameters of its own raises on two columns
        return
    for (activation, function), own_slope, shift, limit in product(
        ACTIVATIONS.values(), {1.0, slope or 1.0}, (0.0, 1.0), {math.inf, *filter(None, limits)}
    ):
        gate, up = pairs[:, 0].clamp(max=limit), pairs[:, 1].clamp(-limit, limit)
        values = function(own_slope * gate) / own_slope * (up + shift)
        if values.shape == wanted.shape and torch.allclose(values, wanted, 1e-5, 1e-6):
            found = Gate(activation, float(own_slope), shift, float(limit))
            module._fused_gate = _gate_settings(module), astuple(found)


def _gate_settings(module: Module) -> tuple[Any, ...]:
    """What a module's gate may depend on: its activation, a slope and two limits."""
    activation = getattr(module, "act_fn", None)
    kind = type(activation) if isinstance(activation, Module) else activation
    numbers = (getattr(module, name, None) for name in ("alpha", "limit", "swiglu_limit"))
    return kind, *(number if isinstance(number, int | float) else None for number in numbers)


def applies(module: Module) -> bool:
    """Whether the block computes what the module's stacks and its gate would, one by one."""
    gate = getattr(module, "_fused_gate", None)
    if not gate or gate[0] != _gate_settings(module) or "_apply_gate" in vars(module):
        return False
    if getattr(module, "has_post_expert_norm", False) or module.gate.scheme != module.up.scheme:
        return False
    is_hooked = is_watched(module.children())
    return not is_hooked and all(_is_plain(getattr(module, role)) for role in _ROLES)


def _is_plain(stack: Stack) -> bool:
    """Whether each row of the stack's input is quantised alone, and alike for every expert."""
    recipe = stack.scheme.recipe
    by_expert = any(part is not None for part in (stack.input_scale, stack.input_order))
    return not (by_expert or recipe.scales_whole_input or recipe.sparse or recipe.activation_limit)


def call(module: Module, x: Tensor, choices: Tensor, weights: Tensor, device: Any = None) -> Tensor:
    """The module's result for dense rows. `device` is where to put its tensors first."""
    biases = dict.fromkeys(_ROLES)
    if module.has_bias:
        both = module.gate_up_proj_bias
        halves = (
            both.chunk(2, 1) if module.is_concatenated else both.unflatten(1, (-1, 2)).unbind(2)
        )
        biases = dict(zip(_ROLES, (*halves, module.down_proj_bias), strict=True))
    parts = [
        biases[role] if part == "bias" else getattr(getattr(module, role), part)
        for role in _ROLES
        for part in layer_ops.EXPERT_PARTS
    ]
    parts = [None if part is None else part.to(device).contiguous() for part in parts]
    activation, *constants = module._fused_gate[1]
    how = *_how(module.up), *_how(module.down), module.up.scheme.accumulate
    tensors = x, choices.contiguous(), weights.contiguous(), *parts
    return layer_ops.call(layer_ops.experts, tensors, *how, activation, tuple(constants))[0]


def _how(stack: Stack) -> tuple[Any, ...]:
    scheme, recipe = stack.scheme, stack.scheme.recipe
    x_format = recipe.input_format if recipe.activations else ""
    return recipe.format, scheme.input_extents, scheme.weight_extents, x_format


def takes(module: Module, x: Tensor, weights: Tensor) -> bool:
    """Whether the block can run this call. It has no gradient, and takes f32 only to quantise."""
    if not applies(module):
        return False
    if x.itemsize > 2 and not all(
        stack.scheme.recipe.activations for stack in (module.up, module.down)
    ):
        return False
    return not gradients.are_needed((x, weights, *module.parameters()))


def hollow_call(module: Module, x: Tensor) -> Tensor:
    """A call on meta tensors, with as many choices as the module's configuration names."""
    top = next(filter(None, (getattr(module.config, name, None) for name in _TOP_K)), 1)
    weights = x.new_empty(len(x), top, dtype=torch.float32)
    return call(module, x, weights.long(), weights, "meta")
