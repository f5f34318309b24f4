"""The ops that the modules are made of. Activations are M x K and weights N x K."""

from collections.abc import Sequence

import torch
from torch import Tensor

from compiler_plugin.layers import Linear as Layer
from compiler_plugin.planning.problem import Dim, Indexing, TensorSpec
from fp8_iree.errors import ArgumentError
from fp8_iree.quantisation import element_of
from fp8_iree.torch import calls
from fp8_iree.torch.dtypes import F32, FLOATS, FP8, SCALES, element

_ZEROS = {torch.int8: "si8", torch.uint8: "ui8"}


def _indexing(axis: str, extents: Sequence[int]) -> Indexing:
    return tuple(Dim(name, size) for name, size in zip((axis, "k"), extents, strict=True) if size)


def _as_arguments(layer: Layer, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """A module's tensors may have been replaced, so each is checked."""
    views = []
    given = [each for each in tensors if each is not None]
    for (name, spec), tensor in zip(layer.arguments.items(), given, strict=True):
        shape = layer.shape(spec)
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise ArgumentError(f"{name} must have shape {shape}, not {list(tensor.shape)}")
        views.append(tensor.view(shape))
    return views


def _describe_linear(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | None,
    scale: Tensor,
    zero: Tensor | None,
    tensor_scale: Tensor | None,
    bias: Tensor | None,
    format: str,
    x_extents: Sequence[int],
    extents: Sequence[int],
    out_dtype: torch.dtype,
    accumulate: str,
) -> calls.Call:
    (m, k), n, indexing = x.shape, weight.shape[0], _indexing("n", extents)
    for each in (x_scale, tensor_scale):
        element("a scale", torch.float32 if each is None else each.dtype, F32)
    layer = Layer(
        m,
        n,
        k,
        operands=(element("the input", x.dtype, FP8 | FLOATS), element_of(format)),
        scales=(None if x_scale is None else _indexing("m", x_extents), indexing),
        scale_types=("f32", element("weight_scale", scale.dtype, SCALES)),
        zeros=(
            None,
            None if zero is None else TensorSpec(element("zero", zero.dtype, _ZEROS), indexing),
        ),
        tensor_scale=tensor_scale is not None,
        bias=None if bias is None else element("bias", bias.dtype, FLOATS),
        result=element("the input", out_dtype, FLOATS),
    )
    codes = layer.operands[1]
    if weight.itemsize != 1 or FP8.get(weight.dtype) != (codes if codes in FP8.values() else None):
        raise ArgumentError(f"the weights must be {format}, not {weight.dtype}")
    inputs = _as_arguments(layer, (x, weight, x_scale, scale, zero, tensor_scale, bias))
    return calls.Call(layer, inputs, [((m, n), out_dtype)], accumulate)


def _linear(*arguments: Tensor) -> Tensor:
    format, x_extents, extents, *rest = arguments[7:]
    return calls.run(_describe_linear, arguments[:7], format, (*x_extents,), (*extents,), *rest)[0]


def _fake_linear(x: Tensor, weight: Tensor, *rest: object) -> Tensor:
    *_, out_dtype, _ = rest
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=out_dtype)


linear = calls.define(
    "linear(Tensor x, Tensor weight, Tensor? x_scale, Tensor scale, Tensor? zero,"
    " Tensor? tensor_scale, Tensor? bias, str format, int[] x_extents, int[] extents,"
    " ScalarType out_dtype, str accumulate) -> Tensor",
    _linear,
    _fake_linear,
    _describe_linear,
)


def quantize(
    x: Tensor, scale: Tensor | None, extents: Sequence[int], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """`x` as FP8, and its scales, which are computed unless `scale` is given."""
    (m, k), largest, (height, width) = x.shape, torch.finfo(dtype).max, extents
    x = x.float()
    if scale is None:
        blocks = torch.nn.functional.pad(x.abs(), (0, -k % (width or k)))
        amax = blocks.view(m, -(-k // (width or k)), width or k).amax(dim=2)
        if not height:
            amax = amax.max() if m else amax.new_zeros(())
        scale = (amax / largest).clamp(min=torch.finfo(torch.float32).tiny)
    spread = scale.repeat_interleave(width, dim=1)[:, :k] if width else scale
    return (x / spread).clamp(-largest, largest).to(dtype), scale
