"""Where a thread is: its workgroup's tile, its wave's part of that, and their shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from compiler_plugin.dialects.tiles import ScaleTile, SharedTile
from compiler_plugin.gpu.arguments import Arguments
from compiler_plugin.gpu.schedule.split_k import KRange
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val
from compiler_plugin.planning.pipelined_plan import PipelinedPlan
from compiler_plugin.spec.tensors import SPARSE_METADATA


@dataclass(frozen=True)
class Workgroup:
    plan: PipelinedPlan
    arguments: Arguments
    shared: Pointer
    thread: Val
    wave: Val
    #: The tile's first row and column, by axis.
    corner: dict[str, Val]
    k_range: KRange

    @property
    def lane(self) -> Val:
        return self.thread % self.plan.target.wave_size

    def first_k(self, step: Int) -> Int:
        """Where along K a step starts. Steps count from the start of this workgroup's range."""
        return (step + self.k_range.first) * self.plan.config.tile_k

    def wave_offset(self, axis: str) -> Val:
        """Where this wave's part starts within the tile."""
        across = self.plan.config.groups_n
        index = self.wave // across if axis == "m" else self.wave % across
        return index * self.plan.wave_extent(axis)

    def stage(self, step: Int) -> dict[str, SharedTile]:
        """Each operand's tile for a step of K, by the axis that its rows lie along."""
        plan, config = self.plan, self.plan.config
        start = self.shared + step % config.stages * plan.stage_bytes
        starts = {"m": start, "n": start + plan.tile_bytes("m")}
        depths = {"m": config.tile_k // (1 + plan.staged.is_sparse), "n": config.tile_k}
        return {
            axis: SharedTile.whole(
                starts[axis], element, plan.extent(axis), depths[axis], plan.target.bank_bytes
            )
            for axis, element in plan.elements.items()
        }

    def metadata(self, step: Int) -> SharedTile:
        """The tile of a sparse instruction's metadata, which follows the left operand's values."""
        values, columns = self.stage(step)["m"], self.plan.config.tile_k // SPARSE_METADATA.block
        start = values.start + values.rows * values.row_bytes
        return SharedTile.whole(start, "i8", values.rows, columns)

    def scale_stage(self, step: Int) -> dict[str, ScaleTile]:
        """The scales that the instruction applies. They follow the step's tiles."""
        plan, tiles = self.plan, {}
        offset = step % plan.config.stages * plan.stage_bytes + sum(map(plan.tile_bytes, "mn"))
        for axis, words in plan.scale_words.items():
            start = self.shared + offset
            tiles[axis] = ScaleTile(start, words.stored.element, words.block, 4 * plan.extent(axis))
            offset += words.bytes
        return tiles
