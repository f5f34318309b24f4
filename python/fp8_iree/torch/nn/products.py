"""Multiplies activations by a `QuantizedWeight`, as `torch.nn.functional.linear` would.

The weight is typed `Any`, since its class calls these functions and so cannot be imported here.
"""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from fp8_iree.errors import ArgumentError, SlowPathWarning
from fp8_iree.torch.dtypes import FLOATS, element
from fp8_iree.torch.nn.recipes import FP8_FORMATS, Extents
from fp8_iree.torch.nn.schemes import dequantized
from fp8_iree.torch.ops import gradients, layer_ops

#: For each format of inputs, the largest magnitude that a tensor's scale of 1 stands for.
_RANGES = {name: torch.finfo(dtype).max for dtype, name in FP8_FORMATS.items()}
_RANGES |= {"s8": 127.5, "nvfp4": 6 * 448}


class Groups(NamedTuple):
    """How the rows of an input are divided among the matrices of a stack of weights."""

    #: The row at which each matrix's share ends, in `int32`.
    ends: Tensor
    #: The matrix of each row.
    of_rows: Tensor


class Operand(NamedTuple):
    """An input as a matmul takes it: 16 bits wide, or else codes and their scales."""

    codes: Tensor
    scale: Tensor | None = None
    extents: Extents = (0, 0)
    #: NVFP4's second level of scale: one number, or one for each matrix of a stack of weights.
    tensor_scale: Tensor | None = None
    #: If this is set, `codes` are still floats, which the matmul's op quantises to this format.
    format: str = ""


