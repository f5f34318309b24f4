"""SSA values with Python's operators.

Sizes are `Int`: a Python integer when known at compile time and a `Val` otherwise. The same
arithmetic serves both, so static shapes fold before any IR exists. Integers are treated as unsigned
by `//`, `%`, `>>` and the comparisons.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from compiler_plugin.ir import ops


@dataclass(frozen=True, eq=False, slots=True)
class Val:
    """A scalar or a vector, integer or floating-point."""

    raw: ir.Value

    @property
    def type(self) -> ir.Type:
        return self.raw.type

    @property
    def is_float(self) -> bool:
        return isinstance(ops.element_of(self.type), ir.FloatType)

    def like(self, value: Val | float) -> Val:
        """`value`, as a constant of this type unless it is a `Val` already."""
        return value if isinstance(value, Val) else constant(value, self.type)

    def _binary(self, name: str, other: Val | float, identity: int | None = None) -> Val:
        if not isinstance(other, Val) and other == identity and not self.is_float:
            return self
        return apply(f"arith.{name}", self, self.like(other))

    def __add__(self, other: Val | float) -> Val:
        return self._binary("addf" if self.is_float else "addi", other, identity=0)

    def __sub__(self, other: Val | float) -> Val:
        return self._binary("subf" if self.is_float else "subi", other, identity=0)

    def __mul__(self, other: Val | float) -> Val:
        return self._binary("mulf" if self.is_float else "muli", other, identity=1)

    def __floordiv__(self, other: Int) -> Val:
        return self._binary("divui", other, identity=1)

    def __mod__(self, other: Int) -> Val:
        return self._binary("remui", other)

    def __and__(self, other: Int) -> Val:
        return self._binary("andi", other)

    def __or__(self, other: Int) -> Val:
        return self._binary("ori", other, identity=0)

    def __xor__(self, other: Int) -> Val:
        return self._binary("xori", other, identity=0)

    def __lshift__(self, other: Int) -> Val:
        return self._binary("shli", other, identity=0)

    def __rshift__(self, other: Int) -> Val:
        return self._binary("shrui", other, identity=0)

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __rxor__ = __xor__

    def __rsub__(self, other: float) -> Val:
        return self.like(other) - self

    def __rfloordiv__(self, other: int) -> Val:
        return self.like(other) // self

    def __rmod__(self, other: int) -> Val:
        return self.like(other) % self

    def _compare(self, predicate: arith.CmpIPredicate, other: Int) -> Val:
        return Val(arith.cmpi(predicate, self.raw, self.like(other).raw))

    def __lt__(self, other: Int) -> Val:
        return self._compare(arith.CmpIPredicate.ult, other)

    def __le__(self, other: Int) -> Val:
        return self._compare(arith.CmpIPredicate.ule, other)

    def __gt__(self, other: Int) -> Val:
        return self._compare(arith.CmpIPredicate.ugt, other)

    def __ge__(self, other: Int) -> Val:
        return self._compare(arith.CmpIPredicate.uge, other)

    def equals(self, other: Int) -> Val:
        return self._compare(arith.CmpIPredicate.eq, other)

    def __bool__(self) -> bool:
        raise TypeError("a Val is known only at run time: use `when` or `select`")

    def select(self, if_true: Val | float, if_false: Val | float) -> Val:
        """Choose by this condition. Two Python integers give an i32."""
        model = next((arm for arm in (if_true, if_false) if isinstance(arm, Val)), None)
        if model is None:
            if_true = model = constant(if_true, "i32")  # type: ignore[arg-type]
        return Val(arith.select(self.raw, model.like(if_true).raw, model.like(if_false).raw))

    def cast(self, op: str, element: str) -> Val:
        """Apply the cast `op`, keeping the shape."""
        return apply(op, self, type=ops.with_element(self.type, ops.type_named(element)))

    def bitcast(self, element: str) -> Val:
        if ops.element_name(self.raw) == element:
            return self
        return self.cast("arith.bitcast", element)

    def to(self, element: str) -> Val:
        """Widen or narrow, between floats or between unsigned integers."""
        source, target = ops.element_of(self.type), ops.type_named(element)
        if source == target:
            return self
        if "index" in (str(source), element):
            return self.cast("arith.index_castui", element)
        if source.width == target.width:
            return self.to("f32").to(element)
        widen, narrow = ("extf", "truncf") if self.is_float else ("extui", "trunci")
        return self.cast(f"arith.{widen if source.width < target.width else narrow}", element)

    def reinterpret(self, type: ir.Type) -> Val:
        """The same bits as a type of another shape, such as `vector<2xbf16>` as `i32`."""
        return self if type == self.type else apply("llvm.bitcast", self, type=type)

    def regroup(self, element: str) -> Val:
        """A vector's bits as elements of another width."""
        bits = self.type.shape[0] * self.type.element_type.width
        type = vector_type(bits // ops.type_named(element).width, element)
        return self if type == self.type else apply("vector.bitcast", self, type=type)

    def elements(self) -> list[Val]:
        return [Val(element) for element in vector.ToElementsOp(self.raw).results]

    def slice(self, start: int, count: int) -> Val:
        """`count` neighbouring elements of a vector."""
        if count == self.type.shape[0]:
            return self
        return Val(vector.shuffle(self.raw, self.raw, list(range(start, start + count))))


Int = int | Val


def apply(name: str, *operands: Val, type: ir.Type | None = None, **attributes: Any) -> Val:
    """An op with one result, whose type is the first operand's unless given."""
    result = operands[0].type if type is None else type
    return Val(
        ops.create(name, [operand.raw for operand in operands], [result], **attributes).result
    )


def constant(value: float, type: ir.Type | str) -> Val:
    """A scalar, or a vector or tensor full of it."""
    type = ops.type_named(type) if isinstance(type, str) else type
    element = ops.element_of(type)
    if isinstance(element, ir.FloatType):
        literal = ir.FloatAttr.get(element, value)
    else:
        width = getattr(element, "width", 64)
        signed = int(value) - (1 << width) if value >= 1 << (width - 1) else int(value)
        literal = ir.IntegerAttr.get(element, signed)
    if isinstance(type, ir.ShapedType):
        literal = ir.DenseElementsAttr.get_splat(type, literal)
    return apply("arith.constant", type=type, value=literal)


def as_val(value: Int, type: str = "i32") -> Val:
    return value.to(type) if isinstance(value, Val) else constant(value, type)


def widened(value: Int) -> Int:
    """`value` in 64 bits, for a byte offset."""
    return value.to("i64") if isinstance(value, Val) else value


def vector_type(count: int, element: str) -> ir.Type:
    return ir.VectorType.get([count], ops.type_named(element))


def vector_of(elements: Sequence[Val]) -> Val:
    type = ir.VectorType.get([len(elements)], elements[0].type)
    return apply("vector.from_elements", *elements, type=type)


def fma(a: Val, b: Val, c: Val) -> Val:
    return apply("math.fma", a, b, c)


def magnitude(value: Val) -> Val:
    return apply("math.absf", value)


def compare_floats(predicate: arith.CmpFPredicate, left: Val, right: Val | float) -> Val:
    return Val(arith.cmpf(predicate, left.raw, left.like(right).raw))


def weighted_bits(number: Int, weights: Sequence[int]) -> Int:
    """The sum of the weights of the bits that are set, from the lowest."""
    total: Int = 0
    left = list(enumerate(weights))
    while left:
        # Take together the bits that count on from each other.
        (bit, weight), size = left.pop(0), 2
        while left and left[0][1] == weight * size:
            left.pop(0)
            size *= 2
        if weight:
            total = (number >> bit & size - 1) * weight + total
    return total


def ceil_div(value: Int, divisor: Int) -> Int:
    return (value + (divisor - 1)) // divisor


@overload
def minimum(a: Val, b: Int) -> Val: ...
@overload
def minimum(a: Int, b: Int) -> Int: ...
def minimum(a: Int, b: Int) -> Int:
    if isinstance(a, Val):
        return apply("arith.minui", a, a.like(b))
    return minimum(b, a) if isinstance(b, Val) else min(a, b)


def clamped(signed: Val, low: Int, high: Int) -> Val:
    """Clamp a signed value to a range whose bounds are not negative."""
    return minimum(apply("arith.maxsi", signed, signed.like(low)), high)


def maximum(a: Int, b: Int) -> Int:
    if isinstance(a, Val):
        return apply("arith.maxui", a, a.like(b))
    return maximum(b, a) if isinstance(b, Val) else max(a, b)
