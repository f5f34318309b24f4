"""A stage's tiles in shared memory, and the parts of the operands that fill them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.gpu.arguments import GlobalTensor
from compiler_plugin.gpu.copy import copying
from compiler_plugin.gpu.copy.converter import Converter
from compiler_plugin.gpu.schedule.scheduler import Work
from compiler_plugin.gpu.workgroup import Workgroup
from compiler_plugin.ir.control import keep_rolled, loop
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val
from compiler_plugin.spec.tensors import SPARSE_METADATA

_GATHERED_ROWS = 32


class Copied(NamedTuple):
    """A tile that is stored as the stage wants it, and the row of its tensor that is its first."""

    tensor: GlobalTensor
    tile: SharedTile
    row: Val
    #: Where the tile starts along K, from the start of the step.
    k: int


@dataclass(frozen=True)
class Stage:
    """The stage that holds one step of a piece of work. `StagePlan` draws its layout."""

    workgroup: Workgroup
    work: Work
    step: Int

    @property
    def position(self) -> Int:
        """How many stages the pipeline has had before this one."""
        return self.work.position + self.step

    @property
    def previous(self) -> "Stage":
        return replace(self, work=replace(self.work, position=self.position), step=-1)

    def after(self, steps: int) -> "Stage":
        return replace(self, step=self.step + steps)

    def at(self, offset: int) -> Pointer:
        workgroup = self.workgroup
        slot = self.position % workgroup.config.stages
        return workgroup.region("stages") + slot * workgroup.plan.stage.bytes + offset

    def _tile(self, offset: int, element: str, axis: str, columns: int) -> SharedTile:
        plan = self.workgroup.plan
        shape = plan.loaded(axis), columns
        return SharedTile.whole(self.at(offset), element, *shape, plan.target.bank_bytes)

    def panels(self) -> list[dict[str, SharedTile]]:
        """Each panel's tiles, by the axis that their operand's rows lie along."""
        plan, offset = self.workgroup.plan, 0
        panels: list[dict[str, SharedTile]] = [{} for _ in range(plan.stage.panels)]
        for panel, axis in product(panels, plan.stage.panel_axes):
            element = plan.staged.operands[axis].element
            panel[axis] = self._tile(offset, element, axis, plan.mma.panel_k)
            offset += plan.stage.tile_bytes(axis)
        return panels

    def packed(self) -> list[SharedTile]:
        """The left operand's tiles as it is stored, if it is packed."""
        plan, layout, lhs = (
            self.workgroup.plan,
            self.workgroup.plan.stage,
            self.workgroup.plan.problem.lhs,
        )
        if not layout.is_packed:
            return []
        columns = layout.packed_k // lhs.indexing[-1].block
        first, size = (
            layout.panels * layout.panel_stride,
            plan.extent("m") * columns * lhs.bits // 8,
        )
        return [
            self._tile(first + number * size, lhs.element, "m", columns)
            for number in range(plan.config.tile_k // layout.packed_k)
        ]

    def metadata(self) -> SharedTile:
        """The tile of a sparse left operand's metadata."""
        plan = self.workgroup.plan
        columns = plan.config.tile_k // SPARSE_METADATA.block
        return self._tile(plan.stage.operand_bytes - plan.extent("m") * columns, "i8", "m", columns)

    def copied(self) -> Iterator[Copied]:
        """The tiles that need no converting."""
        plan, corner = self.workgroup.plan, self.work.corner
        arguments = self.workgroup.arguments.within(self.work.group)
        (lhs,) = arguments.sources("m")
        for number, tile in enumerate(self.packed()):
            yield Copied(lhs.data, tile, corner["m"], number * plan.stage.packed_k)
        if lhs.metadata and plan.staged.is_sparse:
            yield Copied(lhs.metadata, self.metadata(), corner["m"], 0)
        for number, panel in enumerate(self.panels()):
            for axis in [axis for axis in panel if axis not in plan.pipeline.blocks]:
                for source, tile in arguments.filling(axis, panel[axis]):
                    row = corner[axis]
                    if axis == "n" and plan.mma.ctas > 1:
                        row += self.workgroup.rank * tile.rows
                    yield Copied(source.data, tile, row, number * plan.mma.panel_k)

    def copy_async(self, first_k: Int, thread: Val, threads: int) -> None:
        """One of `threads` starts its share of the `copied` tiles, with `cp.async`."""
        for tensor, tile, row, k in self.copied():
            copying.start(tensor, tile, row, first_k + k, thread, threads)

    def gather_async(self, first_k: Int, thread: Val, threads: int) -> None:
        """Do so for the gathered tiles alone, a few rows at a time, which takes few registers."""
        for tensor, tile, row, k in self.copied():
            if tensor.rows:
                count = math.gcd(tile.rows, _GATHERED_ROWS)
                with loop(0, tile.rows, count) as step:
                    keep_rolled()
                    rows = tile.slice_rows(step.index, count)
                    copying.start(tensor, rows, row + step.index, first_k + k, thread, threads)

    def converters(self, first_k: Int, thread: Val, threads: int) -> Iterator[Converter]:
        """One of `threads`' share of each operand that passes through registers."""
        plan, (panel, *_) = self.workgroup.plan, self.panels()
        arguments = self.workgroup.arguments.within(self.work.group)
        for axis, blocks in plan.pipeline.blocks.items():
            for source, tile in arguments.filling(axis, panel[axis]):
                yield Converter(
                    source,
                    blocks,
                    plan.target,
                    thread,
                    corner=(self.work.corner[axis], first_k),
                    tile=tile,
                    panel_bytes=plan.stage.panel_stride,
                    inside=plan.whole_axes,
                    has_spare_threads=blocks.threads < threads,
                )
