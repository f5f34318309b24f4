"""Writes a layer as a program, for the pipeline to compile like any other."""

import math
from collections.abc import Callable

from iree.compiler import ir

from compiler_plugin.dialects import indexed, scaled_matmul
from compiler_plugin.dialects.computation import Result
from compiler_plugin.dialects.indexed import affine_map
from compiler_plugin.dialects.scaled_matmul import Groups, Operand, ScaledMatmul
from compiler_plugin.dialects.scaling import Factor, Scaled
from compiler_plugin.driver import to_bytecode
from compiler_plugin.importing.blocks import saturate
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Apply, Load
from compiler_plugin.ir.values import Int, Val, apply
from compiler_plugin.layers import UP_NAMES, Grouped, Layer, Linear, Quantise, quantising
from compiler_plugin.spec.formats import ELEMENT_BYTES, FLOAT8, storage_type
from compiler_plugin.spec.problems import Grouping
from compiler_plugin.spec.tensors import MN, Indexing, TensorSpec, block_along, transpose


def bytecode(layer: Layer) -> bytes:
    with ir.Context() as context, ir.Location.name(type(layer).__name__.lower()):
        context.load_all_available_dialects()
        context.allow_unregistered_dialects = True
        module = ir.Module.create()
        types = [_type(layer, each) for each in layer.arguments.values()]
        results = [_type(layer, each) for each in layer.results.values()]
        with ir.InsertionPoint(module.body):
            signature = ir.FunctionType.get(types, results)
            function = ops.create("func.func", regions=1, sym_name="main", function_type=signature)
        with ops.inside(function.regions[0], *types) as values:
            reads = {
                name: indexed.load(value, spec.stack + spec.indexing, ops.type_named(spec.element))
                for value, (name, spec) in zip(values, layer.arguments.items(), strict=True)
            }
            ops.create("func.return", _compute(layer, reads))
        return to_bytecode(module.operation)


def _type(layer: Layer, spec: TensorSpec) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    shape = [dynamic if size is None else size for size in layer.shape(spec)]
    element = spec.element if spec.element in ELEMENT_BYTES else storage_type(spec.element)
    return ir.RankedTensorType.get(shape, ops.type_named(element))


def _compute(layer: Layer, reads: dict[str, Load]) -> list[ir.Value]:
    if isinstance(layer, Quantise) and layer.given_scale:
        x, scales = reads["x"].source, reads["scale"].source
        return [quantising.codes(x, scales, layer.result, layer.block)]
    if isinstance(layer, Quantise):
        return quantising.quantise(reads["x"].source, layer.result, layer.block)
    if isinstance(layer, Grouped):
        return [_grouped_product(layer, reads)]
    assert isinstance(layer, Linear)
    wide = [_product(layer, reads)]
    if layer.gate:
        second = {name: reads[up] for name, up in UP_NAMES.items() if up in reads}
        wide.append(_product(layer, reads | second))

    def activate(value: Val, up: Val | None = None) -> Val:
        value = _gelu(value, layer.gelu) if layer.gelu else value
        if layer.gate and up is not None:
            value = (_silu(value) if layer.gate == "silu" else _gelu(value, layer.gate)) * up
        return value

    def narrow(value: Val, scale: Val | None = None) -> Val:
        value = value if scale is None else apply("arith.divf", value, scale)
        return (saturate(value, layer.rounded) if layer.rounded in FLOAT8 else value).to(
            layer.rounded
        )

    shape = tensors.shape_of(wide[0].source)
    active = _each(activate, wide, shape, str(wide[0].type))
    scale = [reads["result_scale"]] if layer.result_scale else []
    results = [_each(narrow, [active, *scale], shape, layer.rounded, layer.result_layout).source]
    if layer.result_block is not None:
        block = layer.result_block if layer.result_layout == MN else transpose(layer.result_block)
        results = quantising.quantise(results[0], layer.result, block)
    return [*results, quantising.largest_magnitude(active.source, ())] if layer.amax else results


def _each(
    compute: Callable[..., Val],
    inputs: list[Load],
    shape: list[Int],
    element: str,
    layout: Indexing = MN,
) -> Load:
    """An M x N matrix, element by element."""
    empty = tensors.empty([shape[MN.index(dim)] for dim in layout], ops.type_named(element))
    (result,) = tensors.generic(
        [(read.source, affine_map(read.index, "mn")) for read in inputs],
        [(empty, affine_map(layout, "mn"))],
        lambda elements: [compute(*elements[:-1])],
    )
    return indexed.load(result, layout)


def _product(layer: Linear, reads: dict[str, Load]) -> Load:
    """`a` times `b`, scaled, plus any bias."""
    scales = {name: reads[name] for name in ("a_scale", "b_scale", "tensor_scale") if name in reads}
    inner: dict[str, Load] = {
        name: read for name, read in scales.items() if block_along(read.index, "k")
    }
    outer = [read for name, read in scales.items() if name not in inner]
    lhs, rhs = (
        Operand(
            reads[x], inner.get(f"{x}_scale"), reads.get(f"{x}_zero"), reads.get(f"{x}_metadata")
        )
        for x in "ab"
    )
    is_exact = layer.result == "i32" or scaled_matmul.fits_i32(lhs, rhs, layer.k)
    sum_type = "i32" if is_exact else "f32"
    stays_exact = layer.result == "i32" and not outer
    value = scaled_matmul.accumulator(sum_type)
    if is_exact and not stays_exact:
        value = Apply(ops.type_named("f32"), "arith.sitofp", (value,))
    value = Scaled(value, tuple(map(Factor, outer))).build()
    if bias := reads.get("bias"):
        addend = bias if stays_exact else expressions.resize(bias, "f32")
        value = expressions.binary("arith.addi" if stays_exact else "arith.addf", value, addend)
    matmul = ScaledMatmul(lhs, (rhs,), (Result(value),), sum_type=sum_type)
    op = matmul.build()
    del op.attributes["accumulate"]  # the compile's option decides
    return indexed.load(op.result, MN)


def _grouped_product(layer: Grouped, reads: dict[str, Load]) -> ir.Value:
    value = scaled_matmul.accumulator()
    if layer.bias:
        value = expressions.binary("arith.addf", value, expressions.resize(reads["bias"], "f32"))
    result = Result(expressions.resize(value, layer.result), layer.results["result"].stack + MN)
    lhs, rhs = (
        Operand(reads[x], reads[f"{x}_scale"], metadata=reads.get(f"{x}_metadata")) for x in "ab"
    )
    groups = Groups(Grouping(layer.groups), reads["bounds"]) if layer.groups else None
    op = ScaledMatmul(lhs, (rhs,), (result,), groups=groups).build()
    del op.attributes["accumulate"]  # the compile's option decides
    return op.result


def _silu(x: Val) -> Val:
    return apply("arith.divf", x, apply("math.exp", apply("arith.negf", x)) + 1.0)


def _gelu(x: Val, form: str) -> Val:
    if form == "erf":
        return x * 0.5 * (apply("math.erf", x * math.sqrt(0.5)) + 1.0)
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (apply("math.tanh", inner) + 1.0)
