"""A consumer's operands in a full stage, and the matrix instructions that multiply them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Protocol

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from compiler_plugin.dialects.tiles import ScaleTile, SparseTile, Tile
from compiler_plugin.gpu.fragments import Fragment, matmul
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.mma.sparse import metadata_words
from compiler_plugin.gpu.stage import Stage
from compiler_plugin.ir.values import vector_of
from compiler_plugin.targets.layouts import LaneLayout, Offset

#: Gives some of a consumer's rows of an operand: from a first row, so many rows, from a first K of
#: the stage, so much of K.
Rows = Callable[[int, int, int, int], Tile]


class Operands:
    """The operands in a stage whose loads have landed, as one consumer sees them."""

    def __init__(
        self, stage: Stage, elsewhere: Mapping[str, Rows], scales: Mapping[str, ScaleTile]
    ) -> None:
        """`elsewhere` has any operand that the panels lack. The instruction applies `scales`."""
        self.stage, self._elsewhere, self._scales = stage, elsewhere, scales
        self._panels, self._tile = stage.panels(), cache(self._build)

    def read(
        self, corner: Offset, shape: Offset, first: int, depth: int
    ) -> Iterator[list[ir.Value]]:
        """Both operands of a piece of the consumer's sums, for each panel in `depth` from `first`.

        Each tile is read once, where it is first asked for.
        """
        length = min(depth, self.stage.workgroup.plan.mma.panel_k)
        for k in range(first, first + depth, length):
            yield [self._tile(*side, k, length) for side in zip("mn", corner, shape, strict=True)]

    def multiply(
        self, corner: Offset, shape: Offset, first: int, depth: int, onto: Fragment | LaneLayout
    ) -> Fragment:
        """Multiply what `read` gives, with one group of instructions for each panel."""
        for a, b in self.read(corner, shape, first, depth):
            onto = sums = matmul(a, b, onto)
        return sums

    def _build(self, axis: str, first: int, count: int, k: int, depth: int) -> ir.Value:
        workgroup, mma = self.stage.workgroup, self.stage.workgroup.plan.mma
        if axis in self._elsewhere:
            tile = self._elsewhere[axis](first, count, k, depth)
        else:
            panel = self._panels[k // mma.panel_k][axis]
            own = panel.slice_rows(workgroup.offset(axis), mma.extent(axis))
            tile = own.slice_rows(first, count).slice_k(k % mma.panel_k, depth)
        if axis not in self._scales:
            return tile.build()
        return self._scales[axis].slice_rows(workgroup.offset(axis) + first).apply_to(tile.build())


def whole_tiles(
    stage: Stage, scales: Mapping[str, ScaleTile], k: int, depth: int
) -> list[ir.Value]:
    """Both operands for an issuer, with the rows that all its workgroups hold between them."""
    mma, values = stage.workgroup.plan.mma, []
    for axis, own in stage.panels()[k // mma.panel_k].items():
        tile = replace(own, rows=own.rows * mma.ctas).slice_k(k % mma.panel_k, depth).build()
        values.append(scales[axis].apply_to(tile) if scales else tile)
    return values


def sparse_rows(stage: Stage) -> Rows:
    """Read all of a stage's metadata now, since wgmma starves other reads of shared memory."""
    workgroup, plan = stage.workgroup, stage.workgroup.plan
    own, instruction = (workgroup.offset("m"), plan.mma.extent("m")), plan.mma.instruction
    metadata, tiles = stage.metadata().slice_rows(*own), []
    for number, values in enumerate(stage.packed()):
        part = metadata.slice_k(number * values.columns // 4, values.columns // 4)
        words = metadata_words(part, workgroup.consumer_thread, instruction)
        tiles.append(SparseTile(values.slice_rows(*own), words))

    def rows(first: int, count: int, k: int, depth: int) -> SparseTile:
        number, within = divmod(k, plan.stage.packed_k)
        return tiles[number].slice_rows(first, count).slice_k(within, depth, instruction.depth)

    return rows


class Issued(Protocol):
    """A plan that says whether its instructions run on after they have been issued."""

    @property
    def is_async(self) -> bool: ...


def finished(mma: Issued, sums: Fragment, behind: int = 0) -> Fragment:
    """Wait for the instructions that make `sums`, but not for the groups issued `behind` them."""
    if mma.is_async:
        nvvm.wgmma_wait_group_sync_aligned(behind)
    return pinned(mma, sums)


def pinned(mma: Issued, sums: Fragment) -> Fragment:
    """Keep LLVM from moving the work on `sums` in among instructions that run in the background."""
    if not mma.is_async:
        return sums
    return sums.with_atoms([vector_of(list(map(nvidia.pinned, a.elements()))) for a in sums.atoms])
