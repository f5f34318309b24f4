"""Computes again the sums that left f32's range only because their scales came last.

A thread reads both operands from global memory and scales each term before adding it, as the
program does. That is thousands of times slower than the main loop, and real data never needs it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from iree.compiler.dialects import arith

from compiler_plugin.dialects import sparsity
from compiler_plugin.gpu import widening
from compiler_plugin.gpu.arguments import Arguments, GlobalTensor, Sizes, Source
from compiler_plugin.gpu.epilogue.scaling import any_outside
from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.ir import exponents
from compiler_plugin.ir.control import all_of, any_of, keep_rolled, loop, loop_while, rarely
from compiler_plugin.ir.values import (
    Int,
    Val,
    apply,
    as_val,
    compare_floats,
    constant,
    fma,
    magnitude,
    vector_of,
    weighted_bits,
)
from compiler_plugin.planning.range_checks import HARMLESS_GAIN, RangeChecks, Window
from compiler_plugin.spec.formats import WIDE_SCALE

_Predicate = arith.CmpFPredicate

#: A sum below this power of two may have lost terms, or bits of them, to underflow.
_TINY_EXPONENT = -96
#: A sum that awaits its turn is this NaN, plus the exponent that it is to be given.
_PENDING = 0x7FC0_8000


def _is_not_finite(value: Val) -> Val:
    return compare_floats(_Predicate.UEQ, magnitude(value), math.inf)


def any_not_finite(sums: Sequence[Val]) -> Val:
    """Whether a sum is infinite or NaN, at one instruction for two. Huge sums may count too."""
    pairs = list(zip_longest(sums[::2], sums[1::2], fillvalue=sums[0]))
    # Independent chains, so that no instruction waits for the one before.
    chains = [constant(0, "f32")] * min(4, len(pairs))
    for number, pair in enumerate(pairs):
        chains[number % len(chains)] = fma(*pair, chains[number % len(chains)])
    return _is_not_finite(sum(chains[1:], start=chains[0]))


def any_tiny(sums: Sequence[Val], or_zero: bool) -> Val:
    is_tiny = any_outside(sums, Window(_TINY_EXPONENT, None, admits_zero=not or_zero))
    assert is_tiny is not None
    return is_tiny


@dataclass(frozen=True)
class Recomputer:
    """Recomputes sums of one thread's fragment, whose first element is at `row` and `column`."""

    arguments: Arguments
    #: The index of the right operand whose sums these are.
    number: int
    row: Val
    column: Val
    #: Whether the result at a row and a column is stored. `None` if that is certain.
    is_stored: Callable[[Sizes], Val | None]

    def mended(self, sums: Fragment, checks: RangeChecks) -> Fragment:
        """The sums as they would be with no limit on the range of the steps before them."""
        if not checks.multiplies_scales:
            return self._recomputed(sums, _is_not_finite, lambda _: as_val(0))

        def is_lost(value: Val) -> Val:
            return _is_not_finite(value) | any_tiny([value], or_zero=False)

        # Rows of zeros come this far, and no further.
        elements = [element for atom in sums.atoms for element in atom.elements()]
        any_lost = any_not_finite(elements) | any_tiny(elements, or_zero=False)
        return rarely(any_lost, lambda: self._recomputed(sums, is_lost, lambda _: as_val(0)), sums)

    def times_power_of_four(
        self, sums: Fragment, powers: Sequence[Val], checks: RangeChecks
    ) -> Fragment:
        """Each atom of the `mended` sums times 4 to its `powers`, with no limit in between."""
        atoms, tests = [], []
        for atom, power in zip(sums.atoms, powers, strict=True):
            is_lost = _is_not_finite(atom)
            is_tiny = compare_floats(_Predicate.OLT, magnitude(atom), 2.0**_TINY_EXPONENT)
            if checks.multiplies_scales:
                is_lost |= is_tiny & compare_floats(_Predicate.ONE, atom, 0.0)
            if checks.may_underflow:
                is_lost |= is_tiny & (
                    apply("arith.maxsi", power, power.like(0)) >= HARMLESS_GAIN // 2
                )
            scaled = exponents.times_power_of_four(atom, power)
            atoms.append(is_lost.select((power + _PENDING).bitcast("f32"), scaled))
            tests += is_lost.elements()
        marked = sums.with_atoms(atoms)

        def fill() -> Fragment:
            return self._recomputed(
                marked,
                lambda value: compare_floats(_Predicate.UNO, value, 0.0),
                lambda value: value.bitcast("i32") - _PENDING,
            )

        return rarely(any_of(*tests), fill, marked)

    def _recomputed(
        self, sums: Fragment, is_lost: Callable[[Val], Val], power_of: Callable[[Val], Val]
    ) -> Fragment:
        """Recompute the lost sums in a loop.

        Registers cannot be indexed, so each iteration takes the first sum and appends its result.
        """
        elements = tuple(element for atom in sums.atoms for element in atom.elements())
        with loop(0, len(elements), carry=elements) as trip:
            keep_rolled()
            first, *rest = trip.carry
            position = self._position(sums, trip.index)
            is_wanted = all_of(is_lost(first), self.is_stored(position))
            result = rarely(is_wanted, lambda: self._sum(position, power_of(first)), first)
            trip.carry = *rest, result
        size = len(sums.layout.registers)
        starts = range(0, len(elements), size)
        return sums.with_atoms([vector_of(trip.carry[start : start + size]) for start in starts])

    def _position(self, sums: Fragment, element: Val) -> dict[str, Int]:
        layout, size = sums.layout, len(sums.layout.registers)
        (height, width), across = layout.shape, sums.columns // layout.shape[1]
        atom, register = element // size, element % size
        row, column = (
            weighted_bits(register, [b[a] for b in layout.register_bits]) for a in (0, 1)
        )
        return {
            "m": self.row + atom // across * height + row,
            "n": self.column + atom % across * width + column,
        }

    def _sum(self, position: Sizes, power: Val) -> Val:
        """Compute one sum, a scaled term at a time.

        The loop ends at the first NaN, which is soon where a whole row is NaN.
        """
        sources = self.arguments.sources("m")[0], self.arguments.sources("n")[self.number]
        matmul = self.arguments.matmul
        zero_formats = [
            str(side.zero.type) if side.zero else None for side in (matmul.lhs, matmul.rhs)
        ]

        def goes_on(state: tuple[Val, Val]) -> Val:
            k, total = state
            return (k < self.arguments.sizes["k"]) & compare_floats(_Predicate.ORD, total, 0.0)

        with loop_while(goes_on, carry=(as_val(0), constant(0, "f32"))) as step:
            k, total = step.carry
            at, factors, exponent = {**position, "k": k}, [], power
            for source, zero_format in zip(sources, zero_formats, strict=True):
                factors.append(_centred(source, zero_format, at))
                if source.scale and source.scale.spec.element == WIDE_SCALE:
                    scale = exponents.from_wide_scale(source.scale.at(at).load(WIDE_SCALE))
                    factors.append(scale.mantissa)
                    exponent += scale.exponent
                elif source.scale:
                    factors.append(_number(source.scale, at))
            term = exponents.product(factors)
            exponent = exponents.limited(term.exponent + exponent)
            total += exponents.times_power_of_four(term.mantissa, exponent)
            step.carry = k + 1, total
        return step.carry[1]


