"""Writes a layer as a program, for the pipeline to compile like any other."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from iree.compiler import ir

from compiler_plugin.dialects import indexed, routing, scaled_matmul
from compiler_plugin.dialects.computation import Result
from compiler_plugin.dialects.indexed import affine_map
from compiler_plugin.dialects.scaled_matmul import Groups, Operand, ScaledMatmul
from compiler_plugin.dialects.scaling import Factor, Scaled
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Apply, Load
from compiler_plugin.ir.values import Val, apply
from compiler_plugin.kernels.cpu_kernel import KEEPS_F64
from compiler_plugin.layers import (
    Activation,
    Amax,
    Attend,
    Cast,
    Experts,
    Gate,
    GatedPair,
    Input,
    Layer,
    Matmul,
    Quantise,
    Step,
    attending,
    quantising,
)
from compiler_plugin.parsing import to_bytecode
from compiler_plugin.spec.problems import Grouping
from compiler_plugin.spec.tensors import (
    MN,
    G,
    Indexing,
    TensorSpec,
    block_along,
    transpose,
    unstacked,
)


def bytecode(layer: Layer) -> bytes:
    """The layer as an MLIR module with one function, `main`, in bytecode."""
    with ir.Context() as context, ir.Location.name("layer"):
        context.load_all_available_dialects()
        context.allow_unregistered_dialects = True
        module = ir.Module.create()
        module.operation.attributes[KEEPS_F64] = ir.UnitAttr.get()
        types = [_type(layer, spec) for spec in layer.arguments.values()]
        results = [_type(layer, spec) for spec in layer.results.values()]
        with ir.InsertionPoint(module.body):
            signature = ir.FunctionType.get(types, results)
            function = ops.create("func.func", regions=1, sym_name="main", function_type=signature)
        with ops.inside(function.regions[0], *types) as values:
            ops.create("func.return", compute(layer, values))
        return to_bytecode(module.operation)


def _type(layer: Layer, spec: TensorSpec) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    shape = [dynamic if size is None else size for size in layer.shape(spec)]
    return ir.RankedTensorType.get(shape, quantising.stored_type(spec.element))


def compute(layer: Layer, arguments: Sequence[ir.Value], is_fast: bool = False) -> list[ir.Value]:
    """Build a layer's results. Unless it `is_fast`, the compile's option says how it sums."""
    reads = {
        name: _read(value, spec)
        for value, (name, spec) in zip(arguments, layer.arguments.items(), strict=True)
    }
    first, *rest = layer.steps
    matrix = _start(first, reads, layer, is_fast)
    extras: list[ir.Value] = []
    for step in rest:
        match step:
            case Activation(kind):
                matrix = _elementwise(partial(_activate, kind), [matrix], "f32", matrix.index)
            case Cast() | Quantise():
                matrix, scales = _rounded(step, matrix, reads.get("result_scale"))
                extras += scales
            case Amax():
                extras.append(quantising.largest_magnitude(matrix.source, ()))
            case _:
                raise TypeError(f"{step} can only start a layer")
    return [matrix.source, *extras]


def _rounded(
    step: Cast | Quantise, matrix: Load, divisor: Load | None = None
) -> tuple[Load, list[ir.Value]]:
    """Build a matrix's codes, and any scales that the step computes."""
    divisor = None if step.divisor is None else divisor
    if isinstance(step, Cast):
        inputs, (stack, _) = [matrix, *filter(None, [divisor])], unstacked(matrix.index)
        cast = partial(_cast, step.element)
        return _elementwise(cast, inputs, step.element, stack + step.layout), []
    block = step.block if matrix.index == MN else transpose(step.block)
    codes, scales = quantising.quantise(matrix.source, step.element, block, step.scale, divisor)
    return indexed.load(codes, matrix.index), [scales]


def _left_operand(matmul: Matmul, x: ir.Value, scale: Load | None = None) -> dict[str, Load]:
    """Build a matmul's `a` and any `a_scale`, from a matrix and any scale that it is given."""
    values = [x, *([scale.source] if scale else [])]
    if matmul.input:
        codes, scales = _rounded(matmul.input[1], indexed.load(x, MN), scale)
        values = [codes.source, *(scales or values[1:])]
    parts = zip(("a", "a_scale"), values, (matmul.a.codes, matmul.a.scale), strict=False)
    return {name: _read(value, spec) for name, value, spec in parts if spec}


def _read(value: ir.Value, spec: TensorSpec) -> Load:
    return indexed.load(value, spec.stack + spec.indexing, ops.type_named(spec.element))


