"""Finds the code that shifts, masks and casts take out of a stored integer.

The expression is evaluated on symbolic bits, once for each place in the word, so it does not
matter how it is spelled.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import arith

from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Apply, Expr, Load, Position, is_op
from compiler_plugin.matching import digits
from compiler_plugin.matching.digits import Digit, Digits, Index
from compiler_plugin.rounding import ceil_div

#: Symbolic bits, lowest first. Each is 0, 1, or `_STORED + i` for bit i of the stored word.
Bits = tuple[int, ...]
_STORED = 2
_INDEX_WIDTH = 64

_SIGN_EXTENSIONS = ("arith.extsi", "arith.index_cast")
_CASTS = (*_SIGN_EXTENSIONS, "arith.extui", "arith.index_castui", "arith.trunci", "arith.bitcast")
_ON_CONSTANTS: dict[str, Callable[[int, int], int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.xori": operator.xor,
}
_SHIFTS = ("arith.shli", "arith.shrui", "arith.shrsi", "arith.divui", "arith.remui")
_LOGIC = ("arith.andi", "arith.ori", "arith.cmpi", "arith.select")

#: All the ops that unpacking a code may use.
OPS = frozenset(
    {*_CASTS, *_ON_CONSTANTS, *_SHIFTS, *_LOGIC, "arith.divsi", "arith.remsi", "arith.constant"}
)


class _NotAField(Exception):
    pass


@dataclass(frozen=True)
class Field:
    """A code that is a bit field of a stored integer."""

    #: The load of the stored word. Its index counts codes, where several share a word.
    word: Load
    width: int
    #: Whether the code is sign-extended to the width of the expression.
    is_signed: bool


def find(expr: Expr, is_signed: bool) -> Field | None:
    """The code whose value `expr` has, when that is read with or without a sign."""
    words = [read for read in expressions.loads([expr]) if _table(read) is None]
    if len(words) != 1 or not isinstance(words[0].type, ir.IntegerType):
        return None
    (word,) = words
    try:
        places = _places(expr, word)
        if len(places) > 1:
            return None
        place = next(iter(places), None)
        count = place.extent if place else 1
        if not count or word.type.width % count:
            return None
        found = [_evaluate(expr, word, at, {}) for at in range(count)]
    except _NotAField:
        return None
    width = min(word.type.width // count, len(found[0]))
    if place and (width * count != word.type.width or not word.index):
        return None
    for extends_sign in (False, True):
        codes = (_stored(at * width, width) for at in range(count))
        if all(
            _resized(bits, _INDEX_WIDTH, is_signed) == _resized(code, _INDEX_WIDTH, extends_sign)
            for bits, code in zip(found, codes, strict=True)
        ):
            index = _with_place(word, place) if place else word.index
            return None if index is None else Field(replace(word, index=index), width, extends_sign)
    return None


def _with_place(word: Load, place: Digit) -> Index | None:
    """The word's index, with the place in it as one more digit."""
    used = [dimension for dimension, entry in enumerate(word.index) if entry]
    last = word.index[used[-1]][-1] if used else None
    if last is None or last.loop is not place.loop:
        return (*word.index[:-1], (*word.index[-1], place))
    entry = digits.flatten([word.index[used[-1]], (place,)])
    if last.is_leading and entry[-1].step == place.step and word.type.width == 8:
        # The last byte may be half full.
        whole = place.loop.extent
        entry = (*entry[:-1], replace(entry[-1], extent=whole and ceil_div(whole, place.step)))
    return (*word.index[: used[-1]], entry, *word.index[used[-1] + 1 :])


def _table(read: Load) -> list[int] | None:
    """The values of a short constant that is indexed by one digit, such as a list of shifts."""
    op = ops.producer(read.source, "arith.constant")
    shape = tensors.static_shape(read.source)
    if op is None or len(digits.flatten(read.index)) != 1 or max(filter(None, shape)) > 8:
        return None
    values = op.attributes["value"]
    return list(values) if isinstance(values, ir.DenseIntElementsAttr) else None


