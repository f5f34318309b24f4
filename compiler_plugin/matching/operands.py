"""Reads one factor of a product as a matmul's operand: codes in a format, less a zero point."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.expressions import Apply, Expr, Load, is_op, literal_value
from compiler_plugin.matching import fields
from compiler_plugin.spec.formats import INTEGERS, MINIFLOATS, NARROW_FLOATS

HALVES = ("f16", "bf16")
WIDE_FLOATS = (*HALVES, "f32")


@dataclass(frozen=True)
class Coded:
    """An operand or a zero point, as numbers in `format`.

    If `expr` is a `Load`, it reads them as they are stored. Otherwise they must be computed.
    """

    expr: Expr
    format: str
    zero: Coded | None = None
    #: The 16-bit types to which the program rounds `code - zero`, or that hold it exactly.
    rounds_to: tuple[str, ...] = ()

    @property
    def is_narrow(self) -> bool:
        return self.format not in (*WIDE_FLOATS, "si32")


def is_narrow(type: ir.Type) -> bool:
    return str(type) in (*NARROW_FLOATS, "i8", "i6", "i4")


def mentions_narrow(expr: Expr) -> bool:
    """Whether an expression reads quantised data, which may be packed into wider words."""
    return any(
        is_narrow(node.type) or (is_op(node, "arith.shrui", "arith.shrsi") and _reads(node))
        for node in expressions.nodes([expr])
    )


def _reads(expr: Expr) -> bool:
    return isinstance(expr.operands[0], Load)


def unrounded(expr: Expr) -> Expr:
    """`expr` without the casts among f16, bf16 and f32 that are applied to it last."""
    while is_op(expr, "arith.extf", "arith.truncf"):
        if not {str(expr.type), str(expr.operands[0].type)} <= set(WIDE_FLOATS):
            break
        (expr,) = expr.operands
    return expr


def unextended(expr: Expr) -> Expr:
    while is_op(expr, "arith.extf"):
        (expr,) = expr.operands
    return expr


@dataclass(frozen=True)
class Reader:
    """Reads factors of a product as operands, looking through casts, unpacking and zero points."""

    #: The tensors that the program itself computes, by the expression of their element.
    tensors: Mapping[Expr, Load]

    def operand(self, factor: Expr) -> Coded | None:
        """Read a factor as an operand, if it is one. An integer factor is read with a sign."""
        if isinstance(factor.type, ir.IntegerType):
            found = self._integer(factor, is_signed=True)
        else:
            found = self._float(factor)
        return found if found and found.format not in ("f32", "si32") else None

    def _float(self, spelled: Expr) -> Coded | None:
        expr = unextended(unrounded(spelled))
        if str(expr.type) in NARROW_FLOATS:
            return self._minifloat(expr) if str(expr.type) in MINIFLOATS else None
        found = None
        if is_op(expr, "arith.sitofp", "arith.uitofp"):
            found = self._integer(expr.operands[0], is_op(expr, "arith.sitofp"))
        elif difference := _difference(expr, "arith.subf", "arith.addf"):
            code, zero = map(self._float, difference)
            if code and code.is_narrow and not code.zero:
                if (constant := _folded(difference[1])) is not None:
                    zero = _constant(constant)
                elif not zero or zero.zero or zero.format in MINIFLOATS:
                    zero = self._computed(expressions.resize(difference[1], "f32"), "f32")
                found = replace(code, zero=zero)
        if found and found.is_narrow:
            return replace(found, rounds_to=_roundings(spelled, found)) if found.zero else found
        wide = unextended(spelled)
        return found if found and wide.type.width > 16 else self._computed(wide, str(wide.type))

    def _minifloat(self, expr: Expr) -> Coded:
        stored = expr
        while is_op(stored, "arith.bitcast"):
            (stored,) = stored.operands
        field = fields.find(stored, is_signed=False)
        if field and field.width == expr.type.width and _is_stored_so(field, stored):
            return Coded(replace(field.word, type=expr.type), str(expr.type))
        return self._computed(expr, str(expr.type))

    def _integer(self, expr: Expr, is_signed: bool) -> Coded | None:
        if field := fields.find(expr, is_signed):
            format = f"{'us'[field.is_signed]}i{field.width}"
            if format in INTEGERS and _is_stored_so(field, expr):
                return Coded(replace(field.word, type=ops.type_named(format)), format)
        if is_op(expr, "arith.extui") or (is_op(expr, "arith.extsi") and is_signed):
            return self._integer(expr.operands[0], is_op(expr, "arith.extsi"))
        if difference := _difference(expr, "arith.subi", "arith.addi"):
            code, zero = (self._integer(term, is_signed=True) for term in difference)
            if (constant := literal_value(difference[1])) is not None:
                zero = _constant(constant)
            plain = code and zero and code.is_narrow and not code.zero and not zero.zero
            if code and zero and plain and _cannot_wrap(code, zero, expr.type.width, is_signed):
                return replace(code, zero=zero)
        format = f"{'us'[is_signed]}i{getattr(expr.type, 'width', 0)}"
        return self._computed(expr, format) if format in INTEGERS else None

    def _computed(self, expr: Expr, format: str) -> Coded:
        read = expr if isinstance(expr, Load) else self.tensors.get(expr)
        return Coded(replace(read, type=ops.type_named(format)) if read else expr, format)


def _roundings(spelled: Expr, operand: Coded) -> tuple[str, ...]:
    """`Coded.rounds_to`, for an operand with a zero point that the program writes as `spelled`."""
    types = {str(spelled.type)}
    while is_op(spelled, "arith.extf", "arith.truncf"):
        (spelled,) = spelled.operands
        types.add(str(spelled.type))
    assert operand.zero
    constant, codes = literal_value(operand.zero.expr), INTEGERS.get(operand.format)
    if constant is not None and codes:
        zero = constant % 256 if operand.zero.format == "ui8" else constant
        types.update(
            half for half in HALVES if all(_holds(half, code - zero) for code in codes.values)
        )
    return tuple(half for half in HALVES if half in types)


def _holds(half: str, value: float) -> bool:
    return bool(ir.FloatAttr.get(ops.type_named(half), value).value == value)


def _is_stored_so(field: fields.Field, expr: Expr) -> bool:
    """Whether the codes fill their words, as all but six-bit ones must."""
    word = field.word
    is_packed = word not in expressions.loads([expr])
    return is_packed or (field.width, word.type.width) in ((6, 8), (word.type.width,) * 2)


def _difference(expr: Expr, subtract: str, add: str) -> tuple[Expr, Expr] | None:
    """`x` and `y`, if `expr` is `x - y`."""
    if is_op(expr, subtract):
        return expr.operands[0], expr.operands[1]
    if is_op(expr, add) and (constant := literal_value(expr.operands[1])) is not None:
        negated = -constant if isinstance(expr.type, ir.FloatType) else -int(constant)
        return expr.operands[0], expressions.literal(negated, expr.type)
    return None


def _folded(expr: Expr) -> float | None:
    """A constant's value, through the casts and products that leave a small integer as it is."""
    if not is_op(expr, "arith.extf", "arith.truncf", "arith.mulf"):
        return literal_value(expr)
    parts = list(map(_folded, expr.operands))
    value = math.prod((math.nan if part is None else part for part in parts), start=1.0)
    is_exact = value.is_integer() and abs(value) <= 256 and str(expr.type) in WIDE_FLOATS
    return value if is_exact else literal_value(expr)


def _constant(value: float) -> Coded:
    """A zero point, in the narrowest format that holds it."""
    for format in ("si8", "ui8", "si32"):
        if value.is_integer() and int(value) in INTEGERS[format].values:
            width = INTEGERS[format].width
            signed = int(value) - (int(value) >= 1 << width - 1 and 1 << width)
            return Coded(expressions.literal(signed, ops.type_named(f"i{width}")), format)
    return Coded(expressions.literal(value, ops.type_named("f32")), "f32")


def _cannot_wrap(code: Coded, zero: Coded, width: int, is_signed: bool) -> bool:
    """Whether `code - zero` fits the integer type in which the program computes it."""
    if width >= 32:
        return is_signed
    codes, zeros = INTEGERS[code.format].values, INTEGERS[zero.format].values
    if isinstance(zero.expr, Apply) and (constant := literal_value(zero.expr)) is not None:
        value = int(constant) if zero.format != "ui8" else int(constant) & 0xFF
        zeros = range(value, value + 1)
    fits = range(-(1 << width - 1), 1 << width - 1) if is_signed else range(1 << width)
    return codes[0] - zeros[-1] in fits and codes[-1] - zeros[0] in fits
