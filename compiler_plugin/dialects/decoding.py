"""The numbers that a matmul's tensors stand for, as scalar expressions over what is stored."""

from dataclasses import replace

from compiler_plugin.dialects.indexed import spec
from compiler_plugin.dialects.scaled_matmul import Operand
from compiler_plugin.dialects.scaling import Factor, plain_product
from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.expressions import Apply, Expr, Load, Position, binary, literal
from compiler_plugin.spec.formats import INTEGERS, MINIFLOATS, WIDE_SCALE, packing, storage_type


def number(read: Load, element: str) -> Expr:
    """Decode a stored element to the type `element`: a float, or i32 for an integer format."""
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
    """An operand's `code - zero`, in the type `element`."""
    if operand.zero is None:
        return number(operand.data, element)
    if element == "i32":
        return binary("arith.subi", number(operand.data, "i32"), number(operand.zero, "i32"))
    difference = binary("arith.subf", number(operand.data, "f32"), number(operand.zero, "f32"))
    return expressions.resize(difference, element)


def scale_factors(scale: Load) -> list[Factor]:
    """The f32 factors whose product is a scale. Only a `WIDE_SCALE` has more than one."""
    if str(scale.type) != WIDE_SCALE:
        return [Factor(number(scale, "f32"))]
    high = _cast("arith.trunci", binary("arith.shrui", scale, literal(32, scale.type)), "i32")
    biased = binary("arith.addi", high, literal(127, high.type))
    power = _cast("arith.bitcast", binary("arith.shli", biased, literal(23, high.type)), "f32")
    mantissa = _cast("arith.bitcast", _cast("arith.trunci", scale, "i32"), "f32")
    return [Factor(mantissa), Factor(power), Factor(power)]


def dequantised(operand: Operand, element: str) -> Expr:
    """An operand's `(code - zero) * scale`, as an i32, an f32 or an f64."""
    if element == "i32":
        return centred(operand, element)
    scales = scale_factors(operand.scale) if operand.scale else []
    return plain_product([Factor(centred(operand, "f32")), *scales], element)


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