def _counter(expr: Expr) -> Digits | None:
    """The digits that an expression of a loop counter alone spells."""
    if isinstance(expr, Position):
        return tuple(expr.where)
    if not isinstance(expr, Apply) or not expr.operands:
        return None
    inner = _counter(expr.operands[0])
    if inner is None or is_op(expr, "arith.index_cast", "arith.index_castui"):
        return inner if _width(expr) >= 32 else None
    by = int(expressions.literal_value(expr.operands[-1]) or 0)
    if by > 0 and is_op(expr, "arith.divui", "arith.divsi", "arith.shrui", "arith.shrsi"):
        return digits.divide(inner, 1 << by if "shr" in expr.name else by, None)
    if by > 0 and is_op(expr, "arith.remui", "arith.remsi"):
        return digits.remainder(inner, by)
    if by > 0 and is_op(expr, "arith.andi") and by & by + 1 == 0:
        return digits.remainder(inner, by + 1)
    return None


def _places(expr: Expr, word: Load) -> set[Digit]:
    """The digits that `expr` varies with, other than through `word`."""
    found: set[Digit] = set()
    pending, seen = [expr], {word}
    while pending:
        node = pending.pop()
        if (counter := _counter(node)) is not None:
            found.update(counter)
        elif isinstance(node, Load) and node != word:
            found.update(digits.flatten(node.index))
        else:
            pending += [operand for operand in node.operands if operand not in seen]
            seen.update(node.operands)  # type: ignore[arg-type]
    return found


def _width(expr: Expr) -> int:
    return getattr(expr.type, "width", _INDEX_WIDTH)


def _stored(first: int, count: int) -> Bits:
    return tuple(range(_STORED + first, _STORED + first + count))


def _constant(value: int, width: int) -> Bits:
    return tuple(value >> bit & 1 for bit in range(width))


def _value(bits: Bits) -> int:
    if max(bits) >= _STORED:
        raise _NotAField
    return sum(bit << position for position, bit in enumerate(bits))


def _resized(bits: Bits, width: int, is_signed: bool) -> Bits:
    return (*bits, *[bits[-1] if is_signed else 0] * width)[:width]


def _evaluate(expr: Expr, word: Load, place: int, known: dict[Expr, Bits]) -> Bits:
    if expr not in known:
        width = _width(expr)
        if expr == word:
            bits = _stored(0, width)
        elif (counter := _counter(expr)) is not None:
            bits = _constant(place if counter else 0, width)
        elif isinstance(expr, Load):
            bits = _constant((_table(expr) or [])[place], width)
        elif not isinstance(expr, Apply) or isinstance(expr.type, ir.FloatType):
            raise _NotAField
        elif expr.name == "arith.select":
            condition = _value(_evaluate(expr.operands[0], word, place, known))
            bits = _evaluate(expr.operands[1 if condition else 2], word, place, known)
        else:
            bits = _apply(
                expr, [_evaluate(operand, word, place, known) for operand in expr.operands]
            )
        known[expr] = bits
    return known[expr]


def _apply(op: Apply, operands: list[Bits]) -> Bits:
    name, width = op.name, _width(op)
    if name == "arith.constant":
        return _constant(int(op.attributes["value"].value), width)
    if name in _CASTS:
        return _resized(operands[0], width, name in _SIGN_EXTENSIONS)
    if name in _ON_CONSTANTS:
        return _constant(_ON_CONSTANTS[name](*map(_value, operands)), width)
    is_less = name == "arith.cmpi" and op.attributes["predicate"].value == arith.CmpIPredicate.slt
    if is_less and _value(operands[1]) == 0:
        return operands[0][-1:]
    if name == "arith.cmpi" and op.attributes["predicate"].value <= arith.CmpIPredicate.ne:
        return (int(_value(operands[0]) == _value(operands[1])) ^ op.attributes["predicate"].value,)
    if name in ("arith.andi", "arith.ori"):
        neutral = int(name == "arith.andi")
        return tuple(_combined(a, b, neutral) for a, b in zip(*operands, strict=True))
    if name not in _SHIFTS:
        raise _NotAField
    bits, by = operands[0], _value(operands[1])
    if name in ("arith.divui", "arith.remui"):
        if by.bit_count() != 1:
            raise _NotAField
        by = by.bit_length() - 1
    if by >= width:
        raise _NotAField
    if name == "arith.shli":
        return ((0,) * by + bits)[:width]
    return _resized(bits[:by] or (0,) if name == "arith.remui" else bits[by:], width, "si" in name)


def _combined(left: int, right: int, neutral: int) -> int:
    """The `and` of two symbolic bits if `neutral` is 1, or their `or` if it is 0."""
    if neutral in (left, right) or left == right:
        return right if left == neutral else left
    if 1 - neutral in (left, right):
        return 1 - neutral
    raise _NotAField
