"""A linear layer with quantised weights."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from fp8_iree.errors import ArgumentError
from fp8_iree.torch import layer_ops
from fp8_iree.torch.dtypes import FLOATS, as_bits, can_load, element
from fp8_iree.torch.recipes import Extents, Recipe, extents_of, find_recipe


class Linear(torch.nn.Module):
    """`torch.nn.Linear` for inference. Its result has the type of its input.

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
        super().__init__()
        if accumulate not in ("precise", "fast"):
            raise ArgumentError(f"accumulate must be 'precise' or 'fast', not {accumulate!r}")
        self.in_features, self.out_features = in_features, out_features
        self.recipe, self.accumulate = find_recipe(recipe), accumulate
        if input_scale and self.recipe.activations is None:
            raise ArgumentError("a recipe that leaves activations as they are has no input scale")
        self._extents = self.recipe.weight_extents

        shapes = self.recipe.tensors(torch.empty(out_features, in_features, device="meta"))
        for name, each in shapes.items():
            stored = (
                None if each is None else torch.zeros(each.shape, dtype=each.dtype, device=device)
            )
            self.register_buffer(name, stored)
        one = torch.ones((), dtype=torch.float32, device=device)
        self.register_buffer("input_scale", one if input_scale else None)
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_buffer("bias", zeros if bias else None)

    @classmethod
    def from_float(
        cls, linear: Any, recipe: str | Recipe = "row", *, accumulate: str = "precise"
    ) -> Self:
        """A quantised copy of a `torch.nn.Linear`, or of `transformers`' `Conv1D`."""
        weight = float_weight(linear)
        if weight is None:
            raise ArgumentError(f"{type(linear)} is not torch.nn.Linear or transformers' Conv1D")
        element("the weights", weight.dtype, FLOATS | {torch.float64: "f64"})
        out_features, in_features = weight.shape
        layer = cls(in_features, out_features, False, "meta", recipe=recipe, accumulate=accumulate)
        for name, stored in layer.recipe.tensors(weight).items():
            setattr(layer, name, stored)
        layer.bias = None if linear.bias is None else linear.bias.detach().clone()
        return layer

    @property
    def input_extents(self) -> Extents:
        is_dynamic = self._buffers["input_scale"] is None
        return extents_of((is_dynamic and self.recipe.activations) or "tensor")

    @property
    def options(self) -> tuple[str, Extents, Extents, str]:
        """What the ops need to know besides the tensors."""
        return self.recipe.format, self.input_extents, self._extents, self.accumulate

    def forward(self, input: Tensor) -> Tensor:
        return self.multiply(*self.prepare(input), input)

    def prepare(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        """The input as a matrix that `multiply` takes, and its scales."""
        element("the input", input.dtype, FLOATS)
        if input.shape[-1:] != (self.in_features,):
            shape = tuple(input.shape)
            raise ArgumentError(f"the input's last size must be {self.in_features}, in {shape}")
        x = input.flatten(0, -2) if input.dim() > 1 else input[None]
        x = x.contiguous()
        if self.recipe.activations is None:
            return x.bfloat16() if x.dtype == torch.float32 else x, None
        given, dtype = self._buffers["input_scale"], self._buffers["weight"].dtype
        codes, *computed = layer_ops.quantize(x, given, self.input_extents, dtype)
        return codes, computed[0] if computed else given

    def multiply(self, x: Tensor, x_scale: Tensor | None, like: Tensor) -> Tensor:
        """The result has the type of `like`, and all its sizes but the last."""
        stored = self._buffers  # as attributes, these would take as long as the launch
        (result,) = layer_ops.linear(
            x,
            stored["weight"],
            x_scale,
            stored["weight_scale"],
            stored["weight_zero_point"],
            stored["weight_scale_2"],
            stored["bias"],
            *self.options,
            like.dtype,
        )
        return result if like.dim() == 2 else result.view(*like.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, recipe={self.recipe}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.half()` and the like must not convert codes or scales, so they see integers."""

        def keeping_type(tensor: Tensor) -> Tensor:
            if tensor is self.bias:
                return fn(tensor)
            bits = as_bits(tensor)
            moved = fn(bits)
            return (moved if moved.dtype == bits.dtype else bits.to(moved.device)).view(
                tensor.dtype
            )

        return super()._apply(keeping_type, recurse)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """PyTorch would cast float weights to codes, and the bits of a scale to their number."""
        for name, own in self.named_buffers():
            given = state.get(prefix + name, own).dtype
            if not can_load(given, own.dtype):
                raise ArgumentError(f"{prefix}{name} must be {own.dtype}, but is {given}")
        super()._load_from_state_dict(state, prefix, *rest)


def float_weight(module: Any) -> Tensor | None:
    """N x K, if the module is a float linear layer. A subclass may compute anything."""
    if type(module) is torch.nn.Linear:
        return module.weight
    kind = type(module)
    is_conv1d = kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    return module.weight.t() if is_conv1d else None
