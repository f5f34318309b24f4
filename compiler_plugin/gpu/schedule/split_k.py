"""Split-K: several workgroups each sum a range of one tile's K, and the ranges are then added.

They are always added in the same order, so the result has the same bits on every run.
"""

from typing import ClassVar

from compiler_plugin.gpu.arguments import Sizes, WorkspaceAccess
from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.isa.nvidia import Barrier
from compiler_plugin.gpu.schedule.grouped_order import most_tiles
from compiler_plugin.gpu.schedule.partial_sums import PartialSums
from compiler_plugin.gpu.schedule.persistent import StaticScheduler
from compiler_plugin.gpu.schedule.scheduler import Finish, TileScheduler, Work
from compiler_plugin.ir.control import keep_rolled, loop, when
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val, as_val, widened
from compiler_plugin.planning.parts.schedulers import SUM_BYTES
from compiler_plugin.planning.plan import GemmPlan

#: Up to this many atoms a thread, the splits' loads may all be in flight together.
_MOST_UNROLLED_ATOMS = 2


class ClusterSplitK(StaticScheduler):
    """A cluster takes one tile, and adds its sums in its first workgroup's shared memory."""

    @classmethod
    def clusters_for(cls, plan: GemmPlan, sizes: Sizes) -> Int:
        return most_tiles(plan.problem, plan.tiling, sizes)

    @property
    def _received(self) -> Barrier:
        return Barrier(self.workgroup.region("sums_barrier"))

    def initialise(self) -> None:
        self._received.initialise(arrivals=1)

    def combine(self, work: Work, sums: Fragment, finish: Finish) -> None:
        slots, start = PartialSums.of(self.workgroup), self.workgroup.region("partial_sums")
        rank, received = as_val(self.workgroup.rank), self._received
        with when(rank > 0):
            remote = Barrier(nvidia.in_workgroup(received.at, 0))
            for at, atom in slots.places(nvidia.in_workgroup(start, 0), rank - 1, sums):
                remote.send(atom.bitcast("f32"), to=at)
        with when(rank.equals(0)):
            with when(self.workgroup.multiplying_thread.equals(0)):
                received.arrive_expecting(self.plan.split.received_bytes)
            received.wait(parity=as_val(0))
            for slot in range(self.plan.config.split_k - 1):
                sums = slots.add(start, slot, sums)
            finish(sums)


class SplitKSums(TileScheduler):
    """The second of two dispatches, which adds the sums that `SplitKShares` left in a workspace."""

    workspace_access: ClassVar[WorkspaceAccess] = "read"

    @classmethod
    def workspace_words(cls, plan: GemmPlan, sizes: Sizes) -> Int:
        return most_tiles(plan.problem, plan.tiling, sizes) * plan.split.partial_sums

    def _slots(self, work: Work) -> tuple[PartialSums, Pointer]:
        """A tile's slots in the workspace, one for each split, and where they start."""
        slots, workspace = PartialSums.of(self.workgroup), self.workgroup.arguments.workspace
        assert workspace
        return slots, workspace + widened(work.tile) * (self.plan.split.partial_sums * SUM_BYTES)

    def combine(self, work: Work, sums: Fragment, finish: Finish) -> None:
        slots, start = self._slots(work)
        with loop(0, self.plan.config.split_k, carry=sums) as split:
            if len(sums.atoms) > _MOST_UNROLLED_ATOMS:
                keep_rolled()
            split.carry = slots.add(start, split.index, split.carry)
        finish(split.carry)


class SplitKShares(SplitKSums):
    """The first of two dispatches, in which neighbouring workgroups share a tile's steps evenly."""

    workspace_access = "write"

    @classmethod
    def clusters_for(cls, plan: GemmPlan, sizes: Sizes) -> Int:
        return super().clusters_for(plan, sizes) * plan.config.split_k

    @property
    def _tile(self) -> Val:
        return self.workgroup.id // self.plan.config.split_k

    @property
    def _split(self) -> Val:
        return self.workgroup.id % self.plan.config.split_k

    def _steps(self, steps: Int) -> tuple[Int, Int]:
        split, splits = self._split, self.plan.config.split_k
        first, end = (number * steps // splits for number in (split, split + 1))
        return first, end - first

    def combine(self, work: Work, sums: Fragment, finish: Finish) -> None:
        slots, start = self._slots(work)
        slots.store(start, self._split, sums)
