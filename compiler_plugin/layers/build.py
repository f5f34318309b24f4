"""Writes a layer as ordinary linalg, for the pipeline to compile like any other program."""

import math

from iree.compiler import ir

from compiler_plugin.dialects.scaled_matmul import affine_map
from compiler_plugin.driver import to_bytecode
from compiler_plugin.formats import FLOAT8
from compiler_plugin.importing.blocks import saturate
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Val, apply
from compiler_plugin.layers import Linear
from compiler_plugin.planning.problem import MN, Dim, Indexing, block_along

_COLUMNS = (Dim("n"),)


def bytecode(layer: Linear) -> bytes:
    with ir.Context() as context, ir.Location.name("linear"):
        context.load_all_available_dialects()
        module = ir.Module.create()
        arguments = [
            *zip(layer.layouts, layer.operands, strict=True),
            *((indexing, "f32") for indexing in layer.scales),
            *([(_COLUMNS, layer.bias or layer.result)] if layer.bias or layer.gelu else []),
            *([((), "f32")] if layer.result_scale else []),
        ]
        types = [_type(layer, *each) for each in arguments]
        with ir.InsertionPoint(module.body):
            signature = ir.FunctionType.get(types, [_type(layer, MN, layer.result)])
            function = ops.create("func.func", regions=1, sym_name="main", function_type=signature)
        with ops.inside(function.regions[0], *types) as values:
            indexed = list(zip(values, (indexing for indexing, _ in arguments), strict=True))
            ops.create("func.return", [_compute(layer, indexed)])
        return to_bytecode(module.operation)


def _type(layer: Linear, indexing: Indexing, element: str) -> ir.Type:
    sizes = [(getattr(layer, dim.axis), dim.block) for dim in indexing]
    dynamic = ir.ShapedType.get_dynamic_size()
    shape = [dynamic if size is None else -(-size // block) for size, block in sizes]
    return ir.RankedTensorType.get(shape, ops.type_named(element))


def _compute(layer: Linear, arguments: list[tuple[ir.Value, Indexing]]) -> ir.Value:
    shape = [
        tensors.size_of(operand, layout.index(dim))
        for (operand, layout), dim in zip(arguments[:2], MN, strict=True)
    ]
    inner = 4 if any(block_along(each, "k") for each in layer.scales) else 2

    def multiply_add(elements: list[Val]) -> list[Val]:
        total, first, *rest = (each.to("f32") for each in (elements[-1], *elements[:-1]))
        return [total + math.prod(rest, start=first)]

    (sums,) = tensors.generic(
        [(value, affine_map(indexing)) for value, indexing in arguments[:inner]],
        [(tensors.zeros(shape, ops.type_named("f32")), affine_map(MN))],
        multiply_add,
        reductions=1,
    )

    def finish(elements: list[Val]) -> list[Val]:
        value, *rest, _ = elements
        if inner == 2:
            value *= rest.pop(0) * rest.pop(0)
        if layer.bias or layer.gelu:
            value += rest.pop(0).to("f32")
        if layer.gelu:
            value = _gelu(value, layer.gelu)
        if layer.result_scale:
            value = apply("arith.divf", value, rest.pop(0))
        if layer.result in FLOAT8:
            value = saturate(value, layer.result)
        return [value.to(layer.result)]

    (result,) = tensors.generic(
        [(value, affine_map(each, "mn")) for value, each in [(sums, MN), *arguments[inner:]]],
        [(tensors.empty(shape, ops.type_named(layer.result)), affine_map(MN, "mn"))],
        finish,
    )
    return result


def _gelu(x: Val, form: str) -> Val:
    if form == "erf":
        return x * 0.5 * (apply("math.erf", x * math.sqrt(0.5)) + 1.0)
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (apply("math.tanh", inner) + 1.0)
