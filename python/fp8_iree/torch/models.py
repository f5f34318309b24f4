"""Quantises a model's linear layers, and reports on them."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Module

from fp8_iree.errors import ArgumentError, SlowPathWarning
from fp8_iree.torch import fusion, linear, state
from fp8_iree.torch.dtypes import FLOATS
from fp8_iree.torch.recipes import Recipe, find_recipe
from fp8_iree.torch.weights import QuantizedWeight

_log = logging.getLogger("fp8_iree")
_SKIPPED = "it was skipped, or loaded as floats"


@dataclass(frozen=True)
class Report:
    """What became of a model's linear layers, by module name."""

    converted: dict[str, Recipe]
    #: Why each of the others still has a float weight.
    left: dict[str, str]
    #: The gated MLPs whose gate and up layers run as one kernel.
    fused: tuple[str, ...]

    def __str__(self) -> str:
        lines = [
            f"quantised {_listed(names)} with {text}"
            for text, names in _grouped((n, r.text) for n, r in self.converted.items()).items()
        ]
        lines += [f"fused {_listed(self.fused)}"] if self.fused else []
        return "\n".join(lines + _why_left(self.left)) or "the model has no linear layers"


def quantize_model(
    model: Module,
    recipe: str | Recipe = "row",
    *,
    skip: str | Sequence[str] = (),
    accumulate: str = "precise",
    fuse: bool = False,
) -> Module:
    """Quantise the weight of each linear layer in place, and give the model.

    `skip` has shell patterns for the names of layers, or of modules, to leave as they are. Any
    other layer that is left gives a warning with the reason. With `fuse`, the gate and up layers
    of a gated MLP run as one kernel whenever that changes nothing but rounding.
    """
    recipe, skipped = find_recipe(recipe), _matching(model, skip)
    obstacles = _obstacles(model, skipped)
    layers = [m for m in model.modules() if linear.is_float_layer(m) and m not in skipped]
    # Nothing changes until every weight is quantised, so an error leaves the model as it was.
    weights: dict[Tensor, QuantizedWeight] = {}
    for layer in layers:
        if layer not in obstacles and layer.weight not in weights:
            scheme = linear.scheme_for(layer, recipe, accumulate)
            weight = QuantizedWeight.from_float(scheme, layer.weight)
            weights[layer.weight] = nn.Parameter(weight, requires_grad=False)
    convert(model, {layer: weights[layer.weight] for layer in layers if layer not in obstacles})
    for layer in layers:
        if layer in obstacles and "weight" in layer._parameters:
            layer.register_load_state_dict_pre_hook(partial(_accept_codes, recipe, accumulate))
    if fuse:
        fusion.fuse_gated_mlps(model)

    _log.info("%s", quantization_report(model))
    unasked = obstacles.keys() - skipped
    if unasked or not (layers or skipped):
        count = len(set(layers) - unasked)
        left = {name: obstacles[m] for name, m in model.named_modules() if m in unasked}
        lines = [f"quantize_model converted {count} layer{'s' * (count != 1)}", *_why_left(left)]
        warnings.warn("; ".join(lines), SlowPathWarning, stacklevel=2)
    return model


def quantization_report(model: Module) -> Report:
    """Which of the model's linear layers are quantised, and why the others are not."""
    obstacles, converted, left = _obstacles(model, set()), {}, {}
    for name, module in model.named_modules():
        if (weight := linear.quantized_weight(module)) is not None:
            converted[name] = weight.scheme.recipe
        elif module in obstacles or linear.is_float_layer(module):
            left[name] = obstacles.get(module, _SKIPPED)
    fused = tuple(name for name, module in model.named_modules() if fusion.fused_parts(module))
    return Report(converted, left, fused)


def convert(model: Module, weights: dict[Module, QuantizedWeight]) -> None:
    """Give these float layers their quantised weights, and freeze the biases that they own."""
    others = {p for m in model.modules() if m not in weights for p in m.parameters(recurse=False)}
    for layer, weight in weights.items():
        linear.install(layer, weight)
        if isinstance(layer.bias, nn.Parameter) and layer.bias not in others:
            layer.bias.requires_grad_(False)


