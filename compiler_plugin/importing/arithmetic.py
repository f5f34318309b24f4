"""Elementwise operators that IREE's importer gets wrong for some values, or computes in f64.

An operator's `Meaning` is a function of the operands' elements, once they have the type of the
result.
"""

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.importing import blocks, torch_values
from compiler_plugin.importing.blocks import Blocked
from compiler_plugin.importing.casts import convert
from compiler_plugin.importing.torch_values import element_name, stored_element
from compiler_plugin.ir import ops
from compiler_plugin.ir.floats import compare
from compiler_plugin.ir.values import Val, apply, constant


@dataclass(frozen=True)
class Numbers:
    """The arithmetic of one element type, which is named with its sign."""

    element: str

    @property
    def is_signed(self) -> bool:
        return self.element.startswith("si")

    def _integer(self, name: str, left: Val, right: Val) -> Val:
        return apply(f"arith.{name}{'si' if self.is_signed else 'ui'}", left, right)

    def is_negative(self, value: Val) -> Val:
        if value.is_float or self.is_signed:
            return compare("OLT" if value.is_float else "slt", value, 0)
        return constant(0, "i1")

    def truncating_divide(self, left: Val, right: Val) -> Val:
        return self._integer("div", left, right)

    def truncating_remainder(self, left: Val, right: Val) -> Val:
        if left.is_float:
            return apply("arith.remf", left, right)
        return self._integer("rem", left, right)

    def _rounds_down(self, remainder: Val, right: Val) -> Val:
        """Whether a truncated quotient with this remainder is above the floor."""
        is_inexact = compare("ONE" if right.is_float else "ne", remainder, 0)
        return is_inexact & (self.is_negative(remainder) ^ self.is_negative(right))

    def floor_remainder(self, left: Val, right: Val) -> Val:
        remainder = self.truncating_remainder(left, right)
        return self._rounds_down(remainder, right).select(remainder + right, remainder)

    def floor_divide(self, left: Val, right: Val) -> Val:
        remainder = self.truncating_remainder(left, right)
        if left.is_float:
            quotient = apply("math.roundeven", apply("arith.divf", left - remainder, right))
            quotient = compare("OEQ", right, 0).select(apply("arith.divf", left, right), quotient)
        else:
            quotient = self.truncating_divide(left, right)
        return self._rounds_down(remainder, right).select(quotient - 1, quotient)

    def shift_left(self, value: Val, count: Val) -> Val:
        """Shift left. A count that is negative, or the width or more, shifts everything out."""
        return _is_within(count).select(value << count, 0)

    def shift_right(self, value: Val, count: Val) -> Val:
        is_within = _is_within(count)
        if self.is_signed:
            return apply("arith.shrsi", value, is_within.select(count, value.type.width - 1))
        return is_within.select(value >> count, 0)

    def power(self, base: Val, exponent: Val) -> Val:
        """An integer power, by squaring. A negative exponent gives zero unless the base is ±1."""
        result, square = base.like(1), base
        for bit in range(exponent.type.width):
            result = (exponent >> bit & 1).equals(1).select(result * square, result)
            square *= square
        is_unit = base.equals(1) | base.equals(-1)
        return self.is_negative(exponent).select(is_unit.select(result, 0), result)

    def negate(self, value: Val) -> Val:
        return 0 - value

    def absolute(self, value: Val) -> Val:
        return self.is_negative(value).select(0 - value, value)

    def sign(self, value: Val) -> Val:
        """ONNX's sign, which keeps a NaN."""
        is_positive = compare("OGT" if value.is_float else "ne", value, 0)
        return self.is_negative(value).select(-1, is_positive.select(1, value))

    def clamp(self, value: Val, low: Val | None, high: Val | None) -> Val:
        for name, bound in ("max", low), ("min", high):
            if bound is not None and value.is_float:
                value = apply(f"arith.{name}imumf", value, bound)
            elif bound is not None:
                value = self._integer(name, value, bound)
        return value

    def square_root(self, value: Val, _: Val) -> Val:
        """PyTorch's power of one half, which differs from C's at minus infinity."""
        return apply("math.sqrt", value)

    def softsign(self, value: Val) -> Val:
        return apply("arith.divf", value, apply("math.absf", value) + 1)

    def log_sigmoid(self, value: Val) -> Val:
        small = apply("math.exp", apply("arith.negf", apply("math.absf", value)))
        return apply("arith.minimumf", value, value.like(0)) - apply("math.log1p", small)


