"""Writes a layer as a program, for the pipeline to compile like any other."""

import math

from iree.compiler import ir

from compiler_plugin.dialects import scaled_matmul
from compiler_plugin.dialects.scaled_matmul import Operand, Result, ScaledMatmul, affine_map
from compiler_plugin.driver import to_bytecode
from compiler_plugin.formats import ELEMENT_BYTES, FLOAT8, storage_type
from compiler_plugin.importing.blocks import saturate
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.expressions import Load
from compiler_plugin.ir.values import Val, apply
from compiler_plugin.layers import Linear
from compiler_plugin.planning.problem import MN, TensorSpec, block_along


def bytecode(layer: Linear) -> bytes:
    with ir.Context() as context, ir.Location.name("linear"):
        context.load_all_available_dialects()
        context.allow_unregistered_dialects = True
        module = ir.Module.create()
        types = [_type(layer, each) for each in layer.arguments.values()]
        result = _type(layer, TensorSpec(layer.result, layer.result_layout))
        with ir.InsertionPoint(module.body):
            signature = ir.FunctionType.get(types, [result])
            function = ops.create("func.func", regions=1, sym_name="main", function_type=signature)
        with ops.inside(function.regions[0], *types) as values:
            reads = {
                name: scaled_matmul.load(value, spec.indexing, ops.type_named(spec.element))
                for value, (name, spec) in zip(values, layer.arguments.items(), strict=True)
            }
            ops.create("func.return", [_compute(layer, reads)])
        return to_bytecode(module.operation)


def _type(layer: Linear, spec: TensorSpec) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    shape = [dynamic if size is None else size for size in layer.shape(spec)]
    element = spec.element if spec.element in ELEMENT_BYTES else storage_type(spec.element)
    return ir.RankedTensorType.get(shape, ops.type_named(element))


def _compute(layer: Linear, reads: dict[str, Load]) -> ir.Value:
    scales = {name: reads[name] for name in ("a_scale", "b_scale", "tensor_scale") if name in reads}
    inner: dict[str, Load] = {
        name: read for name, read in scales.items() if block_along(read.index, "k")
    }
    outer = [read for name, read in scales.items() if name not in inner]
    lhs, rhs = (Operand(reads[x], inner.get(f"{x}_scale"), reads.get(f"{x}_zero")) for x in "ab")
    is_exact = layer.result == "i32" or scaled_matmul.fits_i32(lhs, rhs, layer.k)
    sum_type = "i32" if is_exact else "f32"
    matmul = ScaledMatmul(
        lhs, rhs, (Result(scaled_matmul.accumulator(sum_type)),), sum_type=sum_type
    )

    def finish(elements: list[Val]) -> list[Val]:
        value, *rest, _ = elements
        if layer.result == "i32" and not outer:
            return [sum(rest, start=value)]
        if is_exact:
            value = value.cast("arith.sitofp", "f32")
        if factors := [rest.pop(0).to("f32") for _ in outer]:
            value *= math.prod(factors[1:], start=factors[0])
        if "bias" in reads:
            value += rest.pop(0).to("f32")
        if layer.gelu:
            value = _gelu(value, layer.gelu)
        if layer.result_scale:
            value = apply("arith.divf", value, rest.pop(0))
        if layer.result in FLOAT8:
            value = saturate(value, layer.result)
        return [value.to(layer.result)]

    op = matmul.build()
    del op.attributes["accumulate"]  # the compile's option decides
    sums = scaled_matmul.load(op.result, MN)
    inputs = [sums, *outer, *filter(None, map(reads.get, ("bias", "result_scale")))]
    empty = tensors.empty(matmul.shape(layer.result_layout), ops.type_named(layer.result))
    (result,) = tensors.generic(
        [(read.source, affine_map(read.index, "mn")) for read in inputs],
        [(empty, affine_map(layer.result_layout, "mn"))],
        finish,
    )
    return result


def _gelu(x: Val, form: str) -> Val:
    if form == "erf":
        return x * 0.5 * (apply("math.erf", x * math.sqrt(0.5)) + 1.0)
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (apply("math.tanh", inner) + 1.0)
