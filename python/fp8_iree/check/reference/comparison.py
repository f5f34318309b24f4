"""Judges a result against the reference's, element by element."""

from dataclasses import dataclass

import numpy as np

from fp8_iree.check.reference.estimates import Array, Estimate
from fp8_iree.runtime.dtypes import MLIR_NAMES

#: The relative radius of a typical element's range beyond which the range could hide a wrong scale.
_WIDE = 0.02


@dataclass(frozen=True)
class Comparison:
    """The verdict on one result, with a sentence about it for the user."""

    passed: bool
    #: The L2 norm of the error over that of the reference, where both are finite.
    relative_error: float
    summary: str


def compare(actual: Array, expected: Estimate) -> Comparison:
    actual = np.asarray(actual)
    if actual.shape != expected.shape:
        return Comparison(False, np.inf, f"has shape {actual.shape}, not {expected.shape}")
    with np.errstate(all="ignore"):
        got = Estimate.of(actual, MLIR_NAMES[actual.dtype]).value
        low, high = expected.low, expected.high
        in_range = ~((got < low) | (got > high) | (np.isnan(low) & np.isnan(high)))
        right = np.where(np.isnan(got), np.isnan(low) | np.isnan(high), in_range)
        finite = np.isfinite(got) & np.isfinite(expected.value)
        error = np.linalg.norm((got - expected.value)[finite])
        relative = float(error and error / np.linalg.norm(expected.value[finite]))
    if right.all():
        summary = f"matches float64 (relative error {relative:.1e})"
        if (reach := _typical_reach(expected)) > _WIDE:
            summary += f", but a typical element could be {reach:.0%} off and still match"
        return Comparison(True, relative, summary)
    first = tuple(map(int, np.argwhere(~right)[0]))
    return Comparison(
        False,
        relative,
        f"differs from float64 in {np.count_nonzero(~right)} of {right.size} elements "
        f"(relative error {relative:.1e}); {list(first)} is {got[first]:.9g}, "
        f"outside {low[first]:.9g} to {high[first]:.9g}",
    )


def _typical_reach(expected: Estimate) -> float:
    """The median, over the elements, of the range's radius relative to the value."""
    counted = np.isfinite(expected.value) & (expected.value != 0)
    if expected.is_exact or not counted.any():
        return 0.0
    with np.errstate(all="ignore"):
        return float(np.median(expected.radius[counted] / np.abs(expected.value[counted])))