def _experts(step: Experts, reads: dict[str, Load], layer: Layer, is_fast: bool) -> Load:
    """Quantise the tokens once, send them to their experts, and combine what comes back."""
    assert layer.g
    route = routing.Route.of(reads["choices"].source, layer.g)
    ends, tokens, places = route.build().results
    element = step.elements[0]

    def product(role: str, left: dict[str, Load], k: int | None) -> Load:
        matmul = step.projections[role]
        own = {name: _read(reads[f"{role}_{name}"].source, s) for name, s in matmul.weights.items()}
        return _product(matmul, left | own | {"bounds": indexed.load(ends, G)}, k, is_fast)

    def gathered(read: Load) -> Load:
        gather = routing.Gather.of(read.source, tokens)
        return replace(read, source=gather.build().result) if read.index else read

    left = {n: gathered(read) for n, read in _left_operand(step.up, reads["x"].source).items()}
    pair = [product(role, left, layer.n) for role in ("gate", "up")]
    hidden = _elementwise(lambda *both: _gated(step.gate, *both).to(element), pair, element, MN)
    rows, _ = _rounded(
        Cast(element), product("down", _left_operand(step.down, hidden.source), layer.k)
    )
    combine = routing.Combine.of(rows.source, places, reads["weights"].source)
    return indexed.load(combine.build().result, MN)


def _gated(how: Gate, gate: Val, up: Val) -> Val:
    if how.limit < math.inf:
        gate, up = (apply("arith.minimumf", x, x.like(how.limit)) for x in (gate, up))
        up = apply("arith.maximumf", up, up.like(-how.limit))
    if how.slope == 1:
        gate = _activate(how.activation, gate)
    else:
        gate = _activate(how.activation, gate * how.slope) * (1 / how.slope)
    return gate * (up + how.shift if how.shift else up)


def _start(step: Step, reads: dict[str, Load], layer: Layer, is_fast: bool) -> Load:
    k = layer.k
    match step:
        case Input():
            return reads["x"]
        case Attend():
            return attending.attend(step, reads)
        case Experts():
            return _experts(step, reads, layer, is_fast)
        case Matmul():
            left = _left_operand(step, reads["a"].source, reads.get("a_scale"))
            return _product(step, reads | left, k, is_fast)
        case GatedPair(matmul, Activation(kind)):
            reads = reads | _left_operand(matmul, reads["a"].source, reads.get("a_scale"))
            of_up = {name: reads[up] for name, up in step.up_names.items()}
            pair = [_product(matmul, own, k, is_fast) for own in (reads, reads | of_up)]
            return _elementwise(partial(_gated, Gate(kind)), pair, "f32", pair[0].index)
    raise TypeError(f"{step} cannot start a layer")


def _elementwise(
    compute: Callable[..., Val], inputs: list[Load], element: str, layout: Indexing
) -> Load:
    """Build an elementwise op. Its result has the first input's axes, ordered as `layout`."""
    sizes = dict(zip(inputs[0].index, tensors.shape_of(inputs[0].source), strict=True))
    empty = tensors.empty([sizes[dim] for dim in layout], quantising.stored_type(element))
    loops = "gmn"[-len(layout) :]
    (result,) = tensors.generic(
        [(read.source, affine_map(read.index, loops)) for read in inputs],
        [(empty, affine_map(layout, loops))],
        lambda elements: [compute(*elements[:-1])],
    )
    return indexed.load(result, layout)


def _product(matmul: Matmul, reads: dict[str, Load], k: int | None, is_fast: bool) -> Load:
    """Build `a` times `b`, scaled, plus any bias."""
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
    stays_exact = matmul.element == "i32"
    sum_type = "i32" if stays_exact or scaled_matmul.fits_i32(lhs, rhs, k) else "f32"
    value = scaled_matmul.accumulator(sum_type)
    if sum_type != matmul.element:
        value = Apply(ops.type_named("f32"), "arith.sitofp", (value,))
    value = Scaled(value, tuple(map(Factor, outer))).build()
    if bias := reads.get("bias"):
        addend = bias if stays_exact else expressions.resize(bias, "f32")
        value = expressions.binary("arith.addi" if stays_exact else "arith.addf", value, addend)
    layout = matmul.a.codes.stack + MN
    groups = Groups(Grouping(matmul.groups), reads["bounds"]) if matmul.groups else None
    op = ScaledMatmul(
        lhs, (rhs,), (Result(value, layout),), sum_type=sum_type, groups=groups
    ).build()
    if is_fast:
        op.attributes["accumulate"] = ops.attribute("fast")
    else:  # `raise` then fills in the compile's own option
        del op.attributes["accumulate"]
    return indexed.load(op.result, layout)


def _cast(element: str, value: Val, divisor: Val | None = None) -> Val:
    value = value.to("f32") if divisor is None else apply("arith.divf", value.to("f32"), divisor)
    return quantising.encode(value, element)


def _activate(kind: str, x: Val) -> Val:
    if kind == "silu":
        return apply("arith.divf", x, apply("math.exp", apply("arith.negf", x)) + 1.0)
    if kind == "erf":
        return x * 0.5 * (apply("math.erf", x * math.sqrt(0.5)) + 1.0)
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (apply("math.tanh", inner) + 1.0)
