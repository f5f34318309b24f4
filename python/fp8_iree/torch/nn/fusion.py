"""Finds a model's gated MLPs, for `fuse=True`, and sends their calls to one kernel.

The module stays what it was. Its `forward` is traced only if it can depend on nothing but its
input and its children, and each call checks that the children still allow the fused kernel.
"""

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import Module, functional

from fp8_iree.torch.nn import gated
from fp8_iree.torch.nn.linear import has_hooks

#: The only names, besides its children's, that a module's `forward` may use.
_TORCH_NAMES = {"torch", "nn", "F", "functional", "mul", "silu", "gelu"}
#: The activation modules of `transformers`, by class name.
_TRANSFORMERS = {"SiLUActivation": "silu", "GELUActivation": "gelu", "GELUTanh": "gelu_tanh"}

#: The names of the gate, up and down layers; and the activation, or the child that applies it.
_Match = tuple[str, str, str, str]
#: The gate, up and down layers, and the activation's name.
_Parts = tuple[Module, Module, Module, str]


def fuse_gated_mlps(model: Module) -> None:
    for module in model.modules():
        if (match := _match(module)) and _parts(module, match):
            module.forward = partial(_forward, module, match)


def fused_parts(module: Module) -> _Parts | None:
    """What `gated.fused` takes besides the input, if this module's calls can go there."""
    if isinstance(module, gated.GatedMLP):
        return _parts(module, (*module.names, module.activation))
    forward = vars(module).get("forward")
    if isinstance(forward, partial) and forward.func is _forward:
        return _parts(*forward.args)
    return None


def _parts(module: Module, match: _Match) -> _Parts | None:
    gate, up, down = (module._modules.get(name) for name in match[:3])
    activation = _activation(module, match)
    if not activation or gated.why_not_gated(gate, up, down) or gated.has_input_scales(gate, up):
        return None
    return gate, up, down, activation


def _forward(module: Module, match: _Match, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], Tensor) and not kwargs:
        gate, up, down = (module._modules.get(name) for name in match[:3])
        activation = _activation(module, match)
        if activation and gated.can_fuse(args[0], gate, up, down):
            return gated.fused(args[0], gate, up, down, activation)
    return type(module).forward(module, *args, **kwargs)


def _activation(module: Module, match: _Match) -> str | None:
    """The activation that the module applies now, if the fused kernel has it."""
    if not match[3].startswith("self."):
        return match[3] if match[3] in gated.ACTIVATIONS else None
    child = module._modules.get(match[3].removeprefix("self."))
    if child is None or has_hooks(child):
        return None
    if type(child) is nn.SiLU and not child.inplace:
        return "silu"
    if type(child) is nn.GELU:
        return "gelu_tanh" if child.approximate == "tanh" else "gelu"
    is_known = type(child).__module__ == "transformers.activations"
    return _TRANSFORMERS.get(type(child).__name__) if is_known else None


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: Module, name: str) -> bool:
        return True


def _match(module: Module) -> _Match | None:
    code = getattr(type(module).forward, "__code__", None)
    if code is None or code.co_argcount != 2 or code.co_freevars or "forward" in vars(module):
        return None
    children = {name for name in code.co_names if name not in _TORCH_NAMES or hasattr(module, name)}
    if len(children) not in (3, 4) or not children <= module._modules.keys():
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
            called = {name for name in (gate, up, down, activation) if name.startswith("self.")}
        case _:
            return None
    if called != {f"self.{name}" for name in children}:
        return None
    gate, up, down = (name.removeprefix("self.") for name in (gate, up, down))
    return gate, up, down, activation


def _expression(node: Any) -> Any:
    """A traced value as nested tuples, each a child's or a function's name and its arguments."""
    if not isinstance(node, fx.Node):
        return None
    if node.op == "placeholder":
        return "x"
    name = "unknown"
    if node.op == "call_module" and not node.kwargs:
        name = f"self.{node.target}"
    elif node.target in (operator.mul, torch.mul) and not node.kwargs:
        name = "mul"
    elif node.target is functional.silu:
        name = "silu"
    elif node.target is functional.gelu:
        name = "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    return name, *map(_expression, node.args)