def _is_within(count: Val) -> Val:
    return count < int(count.type.width)


Meaning = Callable[..., Val]

#: The meanings that serve every element type, by operator name without its overload.
_ALL_TYPES: dict[str, Meaning] = {
    "aten.floor_divide": Numbers.floor_divide,
    "aten.remainder": Numbers.floor_remainder,
    "aten.fmod": Numbers.truncating_remainder,
    "aten.log_sigmoid": Numbers.log_sigmoid,
    "onnx.Sign": Numbers.sign,
    "onnx.Softsign": Numbers.softsign,
}
#: The meanings that serve only where the first operand is an integer or a boolean.
_INTEGERS: dict[str, Meaning] = {
    "aten.bitwise_left_shift": Numbers.shift_left,
    "aten.bitwise_right_shift": Numbers.shift_right,
    "aten.__lshift__": Numbers.shift_left,
    "aten.__rshift__": Numbers.shift_right,
    "aten.sub.Scalar": lambda numbers, value, other, alpha: value - other * alpha,
    "aten.neg": Numbers.negate,
    "aten.nan_to_num": lambda numbers, value, *replacements: value,
    "aten.abs": Numbers.absolute,
    "aten.clamp": Numbers.clamp,
    "aten.clamp_min": lambda numbers, value, low: numbers.clamp(value, low, None),
    "aten.clamp_max": lambda numbers, value, high: numbers.clamp(value, None, high),
}
_COMPARISONS = {f"aten.{name}": name for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def convert_if_listed(op: ir.Operation) -> None:
    """Convert an op of the torch dialect, if it is one of this module's."""
    if len(op.results) != 1 or not len(op.operands) or not torch_values.is_tensor(op.result):
        return
    name, operands = torch_values.base_name(op), list(op.operands)
    meaning = _ALL_TYPES.get(name)
    if name == "aten.div":
        meaning, operands = _division(op), operands[:2]
    elif name == "onnx.Mod" and torch_values.option(op, "fmod", 0):
        meaning = Numbers.truncating_remainder
    elif name in ("aten.pow", "onnx.Pow") and _is_integer(operands[0]):
        _power(op)
    elif name == "aten.pow" and _is_literal(operands[1], 0.5):
        meaning = Numbers.square_root
    elif name in _COMPARISONS and _is_integer(operands[0]):
        _compare(op, _COMPARISONS[name])
    elif _is_integer(operands[0]):
        meaning = _INTEGERS.get(name) or _INTEGERS.get(torch_values.operator_name(op), meaning)
    if meaning is not None:
        _replace(op, operands, meaning, _computed_in(element_name(op.result)))


def _is_integer(value: ir.Value) -> bool:
    return element_name(value).startswith(("i1", "si", "ui", "!torch.int", "!torch.bool"))


def _is_literal(value: ir.Value, number: float) -> bool:
    literal = ops.producer(value, "torch.constant.float")
    return literal is not None and literal.attributes["value"].value == number


def _compare(op: ir.Operation, relation: str) -> None:
    """Convert the comparisons of integers for which IREE promotes operands unlike PyTorch."""
    left, right = op.operands
    element = element_name(left)
    if element == "i1" and (element_name(right) != "i1" or relation not in ("eq", "ne")):
        element = "si64" if _is_integer(right) else "f32"
    elif torch_values.is_tensor(right) or not _is_integer(right) or element == "si64":
        # IREE is right for these. It is wrong for a narrow integer tensor against a Python int,
        # which PyTorch wraps to the tensor's type.
        return

    def compared(numbers: Numbers, first: Val, second: Val) -> Val:
        if first.is_float:
            return compare(("U" if relation == "ne" else "O") + relation.upper(), first, second)
        sign = "" if relation in ("eq", "ne") else "s" if numbers.is_signed else "u"
        return compare(sign + relation, first, second)

    _replace(op, [left, right], compared, element)


def _computed_in(element: str) -> str:
    return "f32" if element in ("f16", "bf16") else element


def _division(op: ir.Operation) -> Meaning | None:
    mode = len(op.operands) == 3 and ops.producer(op.operands[2], "torch.constant.str")
    if mode and mode.attributes["value"].value == "floor":
        return Numbers.floor_divide
    return Numbers.truncating_divide if _is_integer(op.result) else None


def _power(op: ir.Operation) -> None:
    """Convert a power of an integer. ONNX's result is an integer even for a float exponent."""
    element = element_name(op.result)

    def real(_: Numbers, base: Val, exponent: Val) -> Val:
        return apply("math.powf", base, exponent)

    def mixed(elements: list[Val]) -> Val:
        base, exponent = elements[0], elements[1].to("f32")
        whole = convert(exponent, "f32", "si64")
        exact = Numbers("si64").power(convert(base, element, "si64"), whole)
        rounded = apply("math.powf", convert(base, element, "f32"), exponent)
        is_whole = compare("OEQ", apply("math.floor", exponent), exponent)
        return convert(is_whole.select(exact, convert(rounded, "f32", "si64")), "si64", element)

    if not _is_integer(op.result):
        _replace(op, list(op.operands), real, _computed_in(element))
    elif _is_integer(op.operands[1]):
        _replace(op, list(op.operands), Numbers.power, "si64")
    else:
        _broadcast(op, list(op.operands), mixed)


def _replace(op: ir.Operation, operands: list[ir.Value], meaning: Meaning, element: str) -> None:
    """Replace `op` by `meaning` of its operands, which may be tensors, numbers or `None`."""

    def compute(elements: list[Val]) -> Val:
        remaining = iter(elements)
        values = [
            convert(next(remaining), element_name(operand), element)
            if torch_values.is_tensor(operand)
            else _number(operand, element)
            for operand in operands
        ]
        result, wanted = meaning(Numbers(element), *values), element_name(op.result)
        return result if str(result.type) == wanted else convert(result, element, wanted)

    _broadcast(op, operands, compute)


def _number(value: ir.Value, element: str) -> Val | None:
    if torch_values.is_none(value):
        return None
    kinds = {"!torch.float": "f64", "!torch.bool": "i1"}
    source = kinds.get(str(value.type), "si64")
    if literal := ops.producer(value, "torch.constant.float", "torch.constant.int"):
        number = literal.attributes["value"].value
        if not element.startswith(("i", "si", "ui")):
            return constant(float(number), element)
        return convert(constant(int(number), "i64"), "si64", element)
    stored = stored_element(source)
    bridged = ops.create(f"torch_c.to_{stored}", [value], [ops.type_named(stored)])
    return convert(Val(bridged.result), source, element)


def _broadcast(
    op: ir.Operation, operands: list[ir.Value], compute: Callable[[list[Val]], Val]
) -> None:
    """Replace `op` by `compute` of the elements of those operands that are tensors."""
    type = torch_values.builtin_type(op.result.type, op)
    given = [torch_values.tensor(value, op) for value in filter(torch_values.is_tensor, operands)]
    read = [Blocked.broadcast(f"operand {n}", tensor, type.rank) for n, tensor in enumerate(given)]
    shape = blocks.extents_of(read, type.rank)
    torch_values.replace(op, blocks.tabulate(shape, read, type.element_type, compute, op))
