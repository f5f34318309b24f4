"""The ops that the modules are made of. Activations are M x K and weights N x K."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compiler_plugin.layers import (
    Activation,
    Cast,
    Experts,
    Gate,
    GatedPair,
    Input,
    Layer,
    Matmul,
    Operand,
    Quantise,
)
from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.tensors import Dim, G, Indexing, TensorSpec
from fp8_iree.errors import ArgumentError
from fp8_iree.quant.quantisation import code_type, element_of, fixed_block, scale_element_of
from fp8_iree.torch.dtypes import FLOATS, FP8, SCALES, dtype_of, element
from fp8_iree.torch.ops import calls

_ZEROS = {torch.int8: "si8", torch.uint8: "ui8"}
#: The types of a matmul's left operand. A byte of `uint8` holds two FP4 codes.
_INPUTS = FP8 | FLOATS | {torch.int8: "si8", torch.uint8: "f4E2M1FN"}


def _indexing(axes: str, extents: Sequence[int]) -> Indexing:
    return tuple(Dim(axis, size) for axis, size in zip(axes, extents, strict=True) if size)


def checked_call(layer: Layer, tensors: Sequence[Tensor | None], accumulate: str) -> calls.Call:
    """A call of the layer. A module's tensors may have been replaced, so each is checked."""
    views = []
    given = [tensor for tensor in tensors if tensor is not None]
    for (name, spec), tensor in zip(layer.arguments.items(), given, strict=True):
        shape, dtype = layer.shape(spec), dtype_of(spec.element)
        sizes = [[size for size in dims if size != 1] for dims in (tensor.shape, shape)]
        if sizes[0] != sizes[1] or tensor.dtype != dtype:
            found = f"{list(tensor.shape)} of {tensor.dtype}"
            raise ArgumentError(f"the layer's '{name}' must be {shape} of {dtype}, not {found}")
        views.append(tensor.view(shape))
    return calls.Call(replace(layer, has_weights=True), views, accumulate)


def define(schema: str, describe: calls.Describe, fake: Callable[..., list[Tensor]]) -> Any:
    """An op whose tensors come first, in its layer's order, and which gives a list."""
    count = schema.count("Tensor")

    def kernel(*arguments: Any) -> list[Tensor]:
        options = [
            tuple(option) if type(option) is list else option for option in arguments[count:]
        ]
        return calls.run(describe, arguments[:count], *options)

    return calls.define(f"{schema} -> Tensor[]", kernel, fake, describe)


def call(op: Any, tensors: Sequence[Tensor | None], *options: Any) -> list[Tensor]:
    """Call one of these ops where no gradient is needed, by the shortest way."""
    repeated = not torch.compiler.is_compiling() and calls.repeat(
        calls.DESCRIPTIONS[op], tensors, *options
    )
    return repeated or op(*tensors, *options)


def _quantiser(scale: Tensor | None, extents: Sequence[int], format: str) -> Cast | Quantise:
    """The step that makes codes. A given scale is for the tensor, or else for each row.

    It takes the place of computed scales, unless the format has blocks of its own below it.
    """
    given = None if scale is None else (Dim("m"),) * scale.dim()
    if given is not None and not fixed_block(format):
        return Cast(element_of(format), given)
    return Quantise(_indexing("mn", extents), element_of(format), scale_element_of(format), given)


def _describe_quantize(
    x: Tensor, scale: Tensor | None, extents: Sequence[int], format: str
) -> calls.Call:
    steps = Input(element("x", x.dtype, FLOATS)), _quantiser(scale, extents, format)
    return checked_call(Layer.of(x.shape, *steps), (x, scale), "precise")


