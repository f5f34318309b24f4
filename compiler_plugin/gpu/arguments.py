"""What a kernel is given: sizes, and pointers to tensors in global memory."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from compiler_plugin.dialects.computation import Computation
from compiler_plugin.dialects.indexed import swizzled_offset
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.ir.expressions import Load
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val, ceil_div, minimum, widened
from compiler_plugin.spec.tensors import TensorSpec, block_along

#: A value for each of the axes, or for some of them. In a kernel these are 32 bits wide.
Sizes = Mapping[str, Int]
#: A kernel that writes a workspace has no other result. The next reads or updates it.
WorkspaceAccess = Literal["write", "read", "update"]


@dataclass(frozen=True)
class Group:
    """The matrix of a batch, or the group of rows, that a tile belongs to."""

    number: Int = 0
    #: If this is set, the group has only the rows from `first` up to `end` along this axis. Other
    #: groups' rows may still be read.
    axis: str | None = None
    first: Int = 0
    end: Int = 0


@dataclass(frozen=True)
class GlobalTensor:
    start: Pointer
    spec: TensorSpec
    sizes: Sizes
    #: The number of the group or batch element whose matrix is addressed, if the tensor is a stack.
    group: Int = 0
    #: If the tensor is gathered, the row of it that each position along its first axis reads.
    rows: "GlobalTensor | None" = None

    def extent(self, dimension: int) -> Int:
        dim = self.spec.indexing[dimension]
        return dim.period or ceil_div(self.sizes[dim.axis], dim.block)

    @property
    def stacked_rows(self) -> Int:
        """The number of rows in all the matrices of the stack together."""
        counts = [ceil_div(self.sizes["g"], dim.block) for dim in self.spec.stack]
        return math.prod(counts, start=self.extent(0))

    @property
    def first_row(self) -> Int:
        """The row of the whole stack at which this group's matrix starts."""
        return self.group // self.spec.stack[0].block * self.extent(0) if self.spec.stack else 0

    @property
    def row_bytes(self) -> Int:
        return widened(self._stored_extent(-1)) * self._stored_bytes

    @property
    def bytes(self) -> Int:
        """The size in bytes of the whole matrix, or of the whole stack of matrices."""
        return widened(self.stacked_rows) * self.row_bytes

    @property
    def _stored_bytes(self) -> int:
        return self.spec.bits * self.spec.packing // 8

    def _stored_extent(self, dimension: int) -> Int:
        dim = self.spec.stored_indexing[dimension]
        return dim.period or ceil_div(self.sizes[dim.axis], dim.block)

    def at(self, position: Sizes) -> Pointer:
        """The element for a position in the matmul, or the byte that it shares with another.

        Axes that the tensor lacks are ignored.
        """
        return self.start + self.offset(position)

    def offset(self, position: Sizes) -> Int:
        """How many bytes after the tensor's start `at` points."""
        if self.spec.is_swizzled:
            row, column = (widened(position[dim.axis] // dim.block) for dim in self.spec.indexing)
            return swizzled_offset(row, column, widened(self.extent(1)))
        offset: Int = 0
        position = {"g": self.group, **position}
        if self.rows:
            (axis,) = self.rows.spec.axes
            inside = minimum(position[axis], self.sizes[axis] - 1)
            position[axis] = self.rows.at({axis: inside}).load("i32", invariant=True)
        for dimension, dim in enumerate(self.spec.stored_indexing):
            along = position[dim.axis]
            index = widened(along % dim.period if dim.period else along // dim.block)
            if dimension:
                index = offset * widened(self._stored_extent(dimension)) + index
            offset = index
        return offset * self._stored_bytes

    def bytes_along_row(self, position: Int) -> Int:
        """How far into a row a position lies, which is the start of a stored element."""
        return position // self.spec.stored_indexing[-1].block * self._stored_bytes

    def run_along(self, axis: str, wanted: int) -> int:
        """How many neighbours along `axis` make one aligned vector, up to `wanted`."""
        is_scattered = self.rows and axis in self.rows.spec.axes
        if is_scattered or block_along(self.spec.indexing[-1:], axis) != 1:
            return 1
        size = self.extent(-1)
        run = min(wanted, 128 // self.spec.bits)
        while run > 1 and not (isinstance(size, int) and size % run == 0):
            run //= 2
        return run


@dataclass(frozen=True)
class Source:
    """The tensors that make up one operand: its codes, and any scale, zero point and metadata."""

    data: GlobalTensor
    scale: GlobalTensor | None = None
    zero: GlobalTensor | Val | None = None
    metadata: GlobalTensor | None = None


@dataclass(frozen=True)
class Arguments:
    op: Computation
    sizes: Sizes
    #: Everything in `op.operands`. Scalars are passed by value.
    operands: Mapping[Load, GlobalTensor | Val]
    results: tuple[GlobalTensor, ...]
    workspace: Pointer | None = None
    group: Group = Group()

    def within(self, group: Group) -> "Arguments":
        """The arguments as one group sees them, with each stack pointing at that group's matrix."""
        operands = {
            read: replace(operand, group=group.number)
            if isinstance(operand, GlobalTensor)
            else operand
            for read, operand in self.operands.items()
        }
        results = tuple(replace(result, group=group.number) for result in self.results)
        return replace(self, operands=operands, results=results, group=group)

    def has_result_at(self, axis: str, position: Val) -> Val:
        """Whether a row or a column lies inside the result, and belongs to this group."""
        if axis == self.group.axis:
            return position - self.group.first < self.group.end - self.group.first
        return position < self.sizes[axis]

    @property
    def matmul(self) -> ScaledMatmul:
        assert isinstance(self.op, ScaledMatmul)
        return self.op

    @property
    def matrices(self) -> list[GlobalTensor]:
        """The results that have a value for each element."""
        return [
            t for t, result in zip(self.results, self.op.results, strict=True) if result.is_matrix
        ]

    def tensor(self, read: Load) -> GlobalTensor:
        tensor = self.operands[read]
        assert isinstance(tensor, GlobalTensor)
        return tensor

    def sources(self, axis: str) -> list[Source]:
        """The operands whose rows lie along `axis`: the left one, or the right ones."""
        matmul = self.matmul
        operands = [matmul.lhs] if axis == "m" else matmul.rights
        return [
            Source(
                self.tensor(operand.data),
                self.tensor(operand.scale) if operand.scale else None,
                self.operands[operand.zero] if operand.zero else None,
                self.tensor(operand.metadata) if operand.metadata else None,
            )
            for operand in operands
        ]

    def filling(self, axis: str, tile: SharedTile) -> Iterator[tuple[Source, SharedTile]]:
        """Each of `sources` with its rows of a tile. A pair has the same rows of both, in turn."""
        sources = self.sources(axis)
        rows = tile.rows // len(sources)
        return ((source, tile.slice_rows(i * rows, rows)) for i, source in enumerate(sources))
