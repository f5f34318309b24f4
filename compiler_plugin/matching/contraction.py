"""Recognises a scaled matmul in a reduction, however it is spelled.

The summand is traced back to the tensors that it reads and split into factors. Two of them are
operands, at least one quantised; the rest are scales, sorted by what they vary with.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from iree.compiler import ir
from iree.compiler.dialects import arith

from compiler_plugin.dialects.scaling import Factor
from compiler_plugin.ir import constants, expressions, ops, tensors
from compiler_plugin.ir.expressions import (
    Accumulator,
    Apply,
    Expr,
    Load,
    Position,
    is_op,
    literal_value,
)
from compiler_plugin.matching import digits, fields
from compiler_plugin.matching.digits import Axes, Digits, Index, Loop
from compiler_plugin.matching.operands import (
    HALVES,
    WIDE_FLOATS,
    Coded,
    Reader,
    is_narrow,
    mentions_narrow,
    unrounded,
)
from compiler_plugin.matching.tracing import Generic, Opaque, Tracer, any_element
from compiler_plugin.spec.formats import MINIFLOATS

#: The ops that a generic which gives codes may use, and still only be unpacking another tensor.
_UNPACKING_OPS = {*fields.OPS, "linalg.index", "linalg.yield", "tensor.extract"}
_E2M1_VALUES = [sign * MINIFLOATS["f4E2M1FN"].magnitude(c) for sign in (1, -1) for c in range(8)]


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
class Contraction:
    """`initial + sum over K of lhs * (rhs * scales + offset)`, stored at `result_index`."""

    axes: Axes
    lhs: Coded
    rhs: Coded
    scales: tuple[Factor, ...]
    initial: Expr
    result_index: Index
    #: If `rhs` is `codes * scale + offset`: the offset, and the scales that apply to it too.
    offset: tuple[Factor, ...] = ()


def loops_read(expr: Expr) -> list[Loop]:
    """The loops that `expr` varies with, in the order in which its tensors lay them out."""
    return list(_steps(expr))


def _steps(expr: Expr) -> dict[Loop, int]:
    """For each loop that `expr` varies with, the fewest steps after which it may change."""
    found: list[Digits] = []
    for node in expressions.nodes([expr]):
        if isinstance(node, Load):
            found += node.index
        elif isinstance(node, Position):
            found.append(node.where)
    steps: dict[Loop, int] = {}
    for digit in (digit for entry in found for digit in entry):
        steps[digit.loop] = min(digit.step, steps.get(digit.loop, digit.step))
    return steps


def _followed(expr: Expr) -> set[Loop]:
    """The loops that an expression's tensors follow step by step, and not in blocks."""
    read = [digits.flatten(load.index) for load in expressions.loads([expr])]
    return {digit.loop for entry in read for digit in entry if digit.step == 1}


@dataclass(frozen=True)
class Depth:
    """How far back to look for the operands."""

    #: Whether to stop at the first tensor that could be an operand, even if it is a view of
    #: another.
    shallow: bool = False
    #: A tensor to take as it is, even if it is dequantised.
    stop_at: ir.Value | None = None


