"""Finds an attention's pieces in `iree_linalg_ext.attention`, or in two sums and a softmax."""

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects.arith import CmpFPredicate

from compiler_plugin.dialects import attention
from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.expressions import (
    Accumulator,
    Apply,
    Expr,
    Load,
    Position,
    binary,
    is_op,
    literal_value,
)
from compiler_plugin.matching.contraction import loops_read, summand_of
from compiler_plugin.matching.digits import Digits, Loop
from compiler_plugin.matching.operands import unrounded
from compiler_plugin.matching.tracing import Generic, Opaque, Tracer
from compiler_plugin.spec.formats import FLOAT8

ATTENTION, SOFTMAX = "iree_linalg_ext.attention", "linalg.softmax"
#: The loop counters at which an op's result is traced, by their position among its loops.
Counters = dict[int, Digits]


@dataclass(frozen=True)
class Pieces:
    """An attention's expressions, whose loads are indexed by digits of loop counters."""

    #: The product of a query's element and a key's, which is summed over the loop `features`.
    term: Expr
    features: Loop
    #: The score, in terms of `attention.product()`, which stands for that sum.
    score: Expr
    #: An element of the values, which are summed over the loop `keys`.
    value: Expr
    keys: Loop


@dataclass
class _Tracer(Tracer):
    """Stops at tensors of FP8 codes, but looks through their views."""

    def accepts(self, expr: Expr, read: Load) -> bool:
        return isinstance(expr, Load) or str(read.type) not in FLOAT8

    def sum(
        self, generic: Generic, counters: Counters, loop: Loop | None = None
    ) -> tuple[Expr, Loop]:
        """The summand of a sum that starts from zero and has one loop, and that loop."""
        summed = [
            position for position in range(len(generic.extents())) if position not in counters
        ]
        if len(summed) != 1 or len(generic.op.results) != 1:
            raise Opaque("it is no sum over one loop")
        loop = loop or generic.loop(summed[0])
        counters, output = {**counters, summed[0]: loop.digits}, generic.input_count
        running = Accumulator(ops.element_of(generic.op.result.type))
        (update,) = self.body(generic, counters, lambda n: running if n == output else None)
        initial = self.element(generic.op.operands[output], generic.index(output, counters))
        summand = summand_of(update, running)
        if summand is None or literal_value(initial) != 0:
            raise Opaque("it is no sum from zero")
        return summand, loop

    def sum_behind(self, read: Expr, loop: Loop | None = None) -> tuple[Expr, Loop]:
        """The same for the sum that a load reads."""
        generic = Generic.of(ops.producer(read.source)) if isinstance(read, Load) else None
        if not (generic and isinstance(read, Load)) or generic.is_elementwise:
            raise Opaque("it is no sum")
        return self.sum(generic, generic.counters(generic.input_count, read.index), loop)


def pieces(op: ir.Operation, counters: Counters) -> Pieces:
    """Trace an attention, or the sum of its values. `Opaque` says that the op is neither."""
    return (_of_op if op.name == ATTENTION else _written_out)(Generic(op), counters, _Tracer())


def _of_op(nest: Generic, counters: Counters, tracer: _Tracer) -> Pieces:
    inner = [position for position in range(len(nest.extents())) if position not in counters]
    loops = {position: nest.loop(position) for position in inner}
    counters = counters | {position: loop.digits for position, loop in loops.items()}
    *inputs, _ = nest.op.operands
    query, key, value, scale, *masks = (
        tracer.element(operand, nest.index(number, counters))
        for number, operand in enumerate(inputs)
    )
    of_values = [loop for loop in loops.values() if loop in loops_read(value)]
    others = [loop for loop in loops.values() if loop not in of_values]
    if not len(of_values) == len(others) == 1:
        raise Opaque("its keys or its features span several loops")
    scaled = binary("arith.mulf", attention.product(), expressions.resize(scale, "f32"))
    score = _region(ops.body(nest.op), scaled, counters, tracer)
    for mask in masks:
        if str(mask.type) == "i1":
            score = expressions.select(mask, score, expressions.literal(-float("inf"), score.type))
        elif isinstance(mask.type, ir.FloatType):
            score = binary("arith.addf", score, expressions.resize(mask, str(score.type)))
        else:
            raise Opaque("its mask is neither i1 nor a float")
    term = binary("arith.mulf", *(expressions.resize(side, "f32") for side in (query, key)))
    return Pieces(term, others[0], score, value, of_values[0])


