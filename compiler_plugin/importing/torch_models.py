"""Converts the torch dialect, in which both PyTorch's exports and ONNX models arrive, to linalg.

IREE's importer does most of the work. Before it runs, the operators that it lacks or gets wrong
are converted here, or are given operands for which it is right.
"""

from collections.abc import Callable, Mapping
from functools import partial

from iree.compiler import ir

from compiler_plugin.importing import (
    arithmetic,
    broadcasting,
    casts,
    grouped_mm,
    indices,
    onnx_attention,
    onnx_integer_products,
    onnx_nbits,
    onnx_nibbles,
    onnx_operators,
    onnx_quantisation,
    sampling,
    scaled_mm,
    signs,
    special_values,
    torch_calls,
    torch_values,
    widening,
)
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Val
from compiler_plugin.targets import Target

Rewrite = Callable[[ir.Operation], None]

_LITERALS = ("torch.constant.", "torch.vtensor.literal", "torch.prim.ListConstruct")


def _for_each(names: str, rewrite: Rewrite) -> dict[str, Rewrite]:
    return dict.fromkeys(names.split(), rewrite)


_ONNX: dict[str, Rewrite] = {
    "onnx.QuantizeLinear": onnx_quantisation.quantize,
    "onnx.DequantizeLinear": onnx_quantisation.dequantize,
    "onnx.DynamicQuantizeLinear": onnx_quantisation.quantize_dynamically,
    **_for_each("onnx.MatMulInteger onnx.ConvInteger", onnx_integer_products.integer_product),
    **_for_each("onnx.QLinearMatMul onnx.QLinearConv", onnx_integer_products.quantised_product),
    "onnx.Attention": onnx_attention.convert,
    "onnx.MatMulNBits": onnx_nbits.convert,
    **_for_each("onnx.Cast onnx.CastLike", casts.onnx_cast),
    "onnx.BitCast": casts.reinterpret,
    **_for_each("onnx.GatherND onnx.ScatterND", indices.check_points),
    **_for_each("onnx.RNN onnx.GRU onnx.LSTM", onnx_operators.recurrent),
    "onnx.NegativeLogLikelihoodLoss": onnx_operators.weighted_loss,
    "onnx.SoftmaxCrossEntropyLoss": onnx_operators.weighted_loss,
    "onnx.Det": onnx_operators.determinant,
    "onnx.HammingWindow": onnx_operators.hamming_window,
    "onnx.Reshape": onnx_operators.reshape,
    "onnx.ScatterElements": onnx_operators.scatter_elements,
}
#: The rewrites that run after `widening`, which gives these operators f32 operands.
_WIDENED_ONNX: dict[str, Rewrite] = {
    "onnx.LpNormalization": onnx_operators.lp_normalization,
    "onnx.ReduceLogSumExp": onnx_operators.log_sum_exp,
}
#: The rewrites for PyTorch's own calls only. IREE makes such operators from ONNX's too, with ONNX's
#: meaning.
_PYTORCH: dict[str, Rewrite] = {
    "aten._scaled_mm_v2": scaled_mm.convert_v2,
    "aten._scaled_grouped_mm": grouped_mm.convert,
    "aten._scaled_grouped_mm_v2": grouped_mm.convert_v2,
    **_for_each("aten.to aten._to_copy prims.convert_element_type", casts.torch_cast),
    "aten.view.dtype": casts.reinterpret,
    "aten.one_hot": indices.check_one_hot,
    **_for_each("aten.index aten.index_put aten._index_put_impl", indices.masks_as_booleans),
}
_ATEN: dict[str, Rewrite] = {
    **_for_each("aten.scatter aten.scatter_add aten.scatter_reduce", indices.check_scatter),
    **_for_each(
        "aten.index_put aten._index_put_impl aten._unsafe_index_put", indices.check_index_put
    ),
    **_for_each("aten.grid_sampler aten.grid_sampler_2d", sampling.grid_sample),
}