@dataclass
class _OperandTracer(Tracer):
    """Traces a matmul's summand.

    It stops at quantised tensors and at 16-bit activations, and looks into inner sums.
    """

    depth: Depth = field(default_factory=Depth)
    reduced: list[Loop] = field(default_factory=list)
    #: The reductions that have proved not to be partial sums.
    whole_sums: set[ir.Operation] = field(default_factory=set)

    def accepts(self, expr: Expr, read: Load) -> bool:
        is_activation = str(expr.type) in HALVES and not mentions_narrow(expr)
        is_broadcast = not expressions.loads([expr]) or not _followed(read) <= _followed(expr)
        if is_broadcast or not (is_activation or is_narrow(expr.type)):
            return True
        return not self.depth.shallow and (isinstance(expr, Load) or not is_activation)

    def through(self, generic: Generic, result: int, index: Index) -> Expr:
        if is_narrow(ops.element_of(generic.op.results[result].type)):
            if not {op.name for op in ops.children(ops.body(generic.op))} <= _UNPACKING_OPS:
                raise Opaque("it quantises")
        elif not generic.is_elementwise:
            # Tracing every sum that a model's layers pass through would take exponential time.
            varies_along_k = any(digit.loop in self.reduced for digit in digits.flatten(index))
            if not varies_along_k or generic.op in self.whole_sums:
                raise Opaque("it is not a partial sum")
            self.whole_sums.add(generic.op)
            partial = self._partial_sum(generic, index)
            self.whole_sums.remove(generic.op)
            return partial
        return super().through(generic, result, index)

    def _look_behind(self, op: ir.Operation, value: ir.Value, index: Index) -> Expr | None:
        if self.depth.stop_at is not None and value == self.depth.stop_at:
            return None
        if op.name == "tensor.concat":
            return self._interleaved(op, index)
        return super()._look_behind(op, value, index)

    def _gather(self, source: ir.Value, positions: Sequence[Expr]) -> Expr:
        """Read a look-up in a table of E2M1's values as a cast, for frameworks that have none."""
        op, element = ops.producer(source, "arith.constant"), ops.element_name(source)
        is_table = tensors.static_shape(source) == [len(_E2M1_VALUES)] and element in WIDE_FLOATS
        if not (op and is_table and constants.floats(op.attributes["value"]) == _E2M1_VALUES):
            return super()._gather(source, positions)
        code = Apply(ops.type_named("i4"), "arith.index_castui", tuple(positions))
        value = Apply(ops.type_named("f4E2M1FN"), "arith.bitcast", (code,))
        return expressions.resize(value, element)

    def _interleaved(self, op: ir.Operation, index: Index) -> Expr | None:
        """Trace nibbles that were taken apart, and stacked along a dimension of their own."""
        along = op.attributes["dim"].value
        if any(tensors.static_shape(operand)[along] != 1 for operand in op.operands):
            return None
        inner = (*index[:along], (), *index[along + 1 :])
        chosen, *rest = parts = [self.element(operand, inner) for operand in op.operands]
        if len(expressions.loads(parts)) != 1:
            return None
        place = Position(ops.type_named("index"), index[along])
        for number, part in enumerate(rest, start=1):
            here = expressions.literal(number, place.type)
            is_here = expressions.compare(arith.CmpIPredicate.eq, place, here)
            chosen = expressions.select(is_here, part, chosen)
        return chosen

    def _partial_sum(self, generic: Generic, index: Index) -> Expr:
        summand, initial, loops = self.reduction(generic, generic.counters(-1, index))
        if literal_value(initial) != 0:
            raise Opaque("it is not a partial sum")
        operands = self.operands(_factors(summand), [*self.reduced, *loops])
        # A whole matmul that feeds this one is an op of its own: a partial sum shares a loop of K.
        shared = [set(loops_read(coded.expr)) for coded in operands.values()]
        if not set(self.reduced).intersection(*shared):
            raise Opaque("it is a matmul of its own")
        self.reduced += loops
        return _Sum(summand.type, summand)

    def operands(self, factors: Sequence[Factor], reduced: Sequence[Loop]) -> dict[int, Coded]:
        """The two factors that are operands, by their number. They follow K as no scale does."""
        reader = Reader(self.holders)
        found = {
            number: coded
            for number, factor in enumerate(factors)
            if not factor.divides and (coded := reader.operand(factor.expr))
        }

        def resolution(number: int) -> tuple[int, bool, int]:
            followed = _followed(found[number].expr)
            return len(followed.intersection(reduced)), found[number].is_narrow, len(followed)

        finest = sorted(sorted(found, key=resolution, reverse=True)[:2])
        if len(finest) < 2 or not any(found[number].is_narrow for number in finest):
            raise Opaque("it does not multiply a quantised operand by another, or by f16 or bf16")
        return {number: found[number] for number in finest}

    def reduction(
        self, generic: Generic, counters: dict[int, Digits], outermost: bool = False
    ) -> tuple[Expr, Expr, list[Loop]]:
        """The summand and the initial value of a sum, and its new loops."""
        if len(generic.op.results) != 1:
            raise Opaque("it has several results")
        if not ops.walk(generic.op, "arith.addf", "arith.addi", "arith.subf", "math.fma"):
            raise Opaque("it is not a sum in f32, f16, bf16 or i32")
        loops = {p: generic.loop(p) for p in range(len(generic.extents())) if p not in counters}
        if outermost:
            self.reduced += loops.values()
        counters = counters | {position: loop.digits for position, loop in loops.items()}
        output = generic.input_count
        running = Accumulator(ops.element_of(generic.op.result.type))
        (update,) = self.body(generic, counters, lambda n: running if n == output else None)
        initial = self.element(generic.op.operands[output], generic.index(output, counters))
        summand = summand_of(update, running)
        if summand is None:
            raise Opaque("it is not a sum in f32, f16, bf16 or i32")
        return summand, initial, list(loops.values())


