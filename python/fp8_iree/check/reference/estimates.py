"""Arrays whose elements each have a value and a range, and the rounding that widens the range."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from fp8_iree.runtime.dtypes import NUMPY_TYPES

Array = np.ndarray[Any, Any]

_SMALLEST_NORMAL_F32 = 2.0**-126


@dataclass(frozen=True)
class Estimate:
    """A tensor's reference values, each with the range in which a right result lies.

    Floats are held as float64, and integers, i1 too, as sign-extended int64. `value` rounds only
    where the program casts. Any right implementation gives something from `low` to `high`. A NaN at
    one end leaves that end open, and means that a NaN is right too, as next to FP8's overflow.
    """

    value: Array
    low: Array
    high: Array

    @staticmethod
    def exactly(value: Any) -> Estimate:
        array = np.asarray(value)
        return Estimate(array, array, array)

    @staticmethod
    def of(array: Any, element: str) -> Estimate:
        """An exact estimate of an array that has the numpy type for `element`."""
        if is_float(element):
            return Estimate.exactly(np.asarray(array).astype(np.float64))
        return Estimate.exactly(wrap(np.asarray(array).astype(np.int64), element))

    @property
    def is_exact(self) -> bool:
        return self.low is self.high

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def radius(self) -> Array:
        reach = np.fmax(self.high - self.value, self.value - self.low)
        return np.where(np.isfinite(self.value), reach, 0.0)

    def __int__(self) -> int:
        return int(self.value.item())

    def map(self, function: Callable[[Array], Any]) -> Estimate:
        """Apply a function that is non-decreasing, or that only moves elements."""
        return moved(lambda arrays: function(arrays[0]), [self])

    def widened(self, slack: Array | float) -> Estimate:
        slack = np.where(np.isfinite(self.value), slack, 0.0)
        return Estimate(self.value, self.low - slack, self.high + slack)


def is_float(element: str) -> bool:
    return element.startswith(("f", "bf"))


def width(element: str) -> int:
    return 64 if element == "index" else int(re.findall(r"\d+", element)[0])


def is_narrow(element: str) -> bool:
    return is_float(element) and width(element) <= 8


def wrap(integers: Array, element: str) -> Array:
    """Truncate integers to the width of `element`, and sign-extend them to int64."""
    spare = 64 - width(element)
    return integers.astype(np.int64) << spare >> spare


def unsigned(integers: Array, element: str) -> Array:
    return integers.astype(np.uint64) & np.uint64((1 << width(element)) - 1)


def nearest(floats: Array, element: str) -> Array:
    return np.asarray(floats).astype(NUMPY_TYPES[element]).astype(np.float64)


def moved(function: Callable[[list[Array]], Any], estimates: Sequence[Estimate]) -> Estimate:
    """Like `Estimate.map`, but for a function of several operands."""
    if all(estimate.is_exact for estimate in estimates):
        return Estimate.exactly(function([estimate.value for estimate in estimates]))
    parts = zip(
        *((estimate.value, estimate.low, estimate.high) for estimate in estimates), strict=True
    )
    return Estimate(*(np.asarray(function(list(arrays))) for arrays in parts))


def at_corners(function: Callable[..., Any], operands: Sequence[Estimate]) -> Estimate:
    """Apply a function at the corners of its operands' ranges, over which it must be monotonic."""
    value = np.asarray(function(*(operand.value for operand in operands)))
    if all(operand.is_exact for operand in operands):
        return Estimate.exactly(value)
    ends = [
        (operand.value,) if operand.is_exact else (operand.low, operand.high)
        for operand in operands
    ]
    corners = [value, *(function(*corner) for corner in product(*ends))]
    # `fmin` skips a NaN and `maximum` keeps it, so both a number and a NaN stay possible.
    low, high = reduce(np.fmin, corners), reduce(np.maximum, corners)
    if value.dtype.kind == "f":
        # The function may turn an operand's open end into either end of its own range.
        is_open = sum(np.isnan(operand.low) | np.isnan(operand.high) for operand in operands)
        low = np.where((is_open > 0) & ~np.isnan(value), -np.inf, low)
    return Estimate(value, low, high)


def rounded(estimate: Estimate, element: str, is_cast: bool = False) -> Estimate:
    """Round an estimate to the type `element`.

    A compiler may skip a rounding to more than 8 bits, so the range then holds both outcomes.
    """
    if not is_float(element) or element == "f64":
        return estimate
    narrow = estimate.map(lambda array: nearest(array, element))
    if is_narrow(element):
        if narrow.is_exact:
            return narrow
        # Ends that both overflow still hold the value between them.
        is_lost = np.isnan(narrow.low) & np.isnan(narrow.high) & ~np.isnan(narrow.value)
        return Estimate(narrow.value, np.where(is_lost, -np.inf, narrow.low), narrow.high)
    if estimate.is_exact and np.array_equal(narrow.value, estimate.value, equal_nan=True):
        low = high = narrow.value
    else:
        low, high = np.minimum(estimate.low, narrow.low), np.maximum(estimate.high, narrow.high)
    # Hardware may flush subnormals to zero.
    flushes = (np.abs(estimate.value) < _SMALLEST_NORMAL_F32) & (estimate.value != 0)
    if flushes.any():
        low = np.where(flushes, np.minimum(low, 0), low)
        high = np.where(flushes, np.maximum(high, 0), high)
    return Estimate((narrow if is_cast else estimate).value, low, high)
