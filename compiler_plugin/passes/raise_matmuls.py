"""`raise`: every spelling of a quantised matmul becomes `fp8.scaled_matmul`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin.dialects import evaluation, indexed, marks, offsets, scaled_matmul, scaling
from compiler_plugin.dialects.computation import Result
from compiler_plugin.dialects.indexed import common_blocks
from compiler_plugin.dialects.scaled_matmul import Operand, ScaledMatmul
from compiler_plugin.dialects.scaling import Factor, Scaled
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.control import check
from compiler_plugin.ir.expressions import Apply, Expr, Load
from compiler_plugin.ir.packing import pack
from compiler_plugin.ir.values import Int, as_val
from compiler_plugin.matching import binding, contraction
from compiler_plugin.matching.contraction import Contraction
from compiler_plugin.matching.digits import Axes
from compiler_plugin.matching.operands import Coded, unextended
from compiler_plugin.matching.tracing import RESHAPES, Generic, Opaque
from compiler_plugin.options import Accumulate
from compiler_plugin.passes.base import Pass
from compiler_plugin.spec.formats import ELEMENT_BITS, INTEGERS, SCALE_FORMATS, packing
from compiler_plugin.spec.tensors import (
    OTHER_AXIS,
    SCALE_BLOCK_MULTIPLE,
    Dim,
    Indexing,
    block_along,
    unstacked,
)

_NOT_QUANTISED = "its operands are not quantised"
_READABLE = (*ELEMENT_BITS, "i4", "i6")


@dataclass(frozen=True)
class Raise(Pass):
    """Recognise quantised matmuls and their scales, and mark why any is left to IREE."""

    name = "raise"
    accumulate: Accumulate = "precise"

    def run(self, module: ir.Operation) -> None:
        for op in ops.walk(module, scaled_matmul.NAME):
            if "accumulate" not in op.attributes:
                op.attributes["accumulate"] = ops.attribute(self.accumulate)
        # Last first, so that partial sums are taken together with the sum that finishes them.
        for op in reversed(ops.walk(module, "linalg.generic")):
            generic = Generic.of(op)
            if generic and not any(map(ops.users, op.results)) and not ops.walk(op, "cf.assert"):
                op.erase()
            elif generic and not generic.is_elementwise:
                with ops.before(op):
                    self._raise(generic)
        ops.run_upstream(module, "canonicalize", "cse")

    def _raise(self, generic: Generic) -> None:
        op, failures = generic.op, []
        for depth in contraction.depths(generic):
            try:
                matmul = _first_that_fits(contraction.match(generic, depth), op)
            except Opaque as reason:
                failures.append(str(reason))
            else:
                mode = "fast" if scaled_matmul.FAST_MARK in op.attributes else self.accumulate
                notes = [
                    f"an operand is computed first, since {failure}" for failure in failures[:1]
                ]
                matmul = replace(matmul, accumulate=mode, notes=(*notes, *matmul.notes))
                result = matmul.build().result
                ops.replace(op, [tensors.reshape(result, tensors.shape_of(op.result))])
                return
        if _looks_like_matmul(generic):
            slow = contraction.is_quantised(generic)
            marks.leave_to_iree(op, failures[0] if slow else _NOT_QUANTISED, slow=slow)


def _looks_like_matmul(generic: Generic) -> bool:
    multiplies = ops.walk(generic.op, "arith.mulf", "arith.muli", "math.fma")
    return generic.input_count >= 2 and bool(multiplies)


def _first_that_fits(readings: Sequence[Contraction], op: ir.Operation) -> ScaledMatmul:
    failures = []
    for reading in readings:
        try:
            return _scaled_matmul(reading, op)
        except Opaque as reason:
            failures.append(reason)
    raise failures[0]


def _scaled_matmul(found: Contraction, op: ir.Operation) -> ScaledMatmul:
    stored = found.axes.indexing(found.result_index)
    if stored is None:
        raise Opaque("its result interleaves the dimensions of M and N")
    offset = [_bound(factor, found.axes) for factor in found.offset]
    _check_block("an offset", common_blocks([factor.expr for factor in offset]))
    (initial,) = binding.bind([found.initial], found.axes)
    scales: dict[str, list[Factor]] = {"m": [], "n": [], "either": [], "after": []}
    for factor in (_bound(factor, found.axes) for factor in found.scales):
        scales[_place(factor.expr)].append(factor)
    for factor in scales["either"]:
        # A lone scale is read in place, where two must be multiplied into a new tensor.
        scales["n" if scales["m"] and not scales["n"] else "m"].append(factor)

    sides = {"m": found.lhs, "n": found.rhs}
    notes: list[str] = []
    data = {axis: _data(coded, found.axes, axis, notes) for axis, coded in sides.items()}
    plain = ScaledMatmul(Operand(data["m"]), (Operand(data["n"]),), ())
    lhs, rhs = (
        Operand(
            data[axis],
            _scale(scales[axis], plain),
            _zero(coded.zero, found.axes, axis, plain),
            rounds_to=coded.rounds_to,
        )
        for axis, coded in sides.items()
    )
    element = ops.element_name(op.result)
    if element == "i32" and not (lhs.is_integer and rhs.is_integer):
        raise Opaque("a zero point of an integer sum varies along K")
    _check_packed_sizes(plain, found.axes, op)

    is_exact = element == "i32" or scaled_matmul.fits_i32(lhs, rhs, plain.static_size("k"))
    sum_type = "i32" if is_exact else "f32"
    addends = [offsets.product(plain, replace(lhs, scale=None), offset)] if offset else []
    value = _finished(scaled_matmul.accumulator(sum_type), scales["after"], initial, addends)
    results = (Result(value, binding.with_axes(stored, plain.result_axes)),)
    return ScaledMatmul(lhs, (rhs,), results, notes=tuple(notes), sum_type=sum_type)


def _bound(factor: Factor, axes: Axes) -> Factor:
    spread = binding.repeated_over_batch(factor.expr, axes)
    return Factor(binding.bind([spread], axes, _READABLE)[0], factor.divides)


def _finished(sums: Expr, scales: Sequence[Factor], initial: Expr, addends: Sequence[Expr]) -> Expr:
    """The reduction's result, which has the type of its initial value."""
    is_zero = expressions.literal_value(initial) == 0
    if str(initial.type) == "i32":
        return sums if is_zero else expressions.binary("arith.addi", sums, initial)
    if str(sums.type) == "i32":
        sums = Apply(ops.type_named("f32"), "arith.sitofp", (sums,))
    sums = Scaled(sums, tuple(scales)).build()
    for addend in addends if is_zero else [*addends, initial]:
        sums = expressions.binary("arith.addf", sums, expressions.resize(addend, "f32"))
    return expressions.resize(sums, str(initial.type))


