"""`import`: the torch dialect, ONNX and StableHLO become linalg on tensors."""

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.importing import (
    grouped_mm,
    onnx_nibbles,
    onnx_quantisation,
    scaled_mm,
    stablehlo_dots,
    torch_casts,
    torch_values,
)
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Val
from compiler_plugin.passes.base import Pass

#: The operators that are not left to IREE's importers.
_CONVERTERS: dict[str, Callable[[ir.Operation], None]] = {
    "aten._scaled_mm": scaled_mm.convert,
    "aten._scaled_mm_v2": scaled_mm.convert_v2,
    "aten._scaled_grouped_mm": grouped_mm.convert,
    "aten.to.dtype": torch_casts.between_formats,
    "aten._to_copy": torch_casts.between_formats,
    "prims.convert_element_type": torch_casts.between_formats,
    "aten.view.dtype": torch_casts.view_bytes,
    "onnx.QuantizeLinear": onnx_quantisation.quantize,
    "onnx.DequantizeLinear": onnx_quantisation.dequantize,
    "onnx.Cast": onnx_quantisation.cast,
    "onnx.CastLike": onnx_quantisation.cast,
}
_STABLEHLO: dict[str, Callable[[ir.Operation], None]] = {
    "stablehlo.dot": stablehlo_dots.accumulate_in_f32,
    "stablehlo.dot_general": stablehlo_dots.accumulate_in_f32,
    "stablehlo.composite": stablehlo_dots.decompose,
    "stablehlo.custom_call": stablehlo_dots.block_scaled_dot,
}


@dataclass(frozen=True)
class Import(Pass):
    """Convert a model that PyTorch, ONNX or JAX exported to linalg, keeping its meaning."""

    name = "import"

    def run(self, module: ir.Operation) -> None:
        dialects = {op.name.partition(".")[0] for op in ops.walk(module)}
        signatures = (
            str(op.attributes["function_type"]) for op in ops.walk(module, *ops.FUNCTIONS)
        )
        if "torch" in dialects or any("!torch." in each for each in signatures):
            _import_torch(module)
        elif dialects & {"stablehlo", "chlo"}:
            _import_stablehlo(module)
        elif "vhlo" in dialects:
            raise ops.error_at(module, "this is a portable artifact; deserialise it to StableHLO")


def _import_torch(module: ir.Operation) -> None:
    functions = ops.walk(module, *ops.FUNCTIONS)
    is_onnx = any("torch.onnx_meta.opset_version" in each.attributes for each in functions)
    if not is_onnx:
        # An element of `torch.float4_e2m1fn_x2` is a byte that holds two codes.
        torch_values.rename_elements(module, {"f4E2M1FN": "ui8"})
    unsigned = {
        each.attributes["sym_name"].value: list(
            map(torch_values.is_unsigned, each.attributes["function_type"].value.results)
        )
        for each in ops.entry_points(module)
    }
    # These hints about dynamic sizes become ops on each tensor, through which nothing would fuse.
    for hint in ops.walk(module, "torch.bind_symbolic_shape"):
        hint.erase()
    converted = [
        (op, convert)
        for op in ops.walk(module)
        if (convert := _CONVERTERS.get(torch_values.operator_name(op)))
    ]
    for op, convert in converted:
        with ops.before(op):
            convert(op)
    if is_onnx:
        for op in ops.walk(module, "torch.operator"):
            if torch_values.operator_name(op) == "onnx.Constant":
                with ops.before(op):
                    onnx_nibbles.constant(op)
        torch_values.rename_elements(module, onnx_nibbles.WIDENED)
        ops.run_upstream(module, "torch-onnx-to-torch-backend-pipeline")
    for op in ops.walk(module, "torch.operator"):
        raise ops.error_at(op, f"IREE cannot import {torch_values.operator_name(op)}")
    ops.run_upstream(module, "torch-to-iree{emit-async-entry-points=false}")
    for op in ops.walk(module, "tensor.reshape"):
        _spell_out_sizes(op)
    if not is_onnx:
        torch_casts.saturate(module)
        torch_casts.keep_special_values(module)
    for function in ops.entry_points(module):
        _restore_unsigned(function, unsigned.get(function.attributes["sym_name"].value, []))


def _spell_out_sizes(reshape: ir.Operation) -> None:
    """A dynamic view takes its sizes in a tensor. Matmuls fuse through one that lists them."""
    source, type = reshape.operands[0], reshape.result.type
    listed = ops.producer(reshape.operands[1], "tensor.from_elements")
    if listed is not None and source.type != type:
        with ops.before(reshape):
            sizes = zip(tensors.static_shape(reshape.result), listed.operands, strict=True)
            shape = [Val(given).to("index") if size is None else size for size, given in sizes]
            ops.replace(reshape, [tensors.reshape(source, shape)])


def _restore_unsigned(function: ir.Operation, unsigned: list[bool]) -> None:
    """Integers have lost their signs, and a caller would read an unsigned result as signed."""
    if not any(unsigned):
        return
    for terminator in ops.walk(function, "func.return", "util.return"):
        with ops.before(terminator):
            for number, value in enumerate(terminator.operands):
                if unsigned[number]:
                    element = ir.IntegerType.get_unsigned(value.type.element_type.width)
                    cast = Val(value).cast("tensor.bitcast", str(element))
                    terminator.operands[number] = cast.raw
        inputs = function.attributes["function_type"].value.inputs
        type = ir.FunctionType.get(inputs, [each.type for each in terminator.operands])
        function.attributes["function_type"] = ops.attribute(type)


def _import_stablehlo(module: ir.Operation) -> None:
    for op in ops.walk(module, *_STABLEHLO):
        with ops.before(op):
            _STABLEHLO[op.name](op)
    ops.run_upstream(module, "iree-stablehlo-input-transformation-pipeline")