def to_linalg(module: ir.Operation, target: Target, importer: str) -> None:
    is_onnx = any(map(torch_values.opset, ops.walk(module, *ops.FUNCTIONS)))
    if not is_onnx:
        torch_values.rename_elements(module, torch_values.PACKED)
    has_f64 = torch_values.has_element(module, "f64")
    # These hints about dynamic sizes become ops on each tensor, through which nothing would fuse.
    for hint in ops.walk(module, "torch.bind_symbolic_shape"):
        hint.erase()
    if is_onnx:
        _onnx_to_aten(module)
    else:
        _rewrite(module, {**_PYTORCH, "aten._scaled_mm": partial(scaled_mm.convert, target=target)})
    _rewrite_all(module, arithmetic.convert_if_listed)
    _rewrite(module, _ATEN)
    if not is_onnx:
        _rewrite_all(module, widening.widen)
    for op in ops.walk(module, "torch.operator"):
        raise ops.error_at(op, f"IREE cannot import {torch_values.operator_name(op)}")

    declared = signs.read(module)
    with torch_calls.kept(module):
        _run_importer(module, importer)
    signs.record(module, declared)
    for function in ops.entry_points(module):
        signs.restore_unsigned_results(function)
    if is_onnx:
        broadcasting.drop_needless_copies(module)
    else:
        casts.saturate_as_pytorch(module)
    if not has_f64:  # otherwise `normalise` refuses it
        special_values.narrow_python_floats(module)
    special_values.keep_nans(module)
    special_values.review_assertions(module)
    for op in ops.walk(module, "tensor.reshape"):
        _spell_out_sizes(op)
    for op in ops.walk(module, "linalg.fill"):
        _wrap_scalar(op)


def _onnx_to_aten(module: ir.Operation) -> None:
    _rewrite_all(module, onnx_operators.refuse_ignored_attributes)
    _rewrite(module, dict.fromkeys(broadcasting.OPERATORS, broadcasting.broadcast_operands))
    _rewrite(module, {"onnx.Expand": broadcasting.expand})
    _rewrite(module, _ONNX)
    _rewrite_all(module, arithmetic.convert_if_listed)
    _rewrite(module, {"onnx.Constant": onnx_nibbles.constant})
    torch_values.rename_elements(module, onnx_nibbles.WIDENED)
    _rewrite(module, {"onnx.Constant": onnx_operators.large_constant})
    _rewrite_all(module, widening.widen)
    _rewrite(module, _WIDENED_ONNX)
    _run_importer(module, "torch-onnx-to-torch-backend-pipeline")


def _rewrite(module: ir.Operation, rewrites: Mapping[str, Rewrite]) -> None:
    """Apply a table whose keys are operators' names, with an overload or for all of them."""

    def rewrite(op: ir.Operation) -> None:
        names = torch_values.operator_name(op), torch_values.base_name(op)
        if found := next(filter(None, map(rewrites.get, names)), None):
            found(op)

    _rewrite_all(module, rewrite)


def _rewrite_all(module: ir.Operation, rewrite: Rewrite) -> None:
    for op in _operators(module):
        with ops.before(op):
            rewrite(op)


def _operators(module: ir.Operation) -> list[ir.Operation]:
    prefixes = "torch.aten.", "torch.prims.", "model.aten."
    return [
        op for op in ops.walk(module) if op.name == "torch.operator" or op.name.startswith(prefixes)
    ]


def _run_importer(module: ir.Operation, pipeline: str) -> None:
    """Run one of IREE's import pipelines, and name the operator that it cannot convert.

    IREE itself prints the whole op, or one of its constants.
    """
    try:
        ops.run_upstream(module, pipeline)
    except ir.MLIRError as error:
        first = next(iter(error.error_diagnostics), None)
        if first is None or not first.message.startswith("failed to legalize operation"):
            raise
        left = [
            op
            for op in ops.walk(module)
            if op.name.startswith("torch.") and not op.name.startswith(_LITERALS)
        ]
        named = (op for op in left if op.location == first.location and op.name in first.message)
        op = next(named, left[0] if left else None)
        if op is None:
            raise
        given = ", ".join(str(value.type) for value in op.operands if torch_values.is_tensor(value))
        message = f"IREE cannot import {torch_values.operator_name(op)} with these options"
        raise ops.error_at(op, f"{message}, for {given}" if given else message) from None


def _spell_out_sizes(reshape: ir.Operation) -> None:
    """Make a reshape list the sizes that it takes in a tensor, so that matmuls fuse through it."""
    source, type = reshape.operands[0], reshape.result.type
    listed = ops.producer(reshape.operands[1], "tensor.from_elements")
    if listed is not None and source.type != type:
        with ops.before(reshape):
            sizes = zip(tensors.static_shape(reshape.result), listed.operands, strict=True)
            shape = [Val(given).to("index") if size is None else size for size, given in sizes]
            ops.replace(reshape, [tensors.reshape(source, shape)])


def _wrap_scalar(fill: ir.Operation) -> None:
    """Rewrite the fill that makes a tensor of a size, as a generic with no inputs.

    `normalise` would give the fill a form that IREE fails on.
    """
    value, empty = fill.operands
    is_plain = not empty.type.rank and value.type == empty.type.element_type
    if is_plain and not ops.producer(value, "arith.constant"):
        with ops.before(fill):
            whole = empty, ir.AffineMap.get_identity(0)
            ops.replace(fill, tensors.generic([], [whole], lambda _: [Val(value)]))
