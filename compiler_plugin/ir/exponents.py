"""Splits f32 factors into mantissas and exponents, so that their product cannot leave the range.

A factor is `mantissa * 4**exponent`. Powers of four let the product of several exponents be applied
as two equal powers of two. Each is an f32, and the value between the two steps lies between the
first value and the last, so it overflows only if the result does.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from iree.compiler.dialects import arith

from compiler_plugin.ir.values import Val, apply, compare_floats, magnitude, minimum
from compiler_plugin.spec.ranges import NORMAL_F32

_MANTISSA_BITS, _BIAS = 23, 127
_Predicate = arith.CmpFPredicate


class Split(NamedTuple):
    """A factor that stands for `mantissa * 4**exponent`. The exponent is a signed i32."""

    mantissa: Val
    exponent: Val


def split(value: Val, divides: bool = False) -> Split:
    """Split `value` exactly. For a divisor, the result stands for `4**exponent / mantissa`.

    A normal multiplier's mantissa is at least 1 and a divisor's is under 1, so a value that has had
    only the exponent applied is never larger than the final product.
    """
    field = value.bitcast("i32") >> _MANTISSA_BITS & 0xFF
    halved = ((field + 1) >> 1) + divides
    # Within these bounds, the sum of two exponents needs no clamping.
    exponent = minimum(apply("arith.maxui", halved, halved.like(1)), 127) - 64
    mantissa = times_power_of_four(value, 0 - exponent)
    return Split(mantissa, 0 - exponent if divides else exponent)


def total(exponents: Sequence[Val]) -> Val:
    """The sum of exponents from `split`, limited to what `times_power_of_four` takes."""
    exponent = reduce(Val.__add__, exponents)
    return exponent if len(exponents) <= 2 else limited(exponent)


def limited(exponent: Val) -> Val:
    exponent = apply("arith.maxsi", exponent, exponent.like(NORMAL_F32.low))
    return apply("arith.minsi", exponent, exponent.like(NORMAL_F32.high))


def times_power_of_four(value: Val, exponent: Val) -> Val:
    """`value * 4**exponent`, for a `limited` exponent. Only an extreme result is rounded."""
    power = ((exponent + _BIAS) << _MANTISSA_BITS).bitcast("f32")
    return value * power * power


def product(multipliers: Sequence[Val], divisors: Sequence[Val] = ()) -> Split:
    """The product of f32 factors, with no limit on its range."""
    above, below = [split(x) for x in multipliers], [split(x, divides=True) for x in divisors]
    exponent = reduce(Val.__add__, [factor.exponent for factor in above + below])
    mantissas = [factor.mantissa for factor in above] or [divisors[0].like(1.0)]
    mantissa = reduce(Val.__mul__, mantissas)
    for divisor in below:
        mantissa = apply("arith.divf", mantissa, divisor.mantissa)
    return Split(mantissa, exponent)


def to_wide_scale(scale: Split) -> Val:
    """Pack a product as `formats.WIDE_SCALE`. Its exponent is zero wherever an f32 holds it."""
    exponent = limited(scale.exponent)
    plain = times_power_of_four(scale.mantissa, exponent)
    is_lost = compare_floats(_Predicate.OLT, magnitude(plain), 2.0**NORMAL_F32.low)
    is_lost |= compare_floats(_Predicate.OEQ, magnitude(plain), math.inf)
    is_lost &= compare_floats(_Predicate.ONE, scale.mantissa, 0.0)
    low, high = is_lost.select(scale.mantissa, plain).bitcast("i32"), is_lost.select(exponent, 0)
    return high.to("i64") << 32 | low.to("i64")


def from_wide_scale(packed: Val) -> Split:
    return Split(packed.to("i32").bitcast("f32"), (packed >> 32).to("i32"))
