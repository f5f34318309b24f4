"""Adds partial sums into true f32 totals, applying block scales on the way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from compiler_plugin.ir.values import Val, fma, vector_of
from compiler_plugin.kernels.fragments import Fragment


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


def promote(total: Fragment, partial: Fragment, scales: BlockScales) -> Fragment:
    """`total + partial * scales`, at one instruction an element where scales allow."""
    if scales.rows is None and scales.columns is None:
        return total + partial

    @cache
    def combined(row: Val | None, column: Val | None) -> Val:
        first, *rest = (each for each in (row, column) if each is not None)
        return first * rest[0] if rest else first

    def scale(row: int, column: int) -> Val:
        return combined(
            None if scales.rows is None else scales.rows[row],
            None if scales.columns is None else scales.columns[column],
        )

    factors = [vector_of([scale(*at) for at in partial.offsets(corner)]) for corner, _ in partial]
    return total.with_atoms(list(map(fma, partial.atoms, factors, total.atoms)))