def _code(tensor: GlobalTensor, position: Sizes) -> Val:
    """An element's bits, at the low end of an i32."""
    spec = tensor.spec
    code = tensor.at(position).load(f"i{max(spec.bits, 8)}").to("i32")
    if spec.packing > 1 and spec.indexing:
        last = spec.indexing[-1]
        code >>= as_val(position[last.axis]) // last.block % 2 * 4
    return code


def _number(tensor: GlobalTensor, position: Sizes) -> Val:
    return widening.as_f32(_code(tensor, position), tensor.spec.element)


def _centred(source: Source, zero_format: str | None, position: Sizes) -> Val:
    """An operand's `code - zero`, as an f32."""
    if source.metadata:
        k = as_val(position["k"])
        places = sparsity.ordered(_code(source.metadata, position)) >> (k & 4)
        first, second = (
            _code(source.data, {**position, "k": k // 4 * 4 + step}) for step in (0, 2)
        )
        code = sparsity.spread(first, second, places) >> k % 4 * 8
        return widening.as_f32(code, source.data.spec.element)
    value = _number(source.data, position)
    if isinstance(source.zero, Val) and zero_format:
        return value - widening.as_f32(
            source.zero.bitcast(f"i{source.zero.type.width}"), zero_format
        )
    return (
        value - _number(source.zero, position) if isinstance(source.zero, GlobalTensor) else value
    )