def _check_packed_sizes(matmul: ScaledMatmul, axes: Axes, op: ir.Operation) -> None:
    """Check that a size which only packed tensors span is even, as the op assumes."""
    specs = [indexed.spec(operand.data) for operand in (matmul.lhs, matmul.rhs)]
    unpacked = {dim.axis for spec in specs for dim in spec.stored_indexing if dim.block == 1}
    last = {axis: loops[-1] for axis, loops in axes.loops.items() if loops and axis not in unpacked}
    for axis, loop in last.items():
        problem = f"{axis.upper()} is odd, and its codes are packed two to a byte"
        if loop.extent is not None and loop.extent % 2:
            raise Opaque(problem)
        if loop.extent is None and loop.span:
            is_even = (as_val(tensors.size_of(*loop.span), "index") % 2).equals(0)
            check(is_even, op, problem)


def _check_block(what: str, domain: Indexing) -> None:
    if (block := block_along(domain, "k") or 0) % SCALE_BLOCK_MULTIPLE:
        raise Opaque(
            f"{what} varies along K in blocks of {block}, not a multiple of {SCALE_BLOCK_MULTIPLE}"
        )


def _place(scale: Expr) -> str:
    """Where a scale is applied: with the operand along "m", "n" or "either", or "after" the sum."""
    domain = common_blocks([scale])
    if block_along(domain, "k") is None:
        return "after"
    _check_block("a scale", domain)
    if all(block_along(domain, axis) for axis in "mn"):
        raise Opaque("a scale varies along all of M, N and K")
    return next((axis for axis in "mn" if block_along(domain, axis)), "either")