def _region(block: ir.Block, score: Expr, counters: Counters, tracer: _Tracer) -> Expr:
    """What the region of an `iree_linalg_ext.attention` makes of a score."""
    (argument,), (*inner, terminator) = block.arguments, ops.children(block)
    known = {argument: expressions.resize(score, str(argument.type))}

    def expression(value: ir.Value) -> Expr:
        return known.get(value) or tracer.element(value, ())

    for op in inner:
        if op.name == "iree_linalg_ext.index":
            known[op.result] = Position(op.result.type, counters[op.attributes["dim"].value])
        elif Apply.accepts(op):
            known[op.result] = Apply.of(op, map(expression, op.operands))
        else:
            raise Opaque(f"its region uses {op.name}")
    return expression(terminator.operands[0])


def _written_out(generic: Generic, counters: Counters, tracer: _Tracer) -> Pieces:
    summand, keys = tracer.sum(generic, counters)
    sides = unrounded(summand).operands if is_op(unrounded(summand), "arith.mulf") else ()
    if sum(map(bool, map(fp8_loads, sides))) != 1:
        raise Opaque("it does not weigh FP8 values")
    weight, value = sorted(sides, key=lambda side: bool(fp8_loads(side)))
    score = _score_of(unrounded(weight), keys, tracer)
    products = [
        (read, *found) for read in expressions.loads([score]) if (found := _product(read, tracer))
    ]
    if len(products) != 1:
        raise Opaque("its scores are not one product of FP8 queries and keys")
    ((read, term, features),) = products
    product = expressions.resize(attention.product(), str(read.type))
    return Pieces(term, features, expressions.substitute([score], {read: product})[0], value, keys)


def fp8_loads(expr: Expr) -> list[Load]:
    return [read for read in expressions.loads([expr]) if str(read.type) in FLOAT8]


def _product(read: Load, tracer: _Tracer) -> tuple[Expr, Loop] | None:
    try:
        term, features = tracer.sum_behind(read)
    except Opaque:
        return None
    return (term, features) if len(fp8_loads(term)) == 2 else None


def _score_of(weight: Expr, keys: Loop, tracer: _Tracer) -> Expr:
    """The score whose softmax along `keys` is `weight`."""
    if isinstance(weight, Load) and (op := ops.producer(weight.source, SOFTMAX)):
        along, index = op.attributes["dimension"].value, weight.index
        if index[along] == keys.digits:
            return tracer.element(op.operands[0], index)
    if not is_op(weight, "arith.divf") or not is_op(unrounded(weight.operands[0]), "math.exp"):
        raise Opaque("its weights are no softmax")
    power, (total, floor) = unrounded(weight.operands[0]), _without_floor(weight.operands[1])
    if unrounded(tracer.sum_behind(total, keys)[0]) is not power:
        raise Opaque("its weights are not divided by their sum")
    score = unrounded(power.operands[0])
    is_shifted = is_op(score, "arith.subf") and keys not in loops_read(score.operands[1])
    # Subtracting a value for each row changes no softmax. A floor of up to 1 on the sum is harmless
    # only if that value is the maximum: the sum is then at least 1, or 0 if the row is all masked.
    if floor and not (floor <= 1 and is_shifted and _takes_off_maximum(score, keys, tracer)):
        raise Opaque("the sum of its weights is clamped")
    return score.operands[0] if is_shifted else score


def _without_floor(expr: Expr) -> tuple[Expr, float | None]:
    """`x` and `floor`, if `expr` is the larger of them, and otherwise `expr` alone."""
    expr = unrounded(expr)
    pair: Sequence[Expr] = expr.operands if is_op(expr, "arith.maximumf", "arith.maxnumf") else ()
    if is_op(expr, "arith.select") and isinstance(test := expr.operands[0], Apply):
        is_less = test.name == "arith.cmpf" and test.attributes["predicate"].value in _LESS
        values = [literal_value(operand) for operand in (test.operands[-1], expr.operands[1])]
        if is_less and test.operands[0] == expr.operands[2] and values[0] == values[1]:
            pair = test.operands
    floor = literal_value(pair[1]) if pair else None
    return (expr, None) if floor is None else (unrounded(pair[0]), floor)


_LESS = (CmpFPredicate.OLT, CmpFPredicate.ULT)


def _takes_off_maximum(difference: Expr, keys: Loop, tracer: _Tracer) -> bool:
    score, shift = difference.operands
    read, floor = _without_floor(shift)
    generic = Generic.of(ops.producer(read.source)) if isinstance(read, Load) else None
    if not (generic and isinstance(read, Load)) or (floor or -1e38) > -1e30:
        return False
    output = generic.input_count + read.source.result_number
    counters = dict.fromkeys(range(len(generic.extents())), keys.digits)
    running = Accumulator(read.type)
    updates = tracer.body(
        generic, counters | generic.counters(output, read.index), {output: running}.get
    )
    update = updates[read.source.result_number]
    return is_op(update, "arith.maximumf", "arith.maxnumf") and {*update.operands} == {
        score,
        running,
    }
