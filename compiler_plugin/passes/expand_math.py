"""`expand-math`: the `math` ops that IREE lacks or gets wrong become ones that it gets right."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith

from compiler_plugin.ir import floats, ops
from compiler_plugin.ir.values import Val, apply, magnitude
from compiler_plugin.passes.base import Pass


def _clamp(value: Val, low: Val, high: Val) -> Val:
    return apply("arith.minimumf", apply("arith.maximumf", value, low), high)


def _widened(value: Val) -> Val:
    return value if ops.element_name(value.raw) == "f64" else value.to("f32")


def _is_infinite(value: Val) -> Val:
    size = magnitude(_widened(value))
    return Val(arith.cmpf(arith.CmpFPredicate.OEQ, size.raw, size.like(math.inf).raw))


def _log10(value: Val) -> Val:
    return (apply("math.log", _widened(value)) * math.log10(math.e)).to(ops.element_name(value.raw))


def _in_f32(function: Callable[..., Val]) -> Callable[..., Val]:
    def expansion(*operands: Val) -> Val:
        result = function(*(operand.to("f32") for operand in operands))
        return result.to(ops.element_name(operands[0].raw))

    return expansion


def _of_small_angle(name: str) -> Callable[..., Val]:
    """The expansion of a trigonometric op that first reduces its angle to a small range."""
    return _in_f32(lambda angle: apply(name, floats.small_angle(angle)))


#: The expansions that have only the range and the precision of f32.
_UP_TO_F32: dict[str, Callable[..., Val]] = {
    "math.powf": _in_f32(floats.power),
    "math.atan2": _in_f32(floats.atan2),
    "math.asinh": _in_f32(floats.asinh),
    "math.acosh": _in_f32(floats.acosh),
    **{name: _of_small_angle(name) for name in ("math.sin", "math.cos", "math.tan")},
}
_EXPANSIONS: dict[str, Callable[..., Val]] = _UP_TO_F32 | {
    "math.clampf": _clamp,
    "math.isinf": _is_infinite,
    "math.log10": _log10,
}


@dataclass(frozen=True)
class ExpandMath(Pass):
    """Spell out the functions that IREE lacks on some target, or approximates badly."""

    name = "expand-math"

    def run(self, module: ir.Operation) -> None:
        for op in ops.walk(module, *_EXPANSIONS):
            if op.name in _UP_TO_F32 and ops.element_name(op.result) == "f64":
                raise ops.error_at(op, f"{op.name} cannot be computed in f64; narrow its operands")
            with ops.before(op):
                ops.replace(op, [_EXPANSIONS[op.name](*map(Val, op.operands)).raw])