def summand_of(update: Expr, running: Expr) -> Expr | None:
    """`x`, if `update` is `running + x` or `running - -x`."""
    update = unrounded(update)
    if str(running.type) not in (*WIDE_FLOATS, "i32"):
        return None
    if is_op(update, "math.fma"):
        terms = [expressions.binary("arith.mulf", *update.operands[:2]), update.operands[2]]
    elif is_op(update, "arith.subf"):
        terms = [update.operands[0], Apply(update.type, "arith.negf", update.operands[1:])]
    else:
        terms = list(update.operands) if is_op(update, "arith.addf", "arith.addi") else []
    others = [term for term in terms if unrounded(term) != running]
    return others[0] if len(others) == 1 and running not in expressions.nodes(others) else None


def _factors(product: Expr) -> list[Factor]:
    """Split a product into factors.

    Parts that read nothing quantised are split only by what they vary with.
    """
    factors: list[Factor] = []
    pending = [product]
    while pending:
        spelled = pending.pop()
        expr = unrounded(spelled)
        is_float_sum = is_op(expr, "arith.sitofp") and isinstance(expr.operands[0], _Sum)
        if is_narrow(expr.type):
            factors.append(Factor(expr))
        elif isinstance(expr, _Sum) or is_float_sum:
            pending.append(expr.operands[0])
        elif is_op(expr, "arith.mulf", "arith.muli") and (
            mentions_narrow(expr) or _varies_unevenly(expr)
        ):
            pending += reversed(expr.operands)
        elif is_op(expr, "arith.divf") and mentions_narrow(expr.operands[0]):
            pending.append(expr.operands[0])
            factors.append(Factor(expr.operands[1], divides=True))
        elif is_op(expr, "arith.negf") and mentions_narrow(expr):
            pending += [expressions.literal(-1.0, expr.type), *expr.operands]
        elif is_op(expr, "arith.subf", "arith.subi") and literal_value(expr.operands[1]) == 0:
            pending.append(expr.operands[0])
        else:
            factors.append(Factor(spelled))
    return factors


def _without_offset(factors: list[Factor]) -> tuple[list[Factor], Expr | None, list[Factor]]:
    """Take apart the factor that is `codes * scale + offset`, if there is one.

    This gives the factors of its first term, its offset, and the other factors.
    """
    for factor in factors:
        expr = unrounded(factor.expr)
        if factor.divides or not is_op(expr, "arith.addf", "arith.subf"):
            continue
        first, second = expr.operands
        readings = [(first, second), (second, first)]
        if is_op(expr, "arith.subf"):
            readings = [(first, Apply(second.type, "arith.negf", (second,)))]
        for scaled, offset in readings:
            is_product = is_op(unrounded(scaled), "arith.mulf", "arith.divf")
            if is_product and mentions_narrow(scaled) and _is_coarser(offset, scaled):
                others = [other for other in factors if other is not factor]
                return _factors(scaled), offset, others
    return [], None, factors


