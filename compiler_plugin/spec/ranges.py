"""Bounds on the magnitudes that a format, a product or a sum can have, known at compile time."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from compiler_plugin.spec.formats import E8M0, INTEGERS, MINIFLOATS, WIDE_SCALE, Specials


@dataclass(frozen=True)
class Range:
    """Bounds on a value: if finite and not zero, its magnitude is from `2**low` to `2**high`.

    For a format, `2**low` also divides every value, so the bound holds for sums that cancel.
    """

    low: int = 0
    high: int = 0
    has_infinity: bool = False

    @staticmethod
    def of(format: str) -> Range:
        if integer := INTEGERS.get(format):
            return Range(0, integer.width)
        if narrow := MINIFLOATS.get(format):
            low, high = math.log2(narrow.smallest_subnormal), math.log2(narrow.largest)
            return Range(int(low), math.ceil(high), narrow.specials is Specials.IEEE)
        return _WIDE_FORMATS[format]

    @staticmethod
    def of_value(value: float) -> Range:
        _, exponent = math.frexp(value)
        return Range(exponent - 1, exponent, math.isinf(value))

    @staticmethod
    def product(factors: Iterable[Range]) -> Range:
        total = Range()
        for factor in factors:
            total *= factor
        return total

    def __mul__(self, other: Range) -> Range:
        has_infinity = self.has_infinity or other.has_infinity
        return Range(self.low + other.low, self.high + other.high, has_infinity)

    def __or__(self, other: Range) -> Range:
        """The range of a sum or a difference of a value in this range and one in `other`."""
        has_infinity = self.has_infinity or other.has_infinity
        return Range(min(self.low, other.low), max(self.high, other.high) + 1, has_infinity)

    @property
    def reciprocal(self) -> Range:
        return Range(-self.high, -self.low, has_infinity=True)

    def summed(self, terms: int | None) -> Range:
        """The range of a sum of `terms` values. `None` stands for any 32-bit count."""
        growth = 31 if terms is None else (terms - 1).bit_length()
        return Range(self.low, self.high + growth, self.has_infinity)

    @property
    def fits_f32(self) -> bool:
        """Whether f32 holds every value in the range without overflow or loss of precision."""
        return NORMAL_F32.low <= self.low and self.high <= NORMAL_F32.high


NORMAL_F32 = Range(-126, 127)

_WIDE_FORMATS = {
    "f16": Range(-24, 16, has_infinity=True),
    "bf16": Range(-133, 128, has_infinity=True),
    "f32": Range(-149, 128, has_infinity=True),
    E8M0: Range(-127, 127),
    WIDE_SCALE: Range(-401, 382, has_infinity=True),
}
