"""What every part of the kernel knows about the workgroup that runs it."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.gpu.arguments import Arguments
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.isa.ids import thread_id, workgroup_id
from compiler_plugin.ir.memory import Pointer, allocate_shared
from compiler_plugin.ir.values import Int, Val
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.hopper_plan import WARP, WARPGROUP, HopperPlan
from compiler_plugin.planning.tma import ROW_BYTES, SWIZZLE_ALIGNMENT
from compiler_plugin.spec.tensors import SPARSE_METADATA

#: The producer's warp that the TMA loader leaves free for odd jobs.
SPARE_WARP = 3


@dataclass(frozen=True)
class Workgroup:
    """One thread's view of its workgroup.

    Warpgroup 0 is the producer. The consumers follow it, and then any second producer.
    """

    plan: HopperPlan
    arguments: Arguments
    shared: Pointer
    id: Val
    thread: Val
    warp: Val

    @staticmethod
    def enter(plan: HopperPlan, arguments: Arguments) -> Workgroup:
        shared = allocate_shared(plan.shared_bytes, SWIZZLE_ALIGNMENT)
        # Short of registers, ptxas rereads the thread's number and derives its addresses anew in
        # the main loop. It cannot repeat a shuffle. Consumers that take turns would spill instead.
        thread = thread_id() if plan.takes_turns else nvidia.exchange(thread_id(), 0)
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
    def warpgroup_thread(self) -> Val:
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
    def warpgroup_row(self) -> Int:
        """The row of the tile at which this consumer's rows begin."""
        return self.consumer * self.plan.warpgroup_rows if self.config.groups_m > 1 else 0

    def region(self, name: str) -> Pointer:
        return self.shared + self.plan.shared_offset(name)

    def _stage_start(self, slot: Val) -> Pointer:
        return self.region("stages") + slot * self.plan.stage_bytes

    def stage(self, slot: Val) -> list[dict[str, SharedTile]]:
        """For each panel of a stage, the tiles that wgmma reads there, by their operand's axis."""
        plan, config, tiles = self.plan, self.config, self.plan.staged.problem
        sides = {"m": (tiles.lhs, config.tile_m), "n": (tiles.rhs, config.tile_n)}
        if plan.is_packed:
            del sides["m"]
        start, offset = self._stage_start(slot), 0
        panels: list[dict[str, SharedTile]] = [{} for _ in range(plan.panels)]
        for panel, (axis, (spec, rows)) in product(panels, sides.items()):
            panel[axis] = SharedTile.whole(start + offset, spec.element, rows, plan.panel_k)
            offset += rows * ROW_BYTES
        return panels

    def packed(self, slot: Val) -> list[SharedTile]:
        """A stage's left operand as it is stored, if the plan `is_packed`."""
        plan, config, lhs = self.plan, self.config, self.plan.problem.lhs
        start = self._stage_start(slot) + plan.panels * config.tile_n * ROW_BYTES
        columns = plan.packed_k // lhs.indexing[-1].block
        size = config.tile_m * columns * lhs.bits // 8
        return [
            SharedTile.whole(start + number * size, lhs.element, config.tile_m, columns)
            for number in range(config.tile_k // plan.packed_k * plan.is_packed)
        ]

    def metadata(self, slot: Val) -> SharedTile:
        """The tile of a sparse operand's metadata, which is at the end of the stage."""
        rows, columns = self.config.tile_m, self.config.tile_k // SPARSE_METADATA.block
        start = self._stage_start(slot) + (self.plan.stage_bytes - rows * columns)
        return SharedTile.whole(start, "i8", rows, columns)

    def sync_consumer(self) -> None:
        nvidia.sync_threads(self.warp // 4, WARPGROUP)
