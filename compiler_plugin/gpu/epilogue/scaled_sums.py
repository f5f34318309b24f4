"""An epilogue's `fp8.scale`, for a strip of a thread's sums at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce

from compiler_plugin.dialects.scaling import Factor, Scaled, within
from compiler_plugin.gpu.epilogue import recomputing, scaling
from compiler_plugin.gpu.epilogue.recomputing import Recomputer
from compiler_plugin.gpu.epilogue.scaling import Scale
from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.gpu.teams import Team
from compiler_plugin.ir import expressions
from compiler_plugin.ir.control import any_of, rarely
from compiler_plugin.ir.expressions import Accumulator, Expr, Load
from compiler_plugin.ir.values import Val, apply, fma
from compiler_plugin.planning.range_checks import RangeChecks

_NARROWEST_STRIP = 32


def strip_columns(sums: Fragment, factors: int) -> int:
    """The columns that share one branch. A thread holds all their scales in registers across it."""
    if not factors:
        return sums.columns
    registers = len(sums.atoms) * len(sums.layout.registers)
    return 128 if registers <= 128 else _NARROWEST_STRIP


def any_extreme(
    factors: Sequence[Factor], values_of: Callable[[Factor], Sequence[Val]], checks: RangeChecks
) -> Val | None:
    """Whether one of the factors' values lies outside its window. `None` if none can."""
    windows = (checks.epilogue_window(f.range, f.divides, len(factors)) for f in factors)
    pairs = zip(factors, windows, strict=True)
    return any_of(*(scaling.any_outside(values_of(f), window) for f, window in pairs if window))


@dataclass(frozen=True)
class RangeWatch:
    """Which range checks a kernel needs, and the outcome of those that it has already made."""

    checks: RangeChecks = field(default_factory=RangeChecks)
    #: How many neighbouring columns shared their block scales in the main loop.
    scale_span: int = 1
    #: Whether any factor of an `fp8.scale` is outside its window, if the kernel has looked.
    has_extreme_factor: Val | None = None
    #: False where the kernel has already moved the exponents of extreme factors to the sums.
    checks_factors: bool = True

    def may_recompute(self, factors: int) -> bool:
        return self.checks.multiplies_scales or self.checks.needs_finite_sums(factors)

    def any_lost(self, sums: Fragment, factors: int) -> Val | None:
        """A quick test of whether one of the sums may have left the range.

        A product of block scales that did so shows in every sum that shares it, or else is lost in
        their rounding. So one of those sums speaks for the rest.
        """
        span = math.gcd(self.scale_span, _NARROWEST_STRIP if factors else 0)
        elements = [
            pair
            for corner, atom in sums
            for pair in zip(sums.offsets(corner), atom.elements(), strict=True)
        ]
        sample = [value for (_, column), value in elements if column % span == 0]
        checks_all = self.checks.needs_finite_sums(factors)
        is_lost = recomputing.any_not_finite(
            [value for _, value in elements] if checks_all else sample
        )
        if self.checks.multiplies_scales:
            is_lost |= recomputing.any_tiny(sample, or_zero=span > 1)
        return is_lost


def separable_factors(epilogue: Sequence[Expr], watch: RangeWatch) -> dict[Load, Factor]:
    """The epilogue's factors, if they and the sums can be rebalanced before it starts.

    For that, each factor must be an f32 input, and no factor or sum may have any other use.
    """
    scalings = within(epilogue)
    factors = {factor.expr: factor for scaled in scalings for factor in scaled.factors}
    sums = [scaled.value for scaled in scalings]
    others = [node.operands for node in expressions.nodes(epilogue) if not Scaled.read(node)]
    used_otherwise = set(epilogue).union(*others, filter(None, (s.addend for s in scalings)))
    is_separable = (
        all(isinstance(value, Accumulator) for value in sums)
        and len(set(sums)) == len(sums)
        and used_otherwise.isdisjoint([*sums, *factors])
        and all(factors[f.expr] == f for scaled in scalings for f in scaled.factors)
        and not watch.may_recompute(len(factors))
    )
    reads = {read: factor for read, factor in factors.items() if isinstance(read, Load)}
    return reads if is_separable and len(reads) == len(factors) else {}


@dataclass(frozen=True)
class ScaledSums:
    """Sums and scales whose product can be taken in any order without leaving the range."""

    sums: Fragment
    scales: tuple[Scale, ...]

    @staticmethod
    def of(
        sums: Fragment,
        scales: Sequence[Scale],
        is_extreme: Val | None,
        watch: RangeWatch,
        recomputer: Recomputer | None,
        team: Team,
    ) -> "ScaledSums":
        """Check the sums and scales, and rebalance them if need be.

        `recomputer` is given where the sums themselves may have left the range.
        """

        def rebalance() -> ScaledSums:
            if recomputer is None:
                return ScaledSums(*scaling.rebalanced(sums, scales))
            if not scales:
                return ScaledSums(recomputer.mended(sums, watch.checks), ())
            parts = [scale.split() for scale in scales]
            powers = [power for _, power in parts]
            totals = scaling.total_exponents(powers, len(sums.atoms))
            moved = recomputer.times_power_of_four(sums, totals, watch.checks)
            return ScaledSums(moved, tuple(mantissa for mantissa, _ in parts))

        is_lost = watch.any_lost(sums, len(scales)) if recomputer else None
        if (needs_care := any_of(is_extreme, is_lost)) is not None:
            needs_care = team.any_in_warp(needs_care)
        return rarely(needs_care, rebalance, ScaledSums(sums, tuple(scales)))

    def product(self, atom: int, addend: Val | None) -> Val:
        """One atom of the scaled sums, plus any `addend`."""
        above, below = (
            [scale.vector(atom) for scale in self.scales if scale.divides == side]
            for side in (False, True)
        )
        value = self.sums.atoms[atom]
        if above:
            factor = reduce(_divide, below, reduce(Val.__mul__, above))
            return value * factor if addend is None else fma(value, factor, addend)
        value = _divide(value, reduce(Val.__mul__, below)) if below else value
        return value if addend is None else value + addend


def _divide(dividend: Val, divisor: Val) -> Val:
    return apply("arith.divf", dividend, divisor)
