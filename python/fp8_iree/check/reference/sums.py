"""Sums of products, through BLAS, with the error that an accumulator may add to them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from fp8_iree.check.reference.estimates import Array, Estimate, at_corners
from fp8_iree.runtime.devices import is_simulator

#: How much of K a tensor core sums before a precise kernel moves the sum to f32.
_PROMOTION_INTERVAL = 128


class Accumulation(Enum):
    """The precision of the accumulator, which decides how much error a sum is allowed."""

    #: No error, for data whose sums fit in any accumulator, such as small integers.
    EXACT = auto()
    F32 = auto()
    #: Tensor cores that keep about 13 fraction bits, in the two `accumulate` modes.
    PRECISE = auto()
    FAST = auto()

    @staticmethod
    def of(target: str, accumulate: str = "precise", device: str | None = None) -> Accumulation:
        """The accumulation of a target and mode. The simulator rounds no more than a CPU."""
        is_plain = target == "cpu" or is_simulator(device)
        return Accumulation.F32 if is_plain else Accumulation[accumulate.upper()]


def merged(factors: Sequence[Estimate]) -> list[Estimate]:
    """Multiply each scale into an operand that covers it, which leaves BLAS a plain matmul."""
    largest_first = sorted(factors, key=lambda factor: -factor.value.size)
    kept = largest_first[:1]
    for factor in largest_first[1:]:
        covers = [np.broadcast_shapes(other.shape, factor.shape) == other.shape for other in kept]
        if any(covers) and len(kept) > 1:
            at = covers.index(True)
            kept[at] = at_corners(np.multiply, [kept[at], factor])
        else:
            kept.append(factor)
    return kept


def sum_of_products(
    factors: Sequence[Estimate], sizes: Sequence[int], summed: Sequence[int], mode: Accumulation
) -> Estimate:
    """Sum the product of `factors` over the loops `summed`, with the error that `mode` allows.

    Every factor has an axis for each loop, of that loop's size or of 1. So has the result.
    """

    def contract(arrays: Sequence[Array]) -> Array:
        return _contract(arrays, sizes, summed)

    values = [factor.value for factor in factors]
    total = Estimate.exactly(contract(values))
    is_exact = all(factor.is_exact for factor in factors)
    if total.value.dtype.kind != "f":
        return total
    if is_exact and mode is Accumulation.EXACT:
        return total
    magnitude = contract([np.abs(value) for value in values])
    slack = np.zeros(total.shape)
    if not is_exact:
        slack += contract([np.abs(factor.value) + factor.radius for factor in factors]) - magnitude

    terms = math.prod(sizes[axis] for axis in summed)
    if mode is not Accumulation.EXACT:
        slack += 2.0**-23 * (math.sqrt(terms) + 4) * magnitude
    if mode in (Accumulation.PRECISE, Accumulation.FAST) and len(factors) > 1:
        runs = max(1, terms / _PROMOTION_INTERVAL) if mode is Accumulation.FAST else 1
        spread = np.sqrt(contract([value * value for value in values]))
        slack += _truncation(np.abs(total.value), magnitude, spread, runs)
    total = total.widened(np.maximum(slack, 0))
    # A norm takes the root of such a sum, so its range must not reach below zero.
    is_square = len(values) == 2 and np.array_equal(values[0], values[1])
    if is_square or all((factor.low >= 0).all() for factor in factors):
        return Estimate(total.value, np.maximum(total.low, 0), total.high)
    return total


def _truncation(total: Array, magnitude: Array, spread: Array, runs: float) -> Array:
    """The error that tensor cores make by truncating each product at the running sum's last bit.

    The worst case would hide a wrong scale, so this is a model, with a margin of two or more over
    an H100's bias and of ten standard deviations over its noise. Losses pile up as far as the
    products share a sign, and otherwise walk at random.
    """
    shared_sign = np.divide(total, magnitude, out=np.zeros(total.shape), where=magnitude > 0)
    bias = 2.0**-10 * total * (1 + 4 * (runs - 1) * shared_sign)
    error: Array = bias + 2.0**-9 * math.sqrt(runs) * spread + 2.0**-13 * magnitude
    return error


def _contract(arrays: Sequence[Array], sizes: Sequence[int], summed: Sequence[int]) -> Array:
    spans = [[axis for axis, size in enumerate(array.shape) if size != 1] for array in arrays]
    read = {axis for span in spans for axis in span}
    kept = sorted(read - set(summed))
    arguments = [part for pair in zip(map(np.squeeze, arrays), spans, strict=True) for part in pair]
    repeats = math.prod(sizes[axis] for axis in summed if axis not in read)
    total: Array = np.asarray(np.einsum(*arguments, kept, optimize=True) * repeats)
    return total.reshape([size if axis in kept else 1 for axis, size in enumerate(sizes)])
