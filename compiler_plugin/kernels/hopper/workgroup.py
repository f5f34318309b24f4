"""What every part of the kernel knows about the workgroup that runs it."""

from __future__ import annotations

from dataclasses import dataclass

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.ir.memory import Pointer, allocate_shared
from compiler_plugin.ir.values import Int, Val
from compiler_plugin.kernels import nvidia
from compiler_plugin.kernels.arguments import Arguments
from compiler_plugin.kernels.kernel import thread_id, workgroup_id
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.hopper_plan import (
    ROW_BYTES,
    SWIZZLE_ALIGNMENT,
    WARP,
    WARPGROUP,
    HopperPlan,
)

#: The producer's warp that the TMA loader leaves free for odd jobs.
SPARE_WARP = 3


@dataclass(frozen=True)
class Workgroup:
    """Warpgroup 0 is the producer. The consumers follow it, and then any second producer."""

    plan: HopperPlan
    arguments: Arguments
    shared: Pointer
    id: Val
    thread: Val
    warp: Val

    @staticmethod
    def enter(plan: HopperPlan, arguments: Arguments) -> Workgroup:
        shared = allocate_shared(plan.shared_bytes, SWIZZLE_ALIGNMENT)
        thread = thread_id()
        return Workgroup(
            plan, arguments, shared, workgroup_id(), thread, nvidia.uniform(thread // WARP)
        )

    @property
    def config(self) -> KernelConfig:
        return self.plan.config

    @property
    def rank(self) -> Int:
        """This workgroup's place in its cluster."""
        return self.id % self.config.cluster if self.config.cluster > 1 else 0

    @property
    def lane(self) -> Val:
        return self.thread % WARP

    @property
    def group_thread(self) -> Val:
        return self.thread % WARPGROUP

    @property
    def is_producer(self) -> Val:
        if self.config.producers == 1:
            return self.warp < 4
        return self.warp - 4 >= 4 * self.plan.consumers

    @property
    def consumer(self) -> Val:
        """Which consumer this thread's warpgroup is."""
        return self.warp // 4 - 1

    @property
    def group_row(self) -> Int:
        """The row of the tile at which this consumer's rows begin."""
        return self.consumer * self.plan.group_rows if self.config.groups_m > 1 else 0

    def region(self, name: str) -> Pointer:
        return self.shared + self.plan.shared_offset(name)

    def stage(self, slot: Val) -> list[dict[str, SharedTile]]:
        """For each panel of a stage, the two operands' tiles by axis."""
        plan, config, tiles = self.plan, self.config, self.plan.staged.problem
        start = self.region("stages") + slot * plan.stage_bytes

        def panel(lhs: Pointer) -> dict[str, SharedTile]:
            rhs = lhs + config.tile_m * ROW_BYTES
            return {
                "m": SharedTile.whole(lhs, tiles.lhs.element, config.tile_m, plan.panel_k),
                "n": SharedTile.whole(rhs, tiles.rhs.element, config.tile_n, plan.panel_k),
            }

        return [panel(start + number * plan.panel_bytes) for number in range(plan.panels)]

    def sync_consumer(self) -> None:
        nvidia.sync_threads(self.warp // 4, WARPGROUP)
