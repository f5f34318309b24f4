"""Multiplies a fragment of sums by scales, however large or small those are.

Ordinary scales take the plain multiplications. If one lies outside its window, each scale is first
reduced to its mantissa and the exponents are moved to the sums. That changes no bit of a result
that was in range, so a result never depends on which way its neighbours made the thread go.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from iree.compiler.dialects import arith

from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.ir import exponents
from compiler_plugin.ir.control import any_of
from compiler_plugin.ir.values import Val, compare_floats, magnitude, vector_of
from compiler_plugin.planning.range_checks import Window
from compiler_plugin.targets.layouts import Offset

_Predicate = arith.CmpFPredicate


@dataclass(frozen=True)
class Scale:
    """One factor for every element of a fragment. Elements that share a value hold it once."""

    values: tuple[Val, ...]
    #: For each atom, and each of its registers, an index into `values`.
    places: tuple[tuple[int, ...], ...]
    divides: bool = False

    @staticmethod
    def of(sums: Fragment, value_at: Callable[[Offset], Val], divides: bool = False) -> Scale:
        """Collect a scale's values. `value_at` gives the same `Val` for elements that share one."""
        numbers: dict[Val, int] = {}
        places = tuple(
            tuple(numbers.setdefault(value_at(at), len(numbers)) for at in sums.offsets(corner))
            for corner, _ in sums
        )
        return Scale(tuple(numbers), places, divides)

    def vector(self, atom: int) -> Val:
        return vector_of([self.values[place] for place in self.places[atom]])

    def split(self) -> tuple[Scale, Scale]:
        """The mantissas and the exponents, as `exponents.split` gives them."""
        mantissas, powers = zip(
            *(exponents.split(v, self.divides) for v in self.values), strict=True
        )
        return replace(self, values=mantissas), replace(self, values=powers)


def any_outside(values: Iterable[Val], window: Window | None) -> Val | None:
    """Whether one of the f32 `values` lies outside `window`. `None` if none can. A NaN does not."""
    tests = []
    for value in values if window else ():
        assert window
        if window.high is not None:
            tests.append(compare_floats(_Predicate.OGT, magnitude(value), 2.0**window.high))
        if window.low is not None and window.admits_zero:
            # Doubling drops the sign, and then zero wraps round to the largest integer.
            tests.append((value.bitcast("i32") << 1) - 1 < (window.low + 127 << 24) - 1)
        elif window.low is not None:
            tests.append(compare_floats(_Predicate.OLT, magnitude(value), 2.0**window.low))
    return any_of(*tests)


def total_exponents(powers: Sequence[Scale], atoms: int) -> list[Val]:
    """For each atom, the sum of the scales' exponents."""
    return [exponents.total([power.vector(atom) for power in powers]) for atom in range(atoms)]


def rebalanced(sums: Fragment, scales: Sequence[Scale]) -> tuple[Fragment, tuple[Scale, ...]]:
    """Sums and scales with the same products, whose scales are all near 1."""
    mantissas, powers = zip(*(scale.split() for scale in scales), strict=True)
    moved = map(exponents.times_power_of_four, sums.atoms, total_exponents(powers, len(sums.atoms)))
    return sums.with_atoms(list(moved)), mantissas
