"""Recognises a scaled matmul in a reduction, however it is spelled.

The summand is traced back to the tensors that it reads and split into factors. Two of them are FP8
operands; the rest are scales, sorted by what they vary with.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from iree.compiler import ir

from compiler_plugin.formats import FLOAT8
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Accumulator, Expr, Load, Position, is_op
from compiler_plugin.matching import digits
from compiler_plugin.matching.digits import Axes, Digits, Index, Loop
from compiler_plugin.matching.tracing import Generic, Opaque, Tracer

_WIDE_FLOATS = ("f16", "bf16", "f32")


@dataclass(frozen=True, eq=False)
class _Sum(Expr):
    """An inner reduction, over loops that nothing outside it uses."""

    summand: Expr

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.summand,)


@dataclass(frozen=True)
class Factor:
    expr: Expr
    divides: bool = False


@dataclass(frozen=True)
class Contraction:
    """`initial + sum over K of lhs * rhs * scales`, stored at `result_index`."""

    axes: Axes
    lhs: Expr
    rhs: Expr
    scales: tuple[Factor, ...]
    initial: Expr
    result_index: Index


def loops_read(expr: Expr) -> list[Loop]:
    """The loops that `expr` varies with, in the order in which its tensors lay them out."""
    found: list[Digits] = []
    for node in expressions.nodes([expr]):
        if isinstance(node, Load):
            found += node.index
        elif isinstance(node, Position):
            found.append(node.where)
    return list(dict.fromkeys(digit.loop for entry in found for digit in entry))


def _is_fp8(expr: Expr) -> bool:
    return str(expr.type) in FLOAT8


def _mentions_fp8(expr: Expr) -> bool:
    return any(map(_is_fp8, expressions.nodes([expr])))


def _unrounded(expr: Expr) -> Expr:
    """`expr` without the casts among f16, bf16 and f32 that are applied to it last."""
    while is_op(expr, "arith.extf", "arith.truncf"):
        if not {str(expr.type), str(expr.operands[0].type)} <= set(_WIDE_FLOATS):
            break
        (expr,) = expr.operands
    return expr


def _only_moves_data(generic: Generic) -> bool:
    return {op.name for op in ops.children(ops.body(generic.op))} <= {
        "arith.bitcast",
        "linalg.yield",
    }


@dataclass
class _OperandTracer(Tracer):
    """Stops at FP8 tensors, and looks into inner sums."""

    #: Stop at the first FP8 tensor, even one that is a view of another.
    shallow: bool = False
    reduced: list[Loop] = field(default_factory=list)

    def accepts(self, expr: Expr) -> bool:
        return not (self.shallow and _is_fp8(expr))

    def through(self, generic: Generic, result: int, index: Index) -> Expr:
        if ops.element_name(generic.op.results[result]) in (*FLOAT8, "i8"):
            if not _only_moves_data(generic):
                raise Opaque("it quantises")
        elif not generic.is_elementwise:
            return self._partial_sum(generic, index)
        return super().through(generic, result, index)

    def _partial_sum(self, generic: Generic, index: Index) -> Expr:
        summand, initial, loops = self.reduction(generic, generic.counters(-1, index))
        if expressions.literal_value(initial) != 0 or sum(map(_is_operand, _factors(summand))) < 2:
            raise Opaque("it is not a partial sum of FP8 products")
        # A whole matmul that feeds this one is an op of its own: a partial sum shares a loop of K.
        shared = [set(loops_read(f.expr)) for f in _factors(summand) if _is_operand(f)]
        if not set(self.reduced).intersection(*shared):
            raise Opaque("it is a matmul of its own")
        self.reduced += loops
        return _Sum(summand.type, summand)

    def reduction(
        self, generic: Generic, counters: dict[int, Digits], outermost: bool = False
    ) -> tuple[Expr, Expr, list[Loop]]:
        """The summand and the initial value of a sum, and its new loops."""
        if len(generic.op.results) != 1:
            raise Opaque("it has several results")
        loops = {p: Loop(size) for p, size in enumerate(generic.extents()) if p not in counters}
        if outermost:
            self.reduced += loops.values()
        counters = counters | {position: loop.digits for position, loop in loops.items()}
        output = generic.input_count
        running = Accumulator(ops.element_of(generic.op.result.type))
        (update,) = self.body(generic, counters, lambda n: running if n == output else None)
        initial = self.element(generic.op.operands[output], generic.index(output, counters))
        summand = _summand(update, running)
        if summand is None:
            raise Opaque("it is not a sum in f32, f16 or bf16")
        return summand, initial, list(loops.values())


def _summand(update: Expr, running: Expr) -> Expr | None:
    """`x`, if `update` is `running + x`."""
    update = _unrounded(update)
    if str(running.type) not in _WIDE_FLOATS:
        return None
    if is_op(update, "math.fma"):
        terms = [expressions.binary("arith.mulf", *update.operands[:2]), update.operands[2]]
    else:
        terms = list(update.operands) if is_op(update, "arith.addf") else []
    others = [term for term in terms if _unrounded(term) != running]
    return others[0] if len(others) == 1 and running not in expressions.nodes(others) else None


def _is_operand(factor: Factor) -> bool:
    return _is_fp8(factor.expr) and not factor.divides


def _factors(product: Expr) -> list[Factor]:
    """Split a product. Parts that read no FP8 and no sum are split only by what they vary with."""
    factors: list[Factor] = []
    pending = [product]
    while pending:
        spelled = pending.pop()
        expr = _unrounded(spelled)
        if _is_fp8(expr):
            factors.append(Factor(expr))
        elif isinstance(expr, _Sum) or (is_op(expr, "arith.extf") and _is_fp8(expr.operands[0])):
            pending.append(expr.operands[0])
        elif is_op(expr, "arith.mulf") and (_mentions_fp8(expr) or _varies_unevenly(expr)):
            pending += reversed(expr.operands)
        elif is_op(expr, "arith.divf") and _mentions_fp8(expr.operands[0]):
            pending.append(expr.operands[0])
            factors.append(Factor(expr.operands[1], divides=True))
        elif is_op(expr, "arith.negf") and _mentions_fp8(expr):
            pending += [expressions.literal(-1.0, expr.type), *expr.operands]
        elif is_op(expr, "arith.subf") and expressions.literal_value(expr.operands[1]) == 0:
            pending.append(expr.operands[0])
        else:
            factors.append(Factor(spelled))
    return factors


def _varies_unevenly(product: Expr) -> bool:
    left, right = (set(loops_read(each)) for each in product.operands)
    return left != right


def _resolution(factor: Factor) -> int:
    """How many loops a factor follows step by step. Operands follow more than FP8 scales do."""
    read = [digits.flatten(each.index) for each in expressions.loads([factor.expr])]
    return len({digit.loop for entry in read for digit in entry if digit.step == 1})


def reads_fp8(generic: Generic) -> bool:
    """Whether an input is FP8, or is computed from FP8 element by element."""
    tracer = Tracer()
    for operand in generic.op.operands[: generic.input_count]:
        index = tuple(Loop(size).digits for size in tensors.static_shape(operand))
        if _mentions_fp8(tracer.element(operand, index)):
            return True
    return False


def match(generic: Generic, shallow: bool) -> Contraction:
    """Read a reduction as a contraction, or raise `Opaque` with the reason that it is not one."""
    extents = generic.extents()
    positions = [e.position for e in generic.maps[-1].results if isinstance(e, ir.AffineDimExpr)]
    counters = {position: Loop(extents[position]).digits for position in positions}
    result_index = generic.index(-1, counters)
    parallel = [digit.loop for digit in digits.flatten(result_index)]
    tracer = _OperandTracer(shallow)
    summand, initial, _ = tracer.reduction(generic, counters, outermost=True)

    factors = _factors(summand)
    finest = sorted(filter(_is_operand, factors), key=_resolution, reverse=True)[:2]
    if len(finest) < 2:
        raise Opaque("it does not multiply two FP8 operands")
    lhs, rhs = sorted(finest, key=factors.index)
    for operand in finest:
        factors.remove(operand)
    if any(
        isinstance(node, _Sum) for node in expressions.nodes([initial, *(f.expr for f in factors)])
    ):
        raise Opaque("a partial sum is not simply scaled")

    left, right = loops_read(lhs.expr), loops_read(rhs.expr)
    if any(loop in left and loop in right for loop in parallel):
        raise Opaque("it has batch dimensions")
    reduced = [loop for loop in tracer.reduced if loop.digits]
    if not {*parallel} <= {*left, *right} or not {*reduced} <= {*left} & {*right}:
        raise Opaque("an operand is broadcast along one of its loops")
    loops = {
        "m": tuple(loop for loop in parallel if loop in left),
        "n": tuple(loop for loop in parallel if loop in right),
        "k": tuple(loop for loop in left if loop in reduced),
    }
    return Contraction(Axes(loops), lhs.expr, rhs.expr, tuple(factors), initial, result_index)
