"""`expand-math`: the `math` ops that IREE lacks on some target become ones that it has."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith

from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Val, apply
from compiler_plugin.passes.base import Pass


def _clamp(value: Val, low: Val, high: Val) -> Val:
    return apply("arith.minimumf", apply("arith.maximumf", value, low), high)


def _is_infinite(value: Val) -> Val:
    size = apply("math.absf", value.to("f32"))
    return Val(arith.cmpf(arith.CmpFPredicate.OEQ, size.raw, size.like(math.inf).raw))


def _log10(value: Val) -> Val:
    return (apply("math.log", value.to("f32")) * math.log10(math.e)).to(ops.element_name(value.raw))


_EXPANSIONS: dict[str, Callable[..., Val]] = {
    "math.clampf": _clamp,
    "math.isinf": _is_infinite,
    "math.log10": _log10,
}


@dataclass(frozen=True)
class ExpandMath(Pass):
    """Spell out `math.clampf`, `math.isinf` and `math.log10`."""

    name = "expand-math"

    def run(self, module: ir.Operation) -> None:
        for op in ops.walk(module, *_EXPANSIONS):
            with ops.before(op):
                ops.replace(op, [_EXPANSIONS[op.name](*map(Val, op.operands)).raw])
