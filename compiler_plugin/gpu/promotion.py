"""Adds partial sums into true f32 totals, applying block scales on the way."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from compiler_plugin.gpu.epilogue.scaling import any_outside
from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.ir.values import Val, apply, fma, magnitude, vector_of
from compiler_plugin.planning.range_checks import RangeChecks, Window
from compiler_plugin.spec.ranges import NORMAL_F32

_SMALLEST_F32 = 2.0**-149


@dataclass(frozen=True)
class BlockScales:
    """A thread's scales for one interval of K, by offset from its first row and first column.

    Offsets that share a scale hold the same `Val`, and then share its products.
    """

    rows: Mapping[int, Val] | None = None
    columns: Mapping[int, Val] | None = None


def offsets_along(fragment: Fragment, axis: int) -> Sequence[int]:
    """The rows (axis 0) or columns (axis 1) that a thread holds, from its first."""
    return sorted({offset[axis] for corner, _ in fragment for offset in fragment.offsets(corner)})


def promote(
    total: Fragment, partial: Fragment, scales: BlockScales, checks: RangeChecks
) -> Fragment:
    """`total + partial * scales`, at one instruction an element where the scales allow."""
    if scales.rows is None and scales.columns is None:
        return total + partial

    @cache
    def floor(scale: Val) -> Val:
        smallest = scale.like(_SMALLEST_F32)
        is_never_zero = checks.zero_scale_axis is None
        return smallest if is_never_zero else apply("arith.minnumf", magnitude(scale), smallest)

    @cache
    def combined(row: Val | None, column: Val | None) -> Val:
        first, *rest = (scale for scale in (row, column) if scale is not None)
        if not (rest and checks.multiplies_scales):
            return first * rest[0] if rest else first
        # A product that underflows is kept from zero, so that it leaves a trace in any sum that it
        # matters to. A block of zeros leaves none, although its scale is often tiny.
        product = fma(first, rest[0], floor(rest[0] if checks.zero_scale_axis == "n" else first))
        if checks.has_bounded_partials:
            return product
        # Here that trace need not be tiny, so it is a NaN.
        is_subnormal = any_outside([product], Window(NORMAL_F32.low, None))
        assert is_subnormal is not None
        return is_subnormal.select(math.nan, product)

    def scale(row: int, column: int) -> Val:
        return combined(
            None if scales.rows is None else scales.rows[row],
            None if scales.columns is None else scales.columns[column],
        )

    factors = [vector_of([scale(*at) for at in partial.offsets(corner)]) for corner, _ in partial]
    return total.with_atoms(list(map(fma, partial.atoms, factors, total.atoms)))