def _data(coded: Coded, axes: Axes, axis: str, notes: list[str]) -> Load:
    """An operand's matrix: the tensor that it reads, or one that is computed for it."""
    (expr,) = binding.bind([coded.expr], axes, _READABLE)
    domain = common_blocks([expr])
    if any(dim.block > 1 for dim in domain):
        raise Opaque("an operand repeats its elements")
    if not domain and isinstance(expr, Load) and not isinstance(expr.source.type, ir.ShapedType):
        raise Opaque("an operand is a scalar")
    read = _stored(expr, coded.format, domain, lambda: [_size(expr, dim) for dim in domain])
    if coded.is_narrow and (reason := _why_copied(expr)):
        notes.append(f"an operand is {reason}")
    sizes = dict(zip(domain, tensors.shape_of(read.source), strict=True))
    indexing = binding.with_axes(domain, axis + "k")
    if len(row := unstacked(domain)[1]) == 1 and packing(str(read.type)) > 1:
        indexing = (*(dim for dim in indexing if dim not in row), *row)  # its codes stay along it
    matrix = tensors.reshape(read.source, [sizes.get(dim, 1) for dim in indexing])
    return indexed.load(matrix, indexing, read.type)


def _why_copied(expr: Expr) -> str | None:
    """Why an operand costs a copy that the program's author may not expect, if it does."""
    op = ops.producer(expr.source) if isinstance(expr, Load) else None
    while op and op.name in (*RESHAPES, "tensor.concat"):
        op = ops.producer(op.operands[0])
    if op and Generic.of(op) and contraction.unpacks(Generic(op)):
        return "unpacked first, since its codes are not two to a byte in plain order"
    if isinstance(expr, Load) and not op and ops.element_name(expr.source) == "f4E2M1FN":
        return "packed first, since it has one code a byte"
    return None


def _size(expr: Expr, dim: Dim) -> Int:
    for read in expressions.loads([expr]):
        if dim in read.index:
            return tensors.size_of(read.source, read.index.index(dim))
    raise Opaque("an operand is computed from its own indices")


def _stored(expr: Expr, format: str, domain: Indexing, shape: Callable[[], list[Int]]) -> Load:
    """A tensor that holds `expr` as the op stores `format`; the program's own, if it has one."""
    if packing(format) > 1 and domain and domain[-1].axis == "g":
        raise Opaque("4-bit codes are packed along the batch")
    if isinstance(expr, Load):
        source = expr.source
    else:
        (source,) = evaluation.evaluate([(expr, domain)], domain, shape())
    read = indexed.load(source, domain, ops.type_named(format))
    if ops.element_of(source.type).width != 4:
        return read
    sizes = tensors.shape_of(source)
    if sizes and isinstance(sizes[-1], int) and sizes[-1] % 2 == 0:
        return replace(read, source=pack(source, "i8"))
    # Rows that may not fill whole bytes go to an 8-bit format that holds them.
    wider = {"si4": "si8", "ui4": "ui8"}.get(format, "f8E4M3FN")
    codes = indexed.load(source, domain)
    if format in INTEGERS:
        extend = "arith.extsi" if INTEGERS[format].is_signed else "arith.extui"
        expr = Apply(ops.type_named("i8"), extend, (codes,))
    else:
        expr = expressions.resize(expressions.resize(codes, "f32"), wider)
    return _stored(expr, wider, domain, lambda: sizes)


def _zero(coded: Coded | None, axes: Axes, axis: str, matmul: ScaledMatmul) -> Load | None:
    if coded is None or expressions.literal_value(coded.expr) == 0:
        return None
    (expr,) = binding.bind([coded.expr], axes, _READABLE)
    domain = common_blocks([expr])
    if block_along(domain, OTHER_AXIS[axis]):
        raise Opaque("a zero point varies with the other operand")
    _check_block("a zero point", domain)
    return _stored(expr, coded.format, domain, lambda: matmul.shape(domain))


def _scale(factors: Sequence[Factor], matmul: ScaledMatmul) -> Load | None:
    """Combine an operand's scales along K into one tensor. A single scale keeps its type."""
    if not factors:
        return None
    if not scaling.product_fits_f32(factors):
        domain = common_blocks([factor.expr for factor in factors])
        return evaluation.wide_product(factors, domain, matmul.shape(domain))
    product = scaling.plain_product(factors, "f32")
    scale = unextended(product) if str(unextended(product).type) in SCALE_FORMATS else product
    format, domain = str(scale.type), common_blocks([scale])
    if expressions.is_op(scale, "arith.bitcast") and isinstance(scale.operands[0], Load):
        scale = scale.operands[0] if str(scale.operands[0].type) == "i8" else scale
    return _stored(scale, format, domain, lambda: matmul.shape(domain))
