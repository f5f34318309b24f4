"""`fp8.scale`: in an epilogue, a value times several factors, with no overflow on the way.

    %y = "fp8.scale"(%sum, %row, %column, %global) {divisors = 1} : (f32, f32, f32, f32) -> f32

The last `divisors` factors divide. Scales that are moved out of a sum become this op, since any
fixed order of multiplying them can overflow or underflow where the program's order does not.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.expressions import Apply, Expr, binary, is_op, literal
from compiler_plugin.spec.formats import MINIFLOATS, SCALE_FORMATS
from compiler_plugin.spec.ranges import Range

NAME = "fp8.scale"


@dataclass(frozen=True)
class Factor:
    """One scale of an `fp8.scale`, which multiplies the value or divides it."""

    expr: Expr
    divides: bool = False

    @property
    def range(self) -> Range:
        """The magnitudes that the expression's format, or its constant value, allows."""
        if (constant := expressions.literal_value(self.expr)) is not None:
            return Range.of_value(constant)
        stored = self.expr
        while is_op(stored, "arith.extf"):
            (stored,) = stored.operands
        name = str(stored.type)
        return Range.of(name if name in (*SCALE_FORMATS, *MINIFLOATS) else "f32")


@dataclass(frozen=True)
class Scaled:
    """`fp8.scale` as a value: `value` times the f32 `factors`, plus any `addend`."""

    value: Expr
    factors: tuple[Factor, ...] = ()
    #: A term that is fused with the last multiplication. Only `streamline` sets it.
    addend: Expr | None = None

    @staticmethod
    def read(node: Expr) -> Scaled | None:
        if not (isinstance(node, Apply) and node.name == NAME):
            return None
        value, *rest = node.operands
        addend = rest.pop() if "adds" in node.attributes else None
        first_divisor = len(rest) - getattr(node.attributes.get("divisors"), "value", 0)
        factors = (Factor(expr, number >= first_divisor) for number, expr in enumerate(rest))
        return Scaled(value, tuple(factors), addend)

    def build(self) -> Expr:
        """Build the op. If `value` is itself an `fp8.scale`, the two become one op."""
        if not self.factors:
            return self.value
        if (inner := Scaled.read(self.value)) and not inner.addend:
            return replace(self, value=inner.value, factors=inner.factors + self.factors).build()
        # Scalars come first, so that an element pays for only their product.
        ordered = sorted(self.factors, key=lambda factor: (factor.divides, _varies(factor.expr)))
        operands = [self.value, *(expressions.resize(factor.expr, "f32") for factor in ordered)]
        counts = {"divisors": sum(factor.divides for factor in ordered), "adds": bool(self.addend)}
        attributes = {name: ops.attribute(count) for name, count in counts.items() if count}
        return Apply(self.value.type, NAME, (*operands, *filter(None, [self.addend])), attributes)

    @property
    def op_names(self) -> list[str]:
        """The names of the `arith` ops that this op stands for, one for each factor."""
        return ["arith.divf" if factor.divides else "arith.mulf" for factor in self.factors]

    def in_f64(self, value: Expr) -> Expr:
        """Scale `value` by plain arithmetic in f64, which has the range for it. A CPU does this."""
        wide = plain_product([Factor(value), *self.factors], "f64")
        return expressions.resize(wide, "f32")


def _varies(expr: Expr) -> bool:
    return any(getattr(node, "index", ()) for node in expressions.nodes([expr]))


def is_well_formed(node: Apply) -> bool:
    divisors = getattr(node.attributes.get("divisors"), "value", 0)
    factors = len(node.operands) - 1 - ("adds" in node.attributes)
    is_f32 = all(str(expr.type) == "f32" for expr in (node, *node.operands))
    return is_f32 and isinstance(divisors, int) and factors >= max(1, divisors) and divisors >= 0


def within(roots: Iterable[Expr]) -> list[Scaled]:
    """The `fp8.scale` nodes in the expressions."""
    return [scaled for node in expressions.nodes(roots) if (scaled := Scaled.read(node))]


def joined(node: Expr) -> Expr:
    """Fold an `fp8.scale` of an `fp8.scale` into one op. Any other node is unchanged."""
    scaled = Scaled.read(node)
    return scaled.build() if scaled and Scaled.read(scaled.value) else node


def plain_product(factors: Sequence[Factor], element: str) -> Expr:
    """The factors multiplied in `element`, from left to right and with the divisors last."""
    above, below = (
        [expressions.resize(factor.expr, element) for factor in factors if factor.divides == side]
        for side in (False, True)
    )
    first, *rest = above or [literal(1.0, ops.type_named(element))]
    total = reduce(lambda left, right: binary("arith.mulf", left, right), rest, first)
    return reduce(lambda left, right: binary("arith.divf", left, right), below, total)


def product_fits_f32(factors: Sequence[Factor]) -> bool:
    """Whether `plain_product` in f32 is certain to stay in range."""
    if len(factors) == 1 and not factors[0].divides:
        return True
    ranges = [factor.range.reciprocal if factor.divides else factor.range for factor in factors]
    return all(Range.product(ranges[: count + 1]).fits_f32 for count in range(len(ranges)))
