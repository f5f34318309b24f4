"""Online softmax: each step's scores become probabilities, relative to the largest so far."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from iree.compiler import ir
from iree.compiler.dialects.arith import CmpFPredicate

from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.gpu.teams import Team
from compiler_plugin.gpu.widening import Widening
from compiler_plugin.ir.control import any_of, rarely
from compiler_plugin.ir.values import (
    Val,
    apply,
    compare_floats,
    constant,
    fma,
    magnitude,
    vector_of,
)
from compiler_plugin.targets.layouts import LaneLayout

T = TypeVar("T")

#: A value for each of a thread's rows, in order.
ByRow = tuple[Val, ...]

#: From this magnitude on, rounding an exponent could push a probability out of FP8's range.
_HUGE = 2.0**20


def exp2(exponents: Val) -> Val:
    return apply("math.exp2", exponents, fastmath=ir.Attribute.parse("#arith.fastmath<afn>"))


def across_lanes(team: Team, layout: LaneLayout, op: str, own: ByRow) -> ByRow:
    """Finish the reduction of each row, over the lanes that share it."""
    bits = [bit for bit, (_, column) in enumerate(layout.lane_bits) if column]
    return tuple(team.combine(op, value, bits) for value in own)


def spread(like: Fragment, values: ByRow) -> Fragment:
    return like.spread(dict(zip(like.row_offsets, values, strict=True)))


def maxima(scores: Fragment) -> ByRow:
    """The largest of the thread's own scores in each row."""
    return _in_order(scores.reduce("arith.maxnumf"))


def sums_of(probabilities: Fragment) -> ByRow:
    return _in_order(probabilities.reduce("arith.addf", chains=2))


def sums_of_codes(codes: Fragment, widening: Widening) -> ByRow:
    """The sums of probabilities that have been packed in words, added as a tree of f16 pairs."""
    rows: dict[int, list[Val]] = {}
    for corner, atom in codes:
        for (row, _), word in zip(codes.offsets(corner)[::4], atom.elements(), strict=True):
            rows.setdefault(row, []).extend(widening.words(word))
    return tuple(map(widening.pairs.total, _in_order(rows)))


def _in_order(by_row: Mapping[int, T]) -> tuple[T, ...]:
    return tuple(by_row[row] for row in sorted(by_row))


def finite(shift: Val) -> Val:
    """A row's shift, or 0 for a row that has seen no key."""
    return compare_floats(CmpFPredicate.OEQ, shift, -math.inf).select(0.0, shift)


@dataclass(frozen=True)
class Softmax:
    """A thread's running state. A probability is 2 to the power of its exponent less `shifts`."""

    shifts: ByRow
    #: The sum of each row's probabilities, over this thread's own columns.
    totals: ByRow

    @staticmethod
    def start(rows: int) -> "Softmax":
        return Softmax(*((constant(first, "f32"),) * rows for first in (-math.inf, 0.0)))

    def step(
        self, scores: Fragment, tops: ByRow, factors: ByRow, team: Team, headroom: int
    ) -> tuple[Fragment, ByRow, ByRow]:
        """Take scores whose exponents are their multiples by `factors`, and their `maxima`.

        This gives the probabilities, of which the largest so far is 2 to the power of `headroom`;
        the factors by which earlier sums shrink; and the next shifts.
        """
        scores, factors, peaks = _with_peaks(scores, tops, factors, team)
        wanted = (peak - _is_huge(peak).select(0.0, peak.like(headroom)) for peak in peaks)
        shifts = tuple(
            apply("arith.maxnumf", *pair) for pair in zip(self.shifts, wanted, strict=True)
        )
        offsets = tuple(apply("arith.negf", finite(shift)) for shift in shifts)
        shrinks = tuple(exp2(vector_of(self.shifts) + vector_of(offsets)).elements())
        powers = scores.map(
            lambda *terms: exp2(fma(*terms)), spread(scores, factors), spread(scores, offsets)
        )
        return powers, shrinks, shifts

    def after(self, shifts: ByRow, shrinks: ByRow, sums: ByRow) -> "Softmax":
        """The state after a step, whose probabilities have these sums."""
        return Softmax(shifts, tuple(map(fma, self.totals, shrinks, sums)))


def _is_huge(exponent: Val) -> Val:
    return compare_floats(CmpFPredicate.OGT, magnitude(exponent), _HUGE)


def _with_peaks(
    scores: Fragment, own: ByRow, factors: ByRow, team: Team
) -> tuple[Fragment, ByRow, ByRow]:
    """The scores and their factors, with the largest exponent of each row.

    A factor is applied beforehand only if it is not positive, or if the exponents are huge.
    """

    def largest(own: ByRow) -> ByRow:
        return across_lanes(team, scores.layout, "arith.maxnumf", own)

    def multiplied() -> tuple[Fragment, ByRow, ByRow]:
        def exponent(score: Val, factor: Val) -> Val:
            is_masked = compare_floats(CmpFPredicate.OEQ, score, -math.inf)
            # A bias of the least f32 must stay finite.
            product = apply("arith.maximumf", score * factor, score.like(-3.0e38))
            return is_masked.select(score, product)

        exponents = scores.map(exponent, spread(scores, factors))
        return exponents, tuple(factor.like(1.0) for factor in factors), largest(maxima(exponents))

    tops = largest(own)
    peaks = tuple(top * factor for top, factor in zip(tops, factors, strict=True))
    is_odd = any_of(
        *(compare_floats(CmpFPredicate.ULE, factor, 0.0) for factor in factors),
        *(_is_huge(finite(top) * factor) for top, factor in zip(tops, factors, strict=True)),
    )
    assert is_odd is not None
    return rarely(team.count(is_odd) > 0, multiplied, (scores, factors, peaks))