def _fake_quantize(
    x: Tensor, scale: Tensor | None, extents: Sequence[int], format: str
) -> list[Tensor]:
    (m, k), (_, bits) = x.shape, code_type(format)
    codes = x.new_empty((m, k // (8 // bits)), dtype=dtype_of(element_of(format)))
    if scale is not None and not fixed_block(format):
        return [codes]
    blocks = [
        ceil_div(size, extent) for size, extent in zip(x.shape, extents, strict=True) if extent
    ]
    return [codes, x.new_empty(blocks, dtype=dtype_of(scale_element_of(format)))]


#: Gives codes in one of `fp8_iree.quantize`'s formats, and then any scales that it computes.
quantize = define(
    "quantize(Tensor x, Tensor? scale, int[] extents, str format)",
    _describe_quantize,
    _fake_quantize,
)


def _matmul(
    x: Tensor,
    x_scale: Tensor | None,
    scale: Tensor,
    zero: Tensor | None,
    metadata: Tensor | None,
    ends: Tensor | None,
    tensor_scale: Tensor | None,
    bias: Tensor | None,
    format: str,
    x_extents: Sequence[int],
    extents: Sequence[int],
    x_format: str = "",
) -> Matmul:
    """The matmul of a layer. With `x_format`, it first quantises `x`, by any `x_scale`."""
    stack, blocks = () if ends is None else G, _indexing("nk", extents)

    def spec(name: str, tensor: Tensor | None, types: Any, *where: Any) -> TensorSpec | None:
        return None if tensor is None else TensorSpec(element(name, tensor.dtype, types), *where)

    x_type, x_blocks = element("x", x.dtype, _INPUTS), _indexing("mk", x_extents)
    x_scales, input = spec("x_scale", x_scale, SCALES, x_blocks), None
    if x_format:
        input = x_type, _quantiser(x_scale, x_extents, x_format)
        x_type, x_scales = element_of(x_format), TensorSpec(scale_element_of(x_format), x_blocks)
    activations = Operand(TensorSpec(x_type, (Dim("m"), Dim("k"))), x_scales)
    weights = Operand(
        TensorSpec(element_of(format), (Dim("n"), Dim("k")), stack),
        spec("weight_scale", scale, SCALES, blocks, stack),
        spec("zero", zero, _ZEROS, blocks, stack),
    )
    bias_type = None if bias is None else element("bias", bias.dtype, FLOATS)
    groups = None if ends is None else "offsets"
    matmul = Matmul(activations, weights, bias_type, tensor_scale is not None, groups, input=input)
    return matmul if metadata is None else matmul.sparse


def _describe_linear(*arguments: Any) -> calls.Call:
    x, weight, *rest, accumulate, dtype = arguments
    (m, columns), (*groups, n, _) = x.shape, weight.shape
    sizes = m, n, columns * (2 if x.dtype is torch.uint8 else 1), *groups
    layer = Layer.of(sizes, _matmul(x, *rest), Cast(element("dtype", dtype, FLOATS)))
    return checked_call(layer, arguments[:9], accumulate)


def _fake_linear(x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    return [x.new_empty((x.shape[0], weight.shape[-2]), dtype=rest[-1])]


_HOW = "str format, int[] x_extents, int[] extents, str x_format, str accumulate, ScalarType dtype"

#: `x @ weight.T`. With `metadata`, the weight is 2:4 sparse. With `ends`, its tensors are stacks,
#: and each matrix takes the rows of `x` up to its own end. With `x_format`, `x` is quantised first.
linear = define(
    "linear(Tensor x, Tensor weight, Tensor? x_scale, Tensor scale, Tensor? zero,"
    f" Tensor? metadata, Tensor? ends, Tensor? tensor_scale, Tensor? bias, {_HOW})",
    _describe_linear,
    _fake_linear,
)


def quantises_input(arguments: Sequence[Any]) -> bool:
    """Whether a call of `linear` with these arguments has a quantiser before its matmul."""
    return bool(arguments[-3])


def _describe_gated(*arguments: Any) -> calls.Call:
    x, gate, x_scale, scale, bias, *_, result_scale = arguments[:9]
    *how, accumulate, dtype, activation, result_extents, result_format = arguments[9:]
    (m, k), n = x.shape, gate.shape[0]
    layer = Layer.of(
        (m, n, k),
        GatedPair(
            _matmul(x, x_scale, scale, None, None, None, None, bias, *how), Activation(activation)
        ),
        Cast(element("dtype", dtype, FLOATS)),
        _quantiser(result_scale, result_extents, result_format),
    )
    return checked_call(layer, arguments[:9], accumulate)


def _fake_gated(x: Tensor, gate: Tensor, *rest: Any) -> list[Tensor]:
    result_scale, *_, result_extents, result_format = rest[6:]
    hidden = x.new_empty((x.shape[0], gate.shape[0]))
    return _fake_quantize(hidden, result_scale, result_extents, result_format)


#: `activation(x @ gate.T) * (x @ up.T)`, as `quantize` would give it.
gated = define(
    "gated(Tensor x, Tensor gate, Tensor x_scale, Tensor gate_scale, Tensor? gate_bias,"
    f" Tensor up, Tensor up_scale, Tensor? up_bias, Tensor? result_scale, {_HOW},"
    " str activation, int[] result_extents, str result_format)",
    _describe_gated,
    _fake_gated,
)


#: The tensors that `experts` takes for each projection.
EXPERT_PARTS = "codes", "scale", "zero_point", "tensor_scale", "bias"
_CHOICES = {torch.int32: "i32", torch.int64: "i64"}


def _describe_experts(x: Tensor, choices: Tensor, weights: Tensor, *rest: Any) -> calls.Call:
    count = len(EXPERT_PARTS)
    up, down, (*hows, accumulate, activation, constants) = (
        rest[count : 2 * count],
        rest[2 * count : 3 * count],
        rest[3 * count :],
    )

    def matmul(parts: Sequence[Any], how: Sequence[Any]) -> Matmul:
        _, scale, zero, tensor_scale, bias = parts
        return _matmul(x, None, scale, zero, None, choices, tensor_scale, bias, *how)

    elements = (
        element("x", x.dtype, FLOATS),
        element("the experts' numbers", choices.dtype, _CHOICES),
        element("the experts' weights", weights.dtype, FLOATS),
    )
    step = Experts(
        matmul(up, hows[:4]),
        matmul(down, hows[4:]),
        Gate(activation, *constants),
        elements,
        choices.shape[1],
    )
    experts, hidden, _ = up[0].shape
    layer = Layer.of((*x.shape, hidden, experts), step)
    return checked_call(layer, (x, choices, weights, *rest[: 3 * count]), accumulate)


def _projections() -> str:
    roles = "gate", "up", "down"
    tensors = (f"Tensor? {role}_{part}" for role in roles for part in EXPERT_PARTS)
    how = "str {0}_format, int[] {0}_x_extents, int[] {0}_extents, str {0}_x_format"
    return ", ".join([*tensors, *map(how.format, roles[1:])])


#: A mixture of gated MLPs. Each token's result is the weighted sum of those of its `choices`.
experts = define(
    f"experts(Tensor x, Tensor choices, Tensor weights, {_projections()}, str accumulate,"
    " str activation, float[] constants)",
    _describe_experts,
    lambda x, *_: [torch.empty_like(x)],
)
