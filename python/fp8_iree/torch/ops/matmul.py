"""`scaled_mm`: the function, and the op behind it."""

from typing import Any

import torch
from torch import Tensor

from compiler_plugin.layers import Cast, Layer, Matmul, Operand
from compiler_plugin.spec.tensors import Dim, Indexing, TensorSpec
from fp8_iree.errors import ArgumentError
from fp8_iree.torch.dtypes import F32, FLOATS, FP4, FP8, SCALES, element, text_of
from fp8_iree.torch.ops import calls, gradients, scales


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
    swizzled: bool | None = None,
) -> Tensor:
    """`(input * scale_a) @ (mat2 * scale_b) + bias`, as `torch._scaled_mm`.

    `swizzled` names the layout of MX or NVFP4 scales, where their shapes do not tell it.
    """
    if not isinstance(scale_a, Tensor) or not isinstance(scale_b, Tensor):
        raise ArgumentError("scale_a and scale_b must be tensors")
    if scale_a.dtype != torch.float32 or scale_b.dtype != torch.float32:
        m, n, k = sizes_of(input, mat2)
        scale_a = scales.as_table("scale_a", scale_a, m, k, swizzled)
        scale_b = scales.as_table("scale_b", scale_b, n, k, swizzled)
    out_dtype = out_dtype or (input if out is None else out).dtype
    # PyTorch ignores the result's scale unless the result is FP8.
    scale_result = scale_result if out_dtype in FP8 else None
    tensors, options = (
        (input, mat2, scale_a, scale_b, bias, scale_result),
        (out_dtype, use_fast_accum),
    )
    repeated = not gradients.are_needed(tensors) and calls.repeat(_describe, tensors, *options)
    result = repeated[0] if repeated else gradients.refusing(OP, *tensors, *options)
    if out is None:
        return result
    if out.dtype != out_dtype or (out.numel() and out.shape != result.shape):
        raise ArgumentError(f"out is {text_of(out)}, but the result is {text_of(result)}")
    return (out if out.numel() else out.resize_(result.shape)).copy_(result)


def sizes_of(a: Tensor, b: Tensor) -> tuple[int, int, int]:
    def depth(operand: Tensor, axis: int) -> Any:
        return operand.shape[axis] * (2 if operand.dtype in FP4 else 1)

    if a.dim() != 2 or b.dim() != 2 or depth(a, 1) != depth(b, 0):
        raise ArgumentError(
            f"cannot multiply {text_of(a)} by {text_of(b)}: they must be MxK and KxN"
        )
    return a.shape[0], b.shape[1], depth(a, 1)


def as_operand(rows_by_k: Tensor, axis: str) -> tuple[Tensor, Indexing]:
    indexing = Dim(axis), Dim("k")
    # Four-bit codes are paired along K, however the pairs are stored.
    return (
        (rows_by_k, indexing) if rows_by_k.dtype in FP4 else scales.as_stored(rows_by_k, indexing)
    )


def _describe(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    scale_result: Tensor | None,
    out_dtype: torch.dtype,
    fast: bool,
) -> calls.Call:
    m, n, k = sizes_of(a, b)
    operands = element("input", a.dtype, FP8 | FP4), element("mat2", b.dtype, FP8 | FP4)
    types = element("scale_a", scale_a.dtype, SCALES), element("scale_b", scale_b.dtype, SCALES)
    (a, a_layout), (b, b_layout) = as_operand(a, "m"), as_operand(b.t(), "n")
    scale_a, a_blocks = scales.interpret("scale_a", scale_a, "m", m, k)
    scale_b, b_blocks = scales.interpret("scale_b", scale_b, "n", n, k)
    scales.check_pair(a_blocks, b_blocks, m, n, k)
    inputs = [a, b, scale_a, scale_b]
    if bias is not None:
        if bias.shape not in ((n,), (1, n), (n, 1)):
            raise ArgumentError(f"bias must have {n} elements, but is {text_of(bias)}")
        inputs.append(bias.view(n))
    if scale_result is not None:
        if scale_result.numel() != 1 or scale_result.dtype not in F32:
            raise ArgumentError(f"scale_result must be one f32, but is {text_of(scale_result)}")
        inputs.append(scale_result.view(()))
    matmul = Matmul(
        Operand(TensorSpec(operands[0], a_layout), TensorSpec(types[0], a_blocks)),
        Operand(TensorSpec(operands[1], b_layout), TensorSpec(types[1], b_blocks)),
        bias=None if bias is None else element("bias", bias.dtype, FLOATS),
    )
    cast = Cast(element("out_dtype", out_dtype, FLOATS | FP8), None if scale_result is None else ())
    layer = Layer.of((m, n, k), matmul, cast)
    return calls.Call(layer, inputs, "fast" if fast else "precise")


def _kernel(*arguments: Any) -> Tensor:
    return calls.run(_describe, arguments[:6], *arguments[6:])[0]


def _fake(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    *_, out_dtype, _ = rest
    return a.new_empty(sizes_of(a, b)[:2], dtype=out_dtype)


OP = calls.define(
    "scaled_mm(Tensor input, Tensor mat2, Tensor scale_a, Tensor scale_b, Tensor? bias,"
    " Tensor? scale_result, ScalarType out_dtype, bool use_fast_accum) -> Tensor",
    _kernel,
    _fake,
    _describe,
)
