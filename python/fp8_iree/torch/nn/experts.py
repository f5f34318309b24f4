"""Runs a mixture of experts of `transformers` on quantised weights.

Such a module holds its experts' matrices as 3-D parameters, and looks up the function that
multiplies by them in a registry. A quantised one has a `Stack` for each projection instead.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fp8_iree.torch.dtypes import FLOATS
from fp8_iree.torch.nn import expert_block, products
from fp8_iree.torch.nn.products import Groups
from fp8_iree.torch.nn.recipes import Recipe
from fp8_iree.torch.nn.schemes import Scheme
from fp8_iree.torch.nn.stacks import Stack
from fp8_iree.torch.nn.weights import QuantizedWeight

#: The stacks of a quantised module, by the name of the float parameter that they replace.
_PROJECTIONS = {"gate_up_proj": ("gate", "up"), "up_proj": ("up",), "down_proj": ("down",)}


def is_experts(module: Module) -> bool:
    """Whether this is a module of experts that `transformers`' registry serves."""
    marks = "config", "has_gate", "is_concatenated", "is_transposed"
    return all(mark in vars(module) for mark in marks)


def projections(module: Module) -> dict[str, tuple[str, ...]]:
    """The names of the module's stacks, by the float parameter that holds their matrices."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    return {name: _PROJECTIONS[name] for name in (first, "down_proj")}


def stacks_of(module: Module) -> dict[str, Stack]:
    return {name: child for name, child in module.named_children() if isinstance(child, Stack)}


def is_float_experts(module: Module) -> bool:
    """Whether this is a module of experts whose matrices are plain float parameters."""
    if not is_experts(module):
        return False
    held = [module._parameters.get(name) for name in projections(module)]
    is_plain = all(type(p) is Parameter and p.dim() == 3 and p.dtype in FLOATS for p in held)
    is_offloaded = is_plain and held[0].is_meta and hasattr(module, "_hf_hook")
    names = (role for roles in projections(module).values() for role in roles)
    return is_plain and not is_offloaded and not any(hasattr(module, role) for role in names)


def sizes(module: Module, parameter: str) -> tuple[int, int, int]:
    """G, N and K of each stack that stands for this parameter."""
    roles = _PROJECTIONS[parameter]
    if stack := stacks_of(module).get(roles[0]):
        return len(stack.codes), *stack.scheme.shape
    count, *shape = getattr(module, parameter).shape
    n, k = shape[:: -1 if module.is_transposed else 1]
    return count, n // len(roles), k


def rows_of(module: Module, parameter: str) -> Iterator[tuple[str, slice]]:
    """Each stack that stands for this parameter, and its rows of an expert's N x K matrix."""
    roles, (_, n, _) = _PROJECTIONS[parameter], sizes(module, parameter)
    for place, role in enumerate(roles):
        is_block = module.is_concatenated or len(roles) == 1
        yield role, slice(place * n, place * n + n) if is_block else slice(place, None, 2)


def quantize(
    module: Module, parameter: str, values: Tensor, recipe: Recipe, accumulate: str
) -> dict[str, Stack]:
    """The stacks for one of the module's float parameters, which has these values."""
    count, n, k = sizes(module, parameter)
    scheme, stacks = Scheme.of(recipe, accumulate, n, k), {}
    for role, rows in rows_of(module, parameter):
        matrices = (values.mT if module.is_transposed else values).detach()[:, rows]
        stacks[role] = Stack.of((QuantizedWeight.from_float(scheme, m) for m in matrices), count)
    return stacks


def install(module: Module, stacks: dict[str, Stack]) -> None:
    """Put stacks in the place of a module's float matrices. It stays the same object."""
    for name in projections(module):
        module._parameters.pop(name, None)
    module._modules.update(stacks)
    module._is_hf_initialized = True  # or `transformers` would look for the float matrices
    module._registration = _Registration()
    expert_block.find_gate(module)
    # With a configuration of its own, float experts of the same model keep their function.
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = _Registration.NAME


class _Registration:
    """Enters our function in the registry, also in a process that only unpickles a model."""

    NAME = "fp8_iree"

    def __init__(self) -> None:
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(self.NAME, _forward)

    def __reduce__(self) -> Any:
        return _Registration, ()


def _forward(
    module: Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Sort the tokens by expert, run them all, and add up each token's results in a fixed order.

    No size depends on the routing, so the host never waits, and a CUDA graph can hold the call.
    """
    x = products.checked_rows(products.autocast(hidden_states), module.up)
    if expert_block.takes(module, x, top_k_weights):
        return expert_block.call(module, x, top_k_index, top_k_weights).to(hidden_states.dtype)
    count, (tokens, top_k) = module.down.codes.shape[0], top_k_index.shape
    # An index past the last expert means none.
    weights = top_k_weights.masked_fill(top_k_index >= count, 0)
    experts, order = top_k_index.flatten().clamp(max=count - 1).sort(stable=True)
    numbers = torch.arange(count, dtype=experts.dtype, device=experts.device)
    groups = Groups(torch.searchsorted(experts, numbers, right=True, out_int32=True), experts)

    def biased(rows: Tensor, parameter: str) -> Tensor:
        return rows + getattr(module, f"{parameter}_bias")[experts] if module.has_bias else rows

    x = x[order // top_k]
    if module.has_gate:
        pair = module.gate(x, groups), module.up(x, groups)
        joined = torch.stack(pair, 1 if module.is_concatenated else 2).flatten(1)
        hidden = module._apply_gate(biased(joined, "gate_up_proj"))
    else:
        hidden = module.act_fn(biased(module.up(x, groups), "up_proj"))
    rows = biased(module.down(hidden, groups), "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, experts)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, (tokens, top_k))
    return (by_token * weights[..., None]).sum(1).to(hidden_states.dtype)
