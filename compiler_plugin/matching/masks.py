"""Reads the range of keys that a query sees out of the masks in its score."""

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler.dialects.arith import CmpIPredicate

from compiler_plugin.dialects import attention
from compiler_plugin.dialects.attention import steps_along
from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.expressions import Apply, Expr, Load, Position, binary, is_op, literal_value

#: A score this low counts as masked. Frameworks use the least finite number for minus infinity.
_MASKED = -1e30
_CASTS = "arith.index_cast", "arith.index_castui", "arith.extsi"
#: For each order, by its predicate's last two letters: whether it says that the right side is the
#: larger, and by how much at least.
_ORDERS = {"lt": (True, 1), "le": (True, 0), "gt": (False, 1), "ge": (False, 0)}

#: A condition, and the value that it must have for a key to be seen.
Condition = tuple[Expr, bool]


def split(score: Expr) -> tuple[tuple[Expr, Expr], Expr]:
    """The first key that a query sees and the end of them, and the score without those masks."""
    (first, end), (score, conditions) = attention.all_keys(), _peeled(score)
    for condition, wanted in (part for whole in conditions for part in _conjuncts(*whole)):
        slack = _slack(condition, wanted)
        if slack and (slack.n, slack.m) in ((1, 0), (1, -1)):
            first = binary("arith.maxsi", first, slack.times(-1).without_key())
        elif slack and (slack.n, slack.m) in ((-1, 0), (-1, 1)):
            end = binary("arith.minsi", end, binary("arith.addi", slack.without_key(), _integer(1)))
        else:
            arms = score, expressions.literal(-float("inf"), score.type)
            score = expressions.select(condition, *arms[:: 1 if wanted else -1])
    return (first, end), score


def _is_masked(expr: Expr) -> bool:
    return (literal_value(expr) or 0) <= _MASKED


def _peeled(score: Expr) -> tuple[Expr, list[Condition]]:
    """A score without the masks that are applied to it last, and their conditions."""
    if is_op(score, "arith.select") and any(map(_is_masked, score.operands[1:])):
        condition, *arms = score.operands
        inner, conditions = _peeled(min(arms, key=_is_masked))
        return inner, [*conditions, (condition, _is_masked(arms[1]))]
    for kept, added in (score.operands, score.operands[::-1]) if is_op(score, "arith.addf") else ():
        bias, conditions = _peeled(added)
        if conditions and attention.product() not in expressions.nodes([bias]):
            inner, others = _peeled(kept)
            whole = inner if literal_value(bias) == 0 else binary("arith.addf", inner, bias)
            return whole, others + conditions
    return score, []


def _truth(expr: Expr) -> bool | None:
    value = literal_value(expr)
    return None if value is None else bool(value)


def _predicate(expr: Expr) -> str | None:
    """The predicate's name, if `expr` compares integers."""
    if isinstance(expr, Apply) and expr.name == "arith.cmpi":
        return str(CmpIPredicate(expr.attributes["predicate"].value).name)
    return None


def _conjuncts(condition: Expr, wanted: bool) -> Iterator[Condition]:
    operands = condition.operands
    if is_op(condition, "arith.andi" if wanted else "arith.ori"):
        parts = [(operand, wanted) for operand in operands]
    elif is_op(condition, "arith.xori") and _truth(operands[1]):
        parts = [(operands[0], not wanted)]
    elif is_op(condition, "arith.select") and _truth(operands[2]) == (not wanted):
        parts = [(operands[0], True), (operands[1], wanted)]
    elif wanted and _predicate(condition) == "slt" and is_op(operands[1], "arith.minsi"):
        ends = operands[1].operands
        parts = [(expressions.with_operands(condition, (operands[0], end)), True) for end in ends]
    else:
        yield from [(condition, wanted)] * (_truth(condition) != wanted)
        return
    for part in parts:
        yield from _conjuncts(*part)


def _integer(value: int) -> Expr:
    return expressions.literal(value, ops.type_named("i64"))


@dataclass(frozen=True)
class _Linear:
    """`n * key + m * query + rest`, where `rest` is an i64 that varies with neither."""

    n: int
    m: int
    rest: Expr

    def plus(self, other: "_Linear") -> "_Linear":
        return _Linear(
            self.n + other.n, self.m + other.m, binary("arith.addi", self.rest, other.rest)
        )

    def times(self, factor: int) -> "_Linear":
        rest = binary("arith.muli", self.rest, _integer(factor))
        return _Linear(self.n * factor, self.m * factor, rest)

    def without_key(self) -> Expr:
        query = _in_i64(Position(ops.type_named("index"), "m"))
        return binary("arith.addi", query, self.rest) if self.m else self.rest


def _in_i64(expr: Expr) -> Expr:
    cast = "arith.index_cast" if str(expr.type) == "index" else "arith.extsi"
    return expr if str(expr.type) == "i64" else Apply(ops.type_named("i64"), cast, (expr,))


def _linear(expr: Expr) -> _Linear | None:
    if not any(steps_along(expr, axis) for axis in "mnq"):
        return _Linear(0, 0, _in_i64(expr))
    if isinstance(expr, Position):
        return {"n": _Linear(1, 0, _integer(0)), "m": _Linear(0, 1, _integer(0))}.get(expr.where)
    # Arithmetic in fewer than 32 bits may wrap at ordinary lengths.
    if getattr(expr.type, "width", 64) < 32 or not is_op(expr, *_CASTS, "arith.addi", "arith.subi"):
        return None
    if is_op(expr, *_CASTS):
        return _linear(*expr.operands)
    left, right = map(_linear, expr.operands)
    return left and right and left.plus(right.times(-1 if is_op(expr, "arith.subi") else 1))


def _slack(condition: Expr, wanted: bool) -> _Linear | None:
    """A value that is not negative just where a comparison is as wanted."""
    if not (name := _predicate(condition)):
        return None
    left, right = map(_linear, condition.operands)
    may_be_negative = any(
        is_op(node, "arith.subi") or isinstance(node, Load) or (literal_value(node) or 0) < 0
        for node in expressions.nodes(condition.operands)
    )
    if not (left and right and name[1:] in _ORDERS) or (name[0] == "u" and may_be_negative):
        return None
    is_right_larger, gap = _ORDERS[name[1:]]
    larger, smaller = (right, left) if is_right_larger == wanted else (left, right)
    return larger.plus(smaller.times(-1)).plus(
        _Linear(0, 0, _integer(-(gap if wanted else 1 - gap)))
    )