def linear(input: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    """`input` times the weight's N x K matrix, transposed, plus `bias`."""
    input = autocast(input)
    if reason := why_no_kernel(input):
        warn_of_dequantizing(reason)
        matrix = weight.dequantize().to(input.dtype)
        bias = None if bias is None else bias.to(input.dtype)
        return functional.linear(input, matrix.t() if weight.scheme.transposed else matrix, bias)
    if gradients.are_needed((input, weight, bias)):
        return _Linear.apply(input, weight, bias)
    return _forward(input, weight, bias)


def autocast(input: Tensor) -> Tensor:
    """`input` in the type that `torch.autocast` gives to a linear layer's input."""
    if torch._C._is_any_autocast_enabled() and input.dtype in FLOATS and not input.is_meta:
        kind = input.device.type
        if torch.is_autocast_enabled(kind):
            return input.to(torch.get_autocast_dtype(kind))
    return input


def why_no_kernel(input: Tensor) -> str | None:
    """What, if anything, only PyTorch's own matmul can do with this input."""
    if input.dtype is torch.float64:
        return "a float64 input"
    if input.is_nested or input.layout is not torch.strided:
        return "a nested or sparse input"
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    return None


def warn_of_dequantizing(purpose: str) -> None:
    if not torch.compiler.is_compiling():
        message = (
            f"a quantised weight is dequantised for {purpose}, which is slower than a float weight;"
            " if that happens at every call, give the layer's name to quantize_model's skip"
        )
        warnings.warn(message, SlowPathWarning, stacklevel=3)


class _Linear(torch.autograd.Function):
    """The gradients are those of a float layer that has the dequantised weight."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input if context.needs_input_grad[1] else None, weight)
        # Autograd forbids writing to a view that a custom function returns.
        return _forward(input, weight, bias).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = context.saved_tensors
        wants_input, wants_weight, wants_bias = context.needs_input_grad
        rows, of_weight = _as_rows(gradient), None
        if wants_weight:
            of_weight = rows.t() @ _as_rows(input)
            of_weight = of_weight.t() if weight.scheme.transposed else of_weight
        of_input = gradient @ dequantized(weight).to(gradient.dtype) if wants_input else None
        return of_input, of_weight, rows.sum(0) if wants_bias else None


def _forward(input: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    return shaped_like(product(checked_rows(input, weight), weight, bias), input)


def product(x: Tensor, weight: Any, bias: Tensor | None, groups: Groups | None = None) -> Tensor:
    """Dense float rows times the weight, which with `groups` is a stack of matrices."""
    if (order := weight.input_order) is not None:
        x = x.index_select(1, order) if groups is None else x.gather(1, order[groups.of_rows])
    if weight.scheme.recipe.activations is not None:
        return multiply(_to_quantize(x, weight, groups), weight, bias, x.dtype, groups)
    if x.dtype is torch.float32:
        return _multiply_f32(x, weight, bias, groups)
    return multiply(Operand(x), weight, bias, x.dtype, groups)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


def checked_rows(input: Tensor, weight: Any) -> Tensor:
    """A layer's input as a dense M x K matrix."""
    element("the input", input.dtype, FLOATS)
    if input.shape[-1:] != (k := weight.scheme.in_features,):
        raise ArgumentError(f"the input's last size must be {k}, in {tuple(input.shape)}")
    return _as_rows(input).contiguous()


def shaped_like(result: Tensor, input: Tensor) -> Tensor:
    """An M x N result, with the input's leading dimensions in the place of M."""
    return result if input.dim() == 2 else result.view(*input.shape[:-1], result.shape[1])


def input_extents(weight: Any) -> Extents:
    """The blocks in which this weight's input is quantised, if its scales are of one level."""
    extents: Extents = weight.scheme.input_extents if weight.input_scale is None else (0, 0)
    return extents


def options(x: Operand, weight: Any) -> tuple[str, Extents, Extents, str, str]:
    """What the ops need to know of a product besides its tensors."""
    scheme = weight.scheme
    return scheme.recipe.format, x.extents, scheme.weight_extents, x.format, scheme.accumulate


def _to_quantize(x: Tensor, weight: Any, groups: Groups | None) -> Operand:
    """An input with how the weight's recipe quantises it. Only NVFP4 is quantised here."""
    recipe, stored, extents = weight.scheme.recipe, weight.input_scale, weight.scheme.input_extents
    format = recipe.input_format
    if limit := recipe.activation_limit:
        x = x.clamp(-limit, limit)
    given = stored if stored is None or groups is None else stored[groups.of_rows]
    if format != "nvfp4":
        return Operand(x, given, extents if given is None else (given.dim(), 0), format=format)
    if stored is None:
        given = stored = scale_for(x.abs().amax() if x.numel() else x.new_ones(()), format)
    codes, scale = layer_ops.call(layer_ops.quantize, (x, given), extents, format)
    return Operand(codes, scale, extents, stored)


def scale_for(amax: Tensor, format: str) -> Tensor:
    """The one scale of a tensor whose largest magnitude is `amax`, or NVFP4's second level."""
    # The floor keeps the product with an NVFP4 block's smallest scale a normal number.
    return (amax.float() / _RANGES[format]).clamp(min=2.0**-100)


def multiply(
    x: Operand, weight: Any, bias: Tensor | None, dtype: torch.dtype, groups: Groups | None = None
) -> Tensor:
    """Launch the matmul."""
    whole = weight.tensor_scale
    if x.tensor_scale is not None and whole is not None:
        whole = whole * x.tensor_scale
    elif x.tensor_scale is not None:
        whole = x.tensor_scale.expand(weight.codes.shape[:-2]).contiguous()
    ends = None if groups is None else groups.ends
    rest = weight.scale, weight.zero_point, weight.metadata, ends, whole, bias
    tensors = x.codes, weight.codes, x.scale, *rest
    (result,) = layer_ops.call(layer_ops.linear, tensors, *options(x, weight), dtype)
    return result


def _multiply_f32(x: Tensor, weight: Any, bias: Tensor | None, groups: Groups | None) -> Tensor:
    """Matrix units take 16-bit inputs, and an f32 is exactly the sum of three bf16 terms."""
    terms, rest = [], x
    for _ in range(3):
        # Cutting off the low half cannot overflow, as rounding could.
        term = (rest.view(torch.int32) & -0x10000).view(torch.float32)
        terms.append(term)
        rest = torch.where(rest.isinf(), 0, rest - term)
    rows = Operand(torch.stack(terms, 1).flatten(0, 1).bfloat16())
    groups = None if groups is None else groups._replace(ends=3 * groups.ends)
    products = multiply(rows, weight, None, torch.float32, groups)
    result = products.unflatten(0, (x.shape[0], 3)).sum(1)
    return result if bias is None else result + bias.float()