def _is_coarser(first: Expr, second: Expr) -> bool:
    """Whether `first` is constant over larger blocks than `second` is."""
    coarse, fine = _steps(first), _steps(second)
    return coarse != fine and all(step >= fine.get(loop, math.inf) for loop, step in coarse.items())


def _varies_unevenly(product: Expr) -> bool:
    left, right = (set(loops_read(operand)) for operand in product.operands)
    return left != right


def is_quantised(generic: Generic) -> bool:
    """Whether an input is quantised, or is computed from such a tensor element by element."""
    inputs = generic.op.operands[: generic.input_count]
    return any(mentions_narrow(any_element(operand)) for operand in inputs)


def unpacks(generic: Generic) -> bool:
    """Whether a generic only takes bits out of integers."""
    names = {op.name for op in ops.children(ops.body(generic.op))}
    return names <= _UNPACKING_OPS and bool(names & {"arith.shrui", "arith.shrsi", "arith.andi"})


def depths(generic: Generic) -> list[Depth]:
    """The depths at which to try a match, starting with the one that leaves least to compute."""
    inputs = generic.op.operands[: generic.input_count]
    halves = [Depth(stop_at=operand) for operand in inputs if ops.element_name(operand) in HALVES]
    return [Depth(), Depth(shallow=True), *halves]


def match(generic: Generic, depth: Depth) -> list[Contraction]:
    """The ways to read a reduction as a contraction. With none, `Opaque` gives the reason."""
    positions = [e.position for e in generic.maps[-1].results if isinstance(e, ir.AffineDimExpr)]
    counters = {position: generic.loop(position).digits for position in positions}
    result_index = generic.index(-1, counters)
    parallel = [digit.loop for digit in digits.flatten(result_index)]
    tracer = _OperandTracer(depth)
    summand, initial, _ = tracer.reduction(generic, counters, outermost=True)

    inner, addend, outer = _without_offset(_factors(summand))
    factors, offset = outer + inner, tuple[Factor, ...]()
    operands = tracer.operands(factors, tracer.reduced)
    lhs, rhs = operands.values()
    if addend:
        if sum(number < len(outer) for number in operands) != 1:
            raise Opaque("an offset is added to what is not one operand")
        shared_scales = (factor for number, factor in enumerate(outer) if number not in operands)
        offset = Factor(addend), *shared_scales
    factors = [factor for number, factor in enumerate(factors) if number not in operands]
    if any(not isinstance(factor.expr.type, ir.FloatType) for factor in factors):
        raise Opaque("it multiplies more than two integers")
    rest = [
        initial,
        *(part.expr for part in (*factors, *offset, lhs, rhs, lhs.zero, rhs.zero) if part),
    ]
    if any(isinstance(node, _Sum) for node in expressions.nodes(rest)):
        raise Opaque("a partial sum is not simply scaled")

    left, right = loops_read(lhs.expr), loops_read(rhs.expr)
    shared = [loop for loop in parallel if loop in left and loop in right]
    if shared and shared == parallel:
        raise Opaque("it is a batch of dot products")
    reduced = [loop for loop in tracer.reduced if loop.digits]
    if not {*parallel} <= {*left, *right} or not {*reduced} <= {*left} & {*right}:
        raise Opaque("an operand is broadcast along one of its loops")

    def with_batch(count: int) -> Contraction:
        loops = {
            "g": tuple(parallel[:count]),
            "m": tuple(loop for loop in parallel[count:] if loop in left),
            "n": tuple(loop for loop in parallel[count:] if loop in right),
            "k": tuple(loop for loop in left if loop in reduced),
        }
        return Contraction(Axes(loops), lhs, rhs, tuple(factors), initial, result_index, offset)

    if parallel[: len(shared)] != shared:
        raise Opaque("the batch dimensions of its result do not come first")
    # A loop that only one operand follows is best folded into its rows, if the layouts allow.
    return [with_batch(len(shared)), *map(with_batch, range(len(shared) + 1, len(parallel) - 1))]
