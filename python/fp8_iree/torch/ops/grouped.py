"""`scaled_grouped_mm`: the function, and the op behind it."""

from typing import Any

import torch
from torch import Tensor

from compiler_plugin.layers import Cast, Layer, Matmul, Operand
from compiler_plugin.spec.tensors import G, TensorSpec
from fp8_iree.errors import ArgumentError
from fp8_iree.torch.dtypes import FLOATS, FP4, FP8, SCALES, element, text_of
from fp8_iree.torch.ops import calls, gradients, scales
from fp8_iree.torch.ops.matmul import as_operand, sizes_of


def scaled_grouped_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    counts: Tensor | None = None,
) -> Tensor:
    """Each group of rows times its own matrix of `mat2`, as `torch._scaled_grouped_mm`.

    An M x K `input` is divided by `offs`, the row at which each group ends. One of G x M x K is a
    batch, of which `counts` may say how many rows are in use. Rows in no group are not written.
    """
    if not isinstance(scale_a, Tensor) or not isinstance(scale_b, Tensor):
        raise ArgumentError("scale_a and scale_b must be tensors")
    if scale_result is not None:
        raise ArgumentError("as in PyTorch, scale_result must be None")
    dtype = out_dtype or torch.bfloat16
    tensors = input, mat2, scale_a, scale_b, offs, counts, bias
    return gradients.refusing(_OP, *tensors, dtype, use_fast_accum)


def _sizes(a: Tensor, b: Tensor, has_offsets: bool) -> tuple[int, int, int, int]:
    if b.dim() != 3 or a.dim() != 3 - has_offsets or a.shape[:-2] not in ((), b.shape[:1]):
        forms = "MxK and GxKxN with offs, or GxMxK and GxKxN without"
        raise ArgumentError(f"cannot multiply {text_of(a)} by {text_of(b)}: they must be {forms}")
    if not len(b):
        raise ArgumentError("there must be one group at least")
    return b.shape[0], *sizes_of(a if has_offsets else a[0], b[0])


def _stacked(whole: Tensor, first: Tensor) -> Tensor:
    """All the groups' parts of `whole`, each viewed as `first` views the first."""
    return whole.as_strided((len(whole), *first.shape), (whole.stride(0), *first.stride()))


def _operand(name: str, rows_by_k: Tensor, axis: str) -> tuple[Tensor, TensorSpec]:
    format = element(name, rows_by_k.dtype, FP8 | FP4)
    if rows_by_k.dim() == 2:
        view, indexing = as_operand(rows_by_k, axis)
        return view, TensorSpec(format, indexing)
    view, indexing = as_operand(rows_by_k[0], axis)
    return _stacked(rows_by_k, view), TensorSpec(format, indexing, G)


def _scale(
    name: str, scale: Tensor, axis: str, groups: int | None, rows: int, k: int
) -> tuple[Tensor, TensorSpec]:
    """A view of a scale, and its spec. `groups` counts the matrices of a stacked operand."""
    format = element(name, scale.dtype, SCALES)
    if groups is None or scale.numel() == 1:
        view, indexing = scales.interpret(name, scale, axis, rows, k)
        return view, TensorSpec(format, indexing)
    if len(scale) != groups:
        raise ArgumentError(f"{name} is {text_of(scale)}, but there are {groups} groups")
    view, indexing = scales.interpret(f"each group's {name}", scale[0], axis, rows, k)
    return _stacked(scale, view), TensorSpec(format, indexing, G)


def _describe(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offsets: Tensor | None,
    counts: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast: bool,
) -> calls.Call:
    g, m, n, k = _sizes(a, b, offsets is not None)
    bounds = {"offsets": offsets, "counts": counts}
    given = {kind: tensor for kind, tensor in bounds.items() if tensor is not None}
    if len(given) > 1:
        raise ArgumentError("offs and counts cannot both be given")
    for kind, tensor in given.items():
        if tensor.shape != (g,) or tensor.dtype != torch.int32:
            raise ArgumentError(f"the {kind} must be ({g},) of torch.int32, not {text_of(tensor)}")
    if bias is not None and bias.shape != (g, n):
        raise ArgumentError(f"bias must have shape {(g, n)}, but is {text_of(bias)}")
    views, specs = zip(
        _operand("input", a, "m"),
        _operand("mat2", b.transpose(1, 2), "n"),
        _scale("scale_a", scale_a, "m", g if offsets is None else None, m, k),
        _scale("scale_b", scale_b, "n", g, n, k),
        strict=True,
    )
    scales.check_pair(specs[2].indexing, specs[3].indexing, m, n, k)
    matmul = Matmul(
        Operand(specs[0], specs[2]),
        Operand(specs[1], specs[3]),
        bias=None if bias is None else element("bias", bias.dtype, FLOATS),
        groups=next(iter(given), None),
    )
    layer = Layer.of((m, n, k, g), matmul, Cast(element("out_dtype", out_dtype, FLOATS)))
    inputs = [*views, *given.values(), *([] if bias is None else [bias])]
    return calls.Call(layer, inputs, "fast" if fast else "precise")


def _kernel(*arguments: Any) -> Tensor:
    return calls.run(_describe, arguments[:7], *arguments[7:])[0]


def _fake(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    _, _, offsets, *_, out_dtype, _ = rest
    _, _, n, _ = _sizes(a, b, offsets is not None)
    return a.new_empty((*a.shape[:-1], n), dtype=out_dtype)


_OP = calls.define(
    "scaled_grouped_mm(Tensor input, Tensor mat2, Tensor scale_a, Tensor scale_b, Tensor? offs,"
    " Tensor? counts, Tensor? bias, ScalarType out_dtype, bool use_fast_accum) -> Tensor",
    _kernel,
    _fake,
    _describe,
)


def _fake_aten_v2(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    dtype = rest[8] if len(rest) > 8 and rest[8] else torch.bfloat16
    return a.new_empty((*a.shape[:-1], _sizes(a, b, a.dim() == 2)[2]), dtype=dtype)


# PyTorch 2.13 lacks the meta kernel that an export of `functional.scaled_grouped_mm` needs.
if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_grouped_mm_v2", "Meta"):
    _ATEN = torch.library.Library("aten", "IMPL")
    _ATEN.impl("_scaled_grouped_mm_v2", _fake_aten_v2, "Meta")