def _matching(model: Module, patterns: str | Sequence[str]) -> set[Module]:
    """The modules whose names match, with everything inside them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found: set[Module] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [
            m for name, m in modules.items() if name == pattern or fnmatchcase(name, pattern)
        ]
        if not matches:
            raise ArgumentError(f"the model has no module called '{pattern}' to skip")
        found.update(inner for module in matches for inner in module.modules())
    return found


def _obstacles(model: Module, skipped: set[Module]) -> dict[Module, str]:
    """Why a module that multiplies by float weights cannot have them quantised."""
    obstacles = {module: why for module in model.modules() if (why := _obstacle(module))}

    def converts(module: Module, tensor: Tensor) -> bool:
        is_free = linear.is_float_layer(module) and module not in skipped | obstacles.keys()
        return is_free and tensor is module.weight

    ties = {}
    for pair in _overlapping(model):
        for (_, module, tensor), (name, other, twin) in (pair, pair[::-1]):
            goes_along = twin is tensor and type(other) is type(module) and converts(other, twin)
            if converts(module, tensor) and not goes_along:
                ties[module] = f"its weight is tied to {name}, and would be copied"
    return obstacles | ties


def _obstacle(module: Module) -> str | None:
    if linear.quantized_weight(module) is not None:
        return None
    if linear.is_float_layer(module):
        weight = module._parameters.get("weight")
        if weight is None:
            return "a hook computes its weight, as after weight_norm or prune"
        if type(weight) is not nn.Parameter or weight.layout is not torch.strided:
            return f"its weight is a {type(weight).__name__} of layout {weight.layout}"
        if weight.dtype not in (*FLOATS, torch.float64):
            return f"its weight is {weight.dtype}"
        return None if weight.numel() else "its weight is empty"
    if isinstance(module, nn.Linear):
        return f"it is a {type(module).__name__}, and a subclass of Linear may compute anything"
    stacks = [p for p in module.parameters(recurse=False) if p.dim() == 3 and min(p.shape) > 1]
    is_convolution = isinstance(module, nn.modules.conv._ConvNd)
    if isinstance(module, nn.MultiheadAttention) or (stacks and not is_convolution):
        return f"it is a {type(module).__name__}, whose matrices are not linear layers"
    return None


#: A tensor's name in the model, the module that holds it, and the tensor.
_Use = tuple[str, Module, Tensor]


def _overlapping(model: Module) -> Iterable[tuple[_Use, _Use]]:
    """Each pair of the model's parameters and buffers that share memory."""
    by_storage: dict[int, list[_Use]] = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, tensor in (module._parameters | module._buffers).items():
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided:
                storage = tensor.untyped_storage()._cdata
                by_storage[storage].append((f"{prefix}.{name}".lstrip("."), module, tensor))

    def span(tensor: Tensor) -> range:
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        start = tensor.storage_offset() * tensor.itemsize
        return range(start, start + (last + 1) * tensor.itemsize)

    for uses in by_storage.values():
        spans = [(use, span(use[2])) for use in uses]
        for (first, one), (second, other) in combinations(spans, 2):
            if one.start < other.stop and other.start < one.stop:
                yield first, second


def _accept_codes(
    recipe: Recipe, accumulate: str, layer: Module, entries: Any, prefix: str, *rest: Any
) -> None:
    """Quantise a layer that was left, when a state dict holds codes for it.

    PyTorch would otherwise cast the codes to floats, into whatever the weight is tied to.
    """
    if linear.is_float_layer(layer) and prefix + state.KEYS["scale"] in entries:
        recipe = state.recorded_recipe(entries, prefix) or recipe
        scheme = linear.scheme_for(layer, recipe, accumulate)
        weight = QuantizedWeight.zeros(scheme, layer.weight.dtype, layer.weight.device)
        _, _, missing, *_ = rest
        state.gather(weight, entries, prefix, missing)
        linear.install(layer, weight)


def _grouped(labels: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """The names that have each label."""
    groups = defaultdict(list)
    for name, label in labels:
        groups[label].append(name)
    return groups


def _listed(names: Sequence[str]) -> str:
    return f"'{names[0]}'" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _why_left(left: dict[str, str]) -> list[str]:
    return [f"left {_listed(names)} ({why})" for why, names in _grouped(left.items()).items()]
