"""The numbers that a matmul's tensors stand for, as scalar expressions over what is stored."""

from dataclasses import replace

from iree.compiler.dialects import arith

from compiler_plugin.dialects.indexed import spec
from compiler_plugin.dialects.scaled_matmul import Operand
from compiler_plugin.formats import (
    E8M0,
    INTEGERS,
    MINIFLOATS,
    SMALLEST_NORMAL_F32,
    packing,
    storage_type,
)
from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.expressions import Apply, Expr, Load, Position, binary, literal


def number(read: Load, element: str) -> Expr:
    """An element of any format as a float, or an integer one as an i32."""
    name = str(read.type)
    if integer := INTEGERS.get(name):
        value = _code(read, integer.width)
        if integer.width < 32:
            value = _cast("arith.extsi" if integer.is_signed else "arith.extui", value, "i32")
        return value if element == "i32" else _cast("arith.sitofp", value, element)
    if name in MINIFLOATS and MINIFLOATS[name].width < 8 and ops.element_name(read.source) != name:
        return expressions.resize(
            _cast("arith.bitcast", _code(read, MINIFLOATS[name].width), name), element
        )
    return expressions.resize(read, element)


def centred(operand: Operand, element: str) -> Expr:
    """`code - zero`."""
    if operand.zero is None:
        return number(operand.data, element)
    if element == "i32":
        return binary("arith.subi", number(operand.data, "i32"), number(operand.zero, "i32"))
    difference = binary("arith.subf", number(operand.data, "f32"), number(operand.zero, "f32"))
    return expressions.resize(difference, element)


def dequantised(operand: Operand, element: str) -> Expr:
    """`(code - zero) * scale`."""
    if operand.scale is None:
        return centred(operand, element)
    value, scale = centred(operand, "f32"), number(operand.scale, "f32")
    if str(operand.scale.type) == E8M0:
        # A CPU takes the smallest scale, 2^-127, for zero, so that is applied in two steps.
        normal, half, one = (literal(each, scale.type) for each in (SMALLEST_NORMAL_F32, 0.5, 1.0))
        is_smallest = expressions.compare(arith.CmpFPredicate.OLT, scale, normal)
        value = binary("arith.mulf", value, expressions.select(is_smallest, half, one))
        scale = expressions.select(is_smallest, normal, scale)
    return expressions.resize(binary("arith.mulf", value, scale), element)


def _cast(name: str, value: Expr, element: str) -> Expr:
    return Apply(ops.type_named(element), name, (value,))


def _code(read: Load, width: int) -> Expr:
    """An element's bits, as an integer of just that width."""
    stored = replace(read, type=ops.type_named(storage_type(str(read.type))))
    value: Expr = stored
    if packing(str(read.type)) > 1 and read.index:
        last, index = read.index[-1], ops.type_named("index")
        place = binary("arith.divui", Position(index, last.axis), literal(last.block, index))
        odd = binary("arith.andi", _cast("arith.index_castui", place, "i8"), literal(1, value.type))
        byte = replace(stored, index=spec(read).stored_indexing)
        value = binary("arith.shrui", byte, binary("arith.muli", odd, literal(4, value.type)))
    return _cast("arith.trunci", value, f"i{width}") if width < 8 else value
