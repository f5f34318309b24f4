"""`raise`: every spelling of an FP8 matmul becomes `fp8.scaled_matmul`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin import report
from compiler_plugin.dialects import evaluation, scaled_matmul
from compiler_plugin.dialects.scaled_matmul import Operand, Result, ScaledMatmul
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Expr, Load, Position
from compiler_plugin.ir.values import Int
from compiler_plugin.matching import binding, contraction
from compiler_plugin.matching.contraction import Contraction, Factor
from compiler_plugin.matching.tracing import Generic, Opaque
from compiler_plugin.options import Accumulate
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning.problem import SCALE_BLOCK_MULTIPLE, Dim, Indexing, block_along


@dataclass(frozen=True)
class Raise(Pass):
    """Recognise FP8 matmuls and their scales. A matmul that is left to IREE is marked with why."""

    name = "raise"
    accumulate: Accumulate = "precise"

    def run(self, module: ir.Operation) -> None:
        for op in ops.walk(module, scaled_matmul.NAME):
            if "accumulate" not in op.attributes:
                op.attributes["accumulate"] = ops.attribute(self.accumulate)
        # Last first, so that partial sums are taken together with the sum that finishes them.
        for op in reversed(ops.walk(module, "linalg.generic")):
            generic = Generic.of(op)
            if generic and not any(map(ops.users, op.results)):
                op.erase()
            elif generic and not generic.is_elementwise:
                with ops.before(op):
                    self._raise(generic)
        ops.run_upstream(module, "canonicalize", "cse")

    def _raise(self, generic: Generic) -> None:
        op = generic.op
        for shallow in (False, True):
            try:
                matmul = _scaled_matmul(contraction.match(generic, shallow), op)
            except Opaque as reason:
                failure = str(reason)
            else:
                mode = "fast" if scaled_matmul.FAST_MARK in op.attributes else self.accumulate
                result = replace(matmul, accumulate=mode).build().result
                ops.replace(op, [tensors.reshape(result, tensors.shape_of(op.result))])
                return
        if _looks_like_matmul(generic):
            fp8 = contraction.reads_fp8(generic)
            report.leave_to_iree(op, failure if fp8 else "its operands are not FP8", slow=fp8)


def _looks_like_matmul(generic: Generic) -> bool:
    multiplies = ops.walk(generic.op, "arith.mulf", "arith.muli", "math.fma")
    return generic.input_count >= 2 and bool(multiplies)


def _scaled_matmul(found: Contraction, op: ir.Operation) -> ScaledMatmul:
    stored = found.axes.indexing(found.result_index)
    if stored is None:
        raise Opaque("its result interleaves the dimensions of M and N")
    spelled = [found.lhs, found.rhs, found.initial, *(each.expr for each in found.scales)]
    lhs, rhs, initial, *bound = binding.bind(spelled, found.axes)

    scales: dict[str, list[Factor]] = {"m": [], "n": [], "after": []}
    for factor, expr in zip(found.scales, bound, strict=True):
        scales[_place(expr)].append(Factor(expr, factor.divides))
    left, right = _operand(lhs, "mk"), _operand(rhs, "nk")
    plain = ScaledMatmul(Operand(left), Operand(right), ())

    value = scaled_matmul.accumulator()
    if scales["after"]:
        value = _product([Factor(value), *_grouped(scales["after"])])
    if expressions.literal_value(initial) != 0:
        value = expressions.binary("arith.addf", value, expressions.resize(initial, "f32"))
    value = expressions.resize(value, ops.element_name(op.result))
    return ScaledMatmul(
        Operand(left, _block_scale(scales["m"], plain)),
        Operand(right, _block_scale(scales["n"], plain)),
        (Result(value, binding.with_axes(stored, "mn")),),
    )


def _domain(exprs: Sequence[Expr]) -> Indexing:
    """The coarsest blocks in which all of `exprs` are constant."""
    blocks: dict[str, int] = {}
    for node in expressions.nodes(exprs):
        dims = node.index if isinstance(node, Load) else ()
        for dim in (Dim(node.where),) if isinstance(node, Position) else dims:
            blocks[dim.axis] = math.gcd(blocks.get(dim.axis, 0), dim.block)
    return tuple(Dim(axis, block) for axis, block in blocks.items())


def _place(scale: Expr) -> str:
    """Where a scale is applied: with the operand that spans "m" or "n", or "after" the sum."""
    domain = _domain([scale])
    block = block_along(domain, "k")
    if block is None:
        return "after"
    if block % SCALE_BLOCK_MULTIPLE:
        raise Opaque(
            f"a scale varies along K in blocks of {block}, not a multiple of {SCALE_BLOCK_MULTIPLE}"
        )
    if len(domain) == 3:
        raise Opaque("a scale varies along all of M, N and K")
    return "n" if block_along(domain, "n") else "m"


def _product(factors: Sequence[Factor]) -> Expr:
    total: Expr | None = None
    for factor in sorted(factors, key=lambda each: each.divides):
        expr = expressions.resize(factor.expr, "f32")
        if factor.divides:
            total = expressions.binary(
                "arith.divf", total or expressions.literal(1.0, expr.type), expr
            )
        else:
            total = expr if total is None else expressions.binary("arith.mulf", total, expr)
    assert total is not None
    return total


def _grouped(factors: Sequence[Factor]) -> list[Factor]:
    """Multiply the per-tensor scales together first, so that an element pays for them once."""
    scalars = [each for each in factors if not each.divides and not _domain([each.expr])]
    others = [each for each in factors if each not in scalars]
    return [Factor(_product(scalars)), *others] if scalars else others


def _operand(expr: Expr, axes: str) -> Load:
    """A matrix for an FP8 expression: the tensor that it reads, or one that is computed for it."""
    stored = expr
    while expressions.is_op(stored, "arith.bitcast"):
        (stored,) = stored.operands
    domain = _domain([expr])
    if any(dim.block > 1 for dim in domain):
        raise Opaque("an operand repeats its elements")
    if isinstance(stored, Load) and str(stored.type) in ("i8", str(expr.type)):
        source = stored.source
    else:
        (source,) = evaluation.evaluate([(expr, domain)], domain, [_size(expr, d) for d in domain])
    if not isinstance(source.type, ir.RankedTensorType):
        raise Opaque("an operand is a scalar")
    sizes = dict(zip(domain, tensors.shape_of(source), strict=True))
    indexing = binding.with_axes(domain, axes)
    matrix = tensors.reshape(source, [sizes.get(dim, 1) for dim in indexing])
    return scaled_matmul.load(matrix, indexing, expr.type)


def _size(expr: Expr, dim: Dim) -> Int:
    for read in expressions.loads([expr]):
        if dim in read.index:
            return tensors.size_of(read.source, read.index.index(dim))
    raise Opaque("an operand is computed from its own indices")


def _block_scale(factors: Sequence[Factor], matmul: ScaledMatmul) -> Load | None:
    """One f32 tensor for an operand's scales along K; the user's own, if it is one already."""
    if not factors:
        return None
    scale = _product(factors)
    if isinstance(scale, Load):
        return scale
    domain = _domain([scale])
    (source,) = evaluation.evaluate([(scale, domain)], domain, matmul.shape(domain))
    return scaled_matmul.load(source, domain)
