"""A tile of sums in registers, and the multiplication that produces it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

from iree.compiler import ir
from iree.compiler.dialects import linalg

from compiler_plugin.dialects import indexed, tiles
from compiler_plugin.dialects.tiles import RegisterTile, TensorTile
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import (
    Int,
    Val,
    apply,
    constant,
    vector_of,
    vector_type,
    weighted_bits,
)
from compiler_plugin.targets.layouts import LaneLayout, Offset


@dataclass(frozen=True)
class Fragment:
    """A thread's share of a `rows` x `columns` tile: a vector for each atom, row by row."""

    layout: LaneLayout
    rows: int
    columns: int
    atoms: tuple[Val, ...]

    @staticmethod
    def zeros(layout: LaneLayout, rows: int, columns: int, element: str = "f32") -> Fragment:
        zero = constant(0, _atom_type(layout, element))
        return Fragment(layout, rows, columns, (zero,) * _atom_count(layout, rows, columns))

    @staticmethod
    def stack(parts: Sequence[Fragment]) -> Fragment:
        """Join fragments one above the other."""
        atoms = tuple(atom for part in parts for atom in part.atoms)
        return replace(parts[0], rows=sum(part.rows for part in parts), atoms=atoms)

    @staticmethod
    def beside(parts: Sequence[Fragment]) -> Fragment:
        """Join fragments side by side."""
        tops = range(0, parts[0].rows, parts[0].layout.shape[0])
        atoms = tuple(a for top in tops for part in parts for a in part.slice_rows(top, 1).atoms)
        return replace(parts[0], columns=sum(part.columns for part in parts), atoms=atoms)

    def __iter__(self) -> Iterator[tuple[Offset, Val]]:
        """Each atom, with the row and column at which it starts."""
        height, width = self.layout.shape
        corners = product(range(0, self.rows, height), range(0, self.columns, width))
        return zip(corners, self.atoms, strict=True)

    def __add__(self, other: Fragment) -> Fragment:
        return self.with_atoms([a + b for a, b in zip(self.atoms, other.atoms, strict=True)])

    def times(self, factor: float) -> Fragment:
        return self if factor == 1 else self.with_atoms([atom * factor for atom in self.atoms])

    def with_atoms(self, atoms: Sequence[Val]) -> Fragment:
        return replace(self, atoms=tuple(atoms))

    def slice_rows(self, first: int, count: int) -> Fragment:
        atoms = tuple(atom for (row, _), atom in self if first <= row < first + count)
        return replace(self, rows=count, atoms=atoms)

    def offsets(self, corner: Offset) -> list[Offset]:
        """Where an atom's registers lie, from the thread's first element of the tile."""
        return [(corner[0] + row, corner[1] + column) for row, column in self.layout.registers]

    @property
    def row_offsets(self) -> list[int]:
        """The rows that a thread has elements of, from its first."""
        return sorted({row for corner, _ in self for row, _ in self.offsets(corner)})

    def spread(self, by_row: Mapping[int, Val]) -> Fragment:
        """The fragment of this shape in which each element is the value of its row."""
        vector = cache(lambda top: vector_of([by_row[row] for row, _ in self.offsets((top, 0))]))
        return self.with_atoms([vector(row) for (row, _), _ in self])

    def map(self, function: Callable[..., Val], *others: Fragment) -> Fragment:
        """Apply a function to each atom, and to those of other fragments of the same shape."""
        return self.with_atoms(list(map(function, self.atoms, *(one.atoms for one in others))))

    def reduce(self, op: str, chains: int = 4) -> dict[int, Val]:
        """Reduce the thread's own elements of each row, in some chains that do not wait."""
        running: dict[int, list[Val]] = {}
        for (row, _), element in self._elements().items():
            own = running.setdefault(row, [])
            own.append(apply(op, own.pop(0), element) if len(own) == chains else element)
        return {row: functools.reduce(partial(apply, op), own) for row, own in running.items()}

    def _elements(self) -> dict[Offset, Val]:
        pairs = (zip(self.offsets(corner), atom.elements(), strict=True) for corner, atom in self)
        return {offset: element for atom in pairs for offset, element in atom}

    def relabelled(self, weights: Sequence[int]) -> Fragment:
        """The same registers, taken to hold other columns: bit `i` of one is worth `weights[i]`."""
        layout = self.layout.relabelled(weights)
        width = layout.shape[1]
        moved = {
            (row, column // width * width + weighted_bits(column % width, weights)): element
            for (row, column), element in self._elements().items()
        }
        shape = Fragment.zeros(layout, self.rows, self.columns)
        return shape.with_atoms(
            [vector_of([moved[at] for at in shape.offsets(c)]) for c, _ in shape]
        )

    def runs(self, row: int, most: int) -> Iterator[tuple[int, Val]]:
        """A row's vectors of up to `most` neighbouring elements, each with its first column."""
        length = min(most, self.layout.run(1))
        for corner, atom in self:
            for number, (own, column) in list(enumerate(self.offsets(corner)))[::length]:
                if own == row:
                    yield column, atom.slice(number, length)

    def slice_columns(self, first: int, count: int) -> Fragment:
        atoms = tuple(atom for (_, column), atom in self if first <= column < first + count)
        return replace(self, columns=count, atoms=atoms)

    def as_operand(self, element: str) -> RegisterTile:
        """Codes in `LaneLayout.operand_weights`' layout, as a matrix instruction's left operand."""
        words = [word for atom in self.atoms for word in atom.regroup("i32").elements()]
        atoms = tuple(vector_of(words[first : first + 4]) for first in range(0, len(words), 4))
        return RegisterTile(element, self.rows, self.columns, atoms)


def _atom_type(layout: LaneLayout, element: str) -> ir.Type:
    return vector_type(len(layout.registers), element)


def _atom_count(layout: LaneLayout, rows: int, columns: int) -> int:
    return rows // layout.shape[0] * (columns // layout.shape[1])


def first_element(layout: LaneLayout, lane: Int) -> tuple[Int, Int]:
    """The row and column of a lane's first register."""
    rows, columns = ([bit[axis] for bit in layout.lane_bits] for axis in (0, 1))
    return weighted_bits(lane, rows), weighted_bits(lane, columns)


def _sums_type(a: ir.Value, b: ir.Value) -> ir.Type:
    element = ops.type_named("f32" if Val(a).is_float else "i32")
    return tensors.tensor_type([a.type.shape[0], b.type.shape[0]], element)


def matmul_in_place(a: ir.Value, b: ir.Value, onto: TensorTile) -> None:
    """Add `a @ b.T` to sums in tensor memory. One thread does this for the whole tile."""
    initial = onto.build(_sums_type(a, b))
    tile = linalg.matmul(a, b, outs=[initial], indexing_maps=indexed.tile_maps())
    ops.create(tiles.SPLIT, [tile])


def matmul(a: ir.Value, b: ir.Value, onto: Fragment | LaneLayout) -> Fragment:
    """`onto + a @ b.T`, by all of a layout's lanes together. A bare layout stands for zeros."""
    type = _sums_type(a, b)
    (rows, columns), element = type.shape, str(type.element_type)
    if isinstance(onto, Fragment):
        layout, initial = onto.layout, tiles.join(onto.atoms, type.shape)
    else:
        layout, initial = onto, constant(0, type).raw
    tile = linalg.matmul(a, b, outs=[initial], indexing_maps=indexed.tile_maps())
    atoms = tiles.split(tile, _atom_type(layout, element), _atom_count(layout, rows, columns))
    return Fragment(layout, rows, columns, atoms)
