"""Linear layers whose weight is quantised."""

from collections.abc import Callable, Iterable
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.overrides import has_torch_function_unary

from fp8_iree.errors import ArgumentError
from fp8_iree.torch.dtypes import FLOATS, converted_as_bits, element
from fp8_iree.torch.nn import products, state
from fp8_iree.torch.nn.recipes import Recipe, find_recipe
from fp8_iree.torch.nn.schemes import Scheme
from fp8_iree.torch.nn.weights import QuantizedWeight
from fp8_iree.torch.ops import calls

#: The attribute of a layer that shows each part of its weight.
_ATTRIBUTES = {key: part for part, key in state.KEYS.items()} | {"weight_codes": "codes"}
#: For a layer that has not run yet, what to call then, with its input.
BEFORE_FIRST_CALL = WeakKeyDictionary[Module, Callable[[Tensor], None]]()


class QuantizedLayer(Module):
    """What a float layer's class gains when its `weight` becomes a `QuantizedWeight`.

    The float class alone would compute the same. This saves the weight as plain tensors, keeps it
    quantised through `to`, and shortens a call. Given a float weight again, or a slice or a
    transpose of a quantised one, it does none of that.
    """

    weight: Any
    #: The float class keeps its weight as K x N.
    is_transposed = False

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if _fits(self, weight) and not has_torch_function_unary(input):
            if not torch.compiler.is_compiling() and self in BEFORE_FIRST_CALL:
                self._begin(input)
            return products.linear(input, weight, self.bias)
        return super().forward(input)

    def _begin(self, input: Tensor) -> None:
        if not (input.is_meta or calls.is_observed([input]) or products.why_no_kernel(input)):
            BEFORE_FIRST_CALL.pop(self, lambda _: None)(products.autocast(input))

    @property
    def recipe(self) -> Recipe:
        recipe: Recipe = self.weight.scheme.recipe
        return recipe

    @property
    def accumulate(self) -> str:
        return str(self.weight.scheme.accumulate)

    def __getattr__(self, name: str) -> Any:
        if name in _ATTRIBUTES and name != "weight":
            return getattr(self.weight, _ATTRIBUTES[name])
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        weight = quantized_weight(self)
        is_float_weight = name == "weight" and (value is None or value.itemsize > 1)
        if weight is not None and name in _ATTRIBUTES and not is_float_weight:
            if name == "input_scale" and value is not None and not self.recipe.takes_input_scale:
                raise ArgumentError(f"the recipe {self.recipe.text} has no input scale")
            parts = weight.parts | {_ATTRIBUTES[name]: None if value is None else value.detach()}
            name, value = "weight", QuantizedWeight.of(weight.scheme, parts, weight.dtype)
        if name in self._parameters and not isinstance(value, Parameter | None):
            value = Parameter(value, value.requires_grad)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        weight = quantized_weight(self)
        recipe = "" if weight is None else f", recipe={weight.scheme.recipe}"
        return f"{super().extra_repr()}{recipe}"

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.half()` and the like change the type that the weight shows, and not its parts."""
        weight = quantized_weight(self)
        if weight is None:
            return super()._apply(convert, recurse)
        dtype = convert(weight.new_empty(0)).dtype
        converted = weight.map(lambda part: converted_as_bits(part, convert), dtype)
        if converted.is_meta == weight.is_meta:
            weight.data = converted  # so that layers which share the weight go on sharing it
            if weight.grad is not None:
                weight.grad = convert(weight.grad)
        else:
            weight = Parameter(converted, weight.requires_grad)
        self._parameters["weight"] = None
        try:
            return super()._apply(convert, recurse)
        finally:
            self._parameters["weight"] = weight

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (weight := quantized_weight(self)) is not None:
            destination.update(state.entries(weight, prefix))
        elif isinstance(view := self._parameters.get("weight"), QuantizedWeight) and not keep_vars:
            destination[f"{prefix}weight"] = view.detach().dequantize()

    def _load_from_state_dict(
        self, entries: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *rest: Any
    ) -> None:
        if (weight := quantized_weight(self)) is not None:
            state.gather(weight, entries, prefix, missing)
        super()._load_from_state_dict(entries, prefix, metadata, strict, missing, *rest)


class Linear(QuantizedLayer, torch.nn.Linear):
    """A `torch.nn.Linear` with a frozen, quantised weight. Its result has the type of its input.

    A new one holds zeros, for `load_state_dict` to replace. With `input_scale`, the input is
    quantised with that stored scale, and not with one that is computed at each call.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = "row",
        input_scale: bool = False,
        accumulate: str = "precise",
    ) -> None:
        super().__init__(in_features, out_features, bias, "meta", dtype)
        scheme = Scheme.of(find_recipe(recipe), accumulate, out_features, in_features)
        self.weight = QuantizedWeight.zeros(scheme, self.weight.dtype, device)
        if input_scale:
            self.input_scale = torch.ones((), dtype=torch.float32, device=device)
        if bias:
            self.bias = torch.zeros(out_features, dtype=dtype, device=device)

    @classmethod
    def from_float(
        cls, linear: Any, recipe: str | Recipe = "row", *, accumulate: str = "precise"
    ) -> Self:
        """A quantised copy of a `torch.nn.Linear`, or of `transformers`' `Conv1D`."""
        if not is_float_layer(linear):
            raise ArgumentError(f"{type(linear)} is not torch.nn.Linear or transformers' Conv1D")
        if reason := why_not_copyable(linear):
            raise ArgumentError(f"a copy would lose something of this layer: {reason}")
        weight = linear.weight.t() if is_conv1d(linear) else linear.weight
        element("the weights", weight.dtype, FLOATS | {torch.float64: "f64"})
        n, k = weight.shape
        layer = cls(k, n, False, "meta", recipe=recipe, accumulate=accumulate)
        layer.weight = QuantizedWeight.from_float(layer.weight.scheme, weight)
        layer.bias = None if linear.bias is None else linear.bias.detach().clone()
        return layer


def quantized_weight(module: Module) -> QuantizedWeight | None:
    weight = vars(module).get("_parameters", {}).get("weight")
    return weight if isinstance(module, QuantizedLayer) and _fits(module, weight) else None


def _fits(layer: QuantizedLayer, weight: Any) -> bool:
    """Whether the codes of `weight` are the N x K matrix that this layer multiplies by."""
    is_whole = isinstance(weight, QuantizedWeight) and weight.is_whole
    return is_whole and weight.scheme.transposed == layer.is_transposed


def is_conv1d(module: Module) -> bool:
    """Whether this is the linear layer of GPT-2 and its like, whose weight is K x N."""
    kind = type(module)
    is_known = kind.__module__.startswith(("transformers.", "fp8_iree."))
    return is_known and kind.__name__ == "Conv1D"


def is_float_layer(module: Module) -> bool:
    """Whether this is a linear layer with a float weight. A subclass may compute anything."""
    is_linear = type(module) in (torch.nn.Linear, Linear) or is_conv1d(module)
    return is_linear and quantized_weight(module) is None


def has_hooks(module: Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    forward = module._forward_pre_hooks or module._forward_hooks or "forward" in vars(module)
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def is_watched(modules: Iterable[Module]) -> bool:
    """Whether a hook would miss a call of one of these modules, if that were fused away."""
    return bool(torch.nn.modules.module._has_any_global_hook()) or any(map(has_hooks, modules))


def why_not_copyable(layer: Module) -> str | None:
    if has_hooks(layer):
        return "it has hooks or a forward of its own; quantize_model keeps those"
    return None if "weight" in layer._parameters else "its weight is not a parameter"


def why_not_quantizable(layer: Module) -> str | None:
    """Why `install` would change what this float layer does."""
    weight = layer._parameters.get("weight")
    if weight is None:
        return "a hook computes its weight, as after weight_norm or prune"
    if type(weight) is not Parameter or weight.layout is not torch.strided:
        return f"its weight is a {type(weight).__name__} of layout {weight.layout}"
    if weight.dtype not in (*FLOATS, torch.float64):
        return f"its weight is {weight.dtype}"
    if weight.is_meta and hasattr(layer, "_hf_hook"):
        return "accelerate has offloaded its weight"
    own = {*vars(layer), *layer._parameters, *layer._buffers, *layer._modules} - {"weight"}
    if taken := own & {*_ATTRIBUTES, "recipe", "accumulate"}:
        return f"it has its own {min(taken)}, a name that a quantised layer uses"
    return None if weight.numel() else "its weight is empty"


def scheme_for(layer: Module, recipe: Recipe, accumulate: str) -> Scheme:
    """How a float layer's weight is quantised by this recipe."""
    transposed = is_conv1d(layer)
    n, k = layer.weight.shape[:: -1 if transposed else 1]
    return Scheme.of(recipe, accumulate, n, k, transposed)


def install(layer: Module, weight: QuantizedWeight) -> None:
    """Give a float layer a quantised weight. It stays the same object, with all else it has."""
    # `transformers` initialises again a parameter that has lost its mark.
    attributes = vars(layer.weight)
    if is_conv1d(layer):
        from fp8_iree.torch.nn.conv1d import Conv1D

        layer.__class__ = Conv1D
    else:
        layer.__class__ = Linear
    layer.weight = weight
    vars(layer.weight).update(attributes | vars(layer.weight))
