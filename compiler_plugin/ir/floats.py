"""Comparisons by name, and the functions that IREE approximates well only for ordinary values.

IREE's `powf` is NaN for a negative base, its `atan2` is NaN at the origin, its inverse hyperbolic
functions overflow and cancel, and its `sin` has no correct digit at 1e7. Each function here takes
f32 values, and leaves to IREE's own only the arguments for which that is right.
"""

import math

from iree.compiler.dialects import arith

from compiler_plugin.ir.values import Val, apply, constant, magnitude

#: 2^168 / 2 pi, which has every bit of a revolution that any f32 angle needs.
_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F
_LARGEST_SMALL_ANGLE = 16
#: The magnitude above which adding 1 no longer changes the square of an f32.
_LARGE = 2.0**13


def compare(predicate: str, left: Val, right: Val | float) -> Val:
    """Compare by MLIR's name for a predicate, such as `OLT` for floats or `slt` for integers."""
    operands = left.raw, left.like(right).raw
    if left.is_float:
        return Val(arith.cmpf(arith.CmpFPredicate[predicate], *operands))
    return Val(arith.cmpi(arith.CmpIPredicate[predicate], *operands))


def ordered_bits(bits: Val) -> Val:
    """Map an f32's bits to a signed integer that sorts in the floats' order.

    The map is its own inverse.
    """
    return bits ^ apply("arith.shrsi", bits, bits.like(31)) >> 1


def _has_sign_bit(value: Val) -> Val:
    return compare("slt", value.bitcast("i32"), 0)


def _negated_if(condition: Val, value: Val) -> Val:
    return condition.select(apply("arith.negf", value), value)


def _is_whole(value: Val) -> Val:
    return compare("OEQ", apply("math.floor", value), value)


def power(base: Val, exponent: Val) -> Val:
    size = magnitude(base)
    is_one = compare("OEQ", size, 1) & compare("ORD", exponent, exponent)
    is_one |= compare("OEQ", base, 1) | compare("OEQ", exponent, 0)
    result = is_one.select(1, apply("math.powf", size, exponent))
    is_whole = _is_whole(exponent)
    result = _negated_if(_has_sign_bit(base) & is_whole & (_is_whole(exponent * 0.5) ^ 1), result)
    is_complex = compare("OLT", base, 0) & compare("OGT", base, -math.inf) & (is_whole ^ 1)
    return is_complex.select(math.nan, result)


def atan2(y: Val, x: Val) -> Val:
    rise, run = magnitude(y), magnitude(x)
    angle = apply("math.atan", apply("arith.divf", rise, run))
    angle = compare("OEQ", rise, run).select(
        compare("OEQ", rise, 0).select(rise, math.pi / 4), angle
    )
    return _negated_if(_has_sign_bit(y), _has_sign_bit(x).select(math.pi - angle, angle))


def _log_of_twice(value: Val) -> Val:
    return apply("math.log", value) + math.log(2)


def asinh(value: Val) -> Val:
    size = magnitude(value)
    square = size * size
    excess = apply("arith.divf", square, apply("math.sqrt", square + 1) + 1)
    result = compare("OGT", size, _LARGE).select(
        _log_of_twice(size), apply("math.log1p", size + excess)
    )
    return _negated_if(_has_sign_bit(value), result)


def acosh(value: Val) -> Val:
    excess = value - 1
    near = apply("math.log1p", excess + apply("math.sqrt", excess * (excess + 2)))
    result = compare("OGT", value, _LARGE).select(_log_of_twice(value), near)
    return compare("OLT", value, 1).select(math.nan, result)


def small_angle(angle: Val) -> Val:
    """An angle with the same sine and cosine, by Payne and Hanek's reduction if it is large."""
    bits = magnitude(angle).bitcast("i32")
    significand = (bits & 2**23 - 1 | 2**23).to("i64")
    # The 64 bits of the constant that, times the significand, give the fraction of a revolution.
    start = (254 - (bits >> 23)).to("i64")
    words = [constant(_TURNS_PER_RADIAN >> 64 * n & 2**64 - 1, start.type) for n in range(3)]
    low, high = ((start < 64).select(words[n], words[n + 1]) for n in (0, 1))
    window = low >> (start & 63) | high << 1 << (63 - (start & 63))
    fraction = (significand * window >> 32).to("i32").cast("arith.sitofp", "f32")
    reduced = _negated_if(_has_sign_bit(angle), fraction * (2 * math.pi / 2**32))
    size = magnitude(angle)
    is_large = compare("OGT", size, _LARGEST_SMALL_ANGLE) & compare("OLT", size, math.inf)
    return is_large.select(reduced, angle)
