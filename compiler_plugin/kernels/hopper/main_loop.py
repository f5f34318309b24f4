"""A consumer's main loop: multiplies the stages of one piece of work."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from iree.compiler.dialects import llvm, nvvm

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.ir.control import loop
from compiler_plugin.ir.values import Val, vector_of
from compiler_plugin.kernels import nvidia
from compiler_plugin.kernels.fragments import Fragment, matmul
from compiler_plugin.kernels.hopper.ring import Ring
from compiler_plugin.kernels.hopper.scales import ScaleRing
from compiler_plugin.kernels.hopper.schedulers import Work
from compiler_plugin.kernels.hopper.workgroup import Workgroup
from compiler_plugin.kernels.promotion import promote


@dataclass(frozen=True)
class MainLoop:
    group: Workgroup
    ring: Ring

    def run(self, work: Work, issued: Callable[[], None]) -> Fragment:
        """This warpgroup's sums. `issued` is called once it has no more for the tensor cores."""
        if self.group.plan.promotes:
            sums = self._promoting(work)
            issued()
            return sums
        return self._chained(work, issued)

    def _acquire(self, position: Val) -> tuple[SharedTile, SharedTile]:
        group = self.group
        self.ring.wait_until_full(position)
        if group.config.loader == "copy":
            nvidia.fence_shared_for_async()
        stage = group.stage(self.ring.slot(position))
        return stage["m"].slice_rows(group.group_row, group.plan.group_rows), stage["n"]

    def _chained(self, work: Work, issued: Callable[[], None]) -> Fragment:
        """Sums stay in the tensor cores, and each stage is issued before the last has finished."""
        lane = self.group.lane
        first = matmul(*self._acquire(work.position), self.group.plan.instruction.accumulator)
        with loop(1, work.steps, carry=first) as step:
            position = work.position + step.index
            step.carry = matmul(*self._acquire(position), step.carry)
            nvvm.wgmma_wait_group_sync_aligned(1)
            self.ring.release(position - 1, lane)
        issued()
        sums = _finished(step.carry)
        self.ring.release(work.position + work.steps - 1, lane)
        return sums

    def _promoting(self, work: Work) -> Fragment:
        """Sums move to f32 after each interval of K, while another warpgroup multiplies."""
        plan, scale_ring = self.group.plan, ScaleRing(self.group)
        layout, height, depth = (
            plan.instruction.accumulator,
            plan.instruction.m,
            plan.scale_interval,
        )
        slabs = (Fragment.zeros(layout, height, plan.config.tile_n),) * (plan.group_rows // height)
        turns = list(product(range(scale_ring.intervals), range(len(slabs))))
        with loop(0, work.steps, carry=slabs) as step:
            position = work.position + step.index
            a, b = self._acquire(position)
            totals = list(step.carry)
            for interval, slab in turns:
                if (interval, slab) != turns[0]:
                    # This passes at once, but its branch stops ptxas from starting the next wgmma
                    # in the middle of the last promotion, for which there are no registers.
                    self.ring.wait_until_full(position)
                rows, k = a.slice_rows(slab * height, height), interval * depth
                scales = scale_ring.read(position, interval, totals[slab], slab * height)
                partial = _finished(matmul(rows.slice_k(k, depth), b.slice_k(k, depth), layout))
                if (interval, slab) == turns[-1]:
                    self.ring.release(position, self.group.lane)
                totals[slab] = _pinned(promote(totals[slab], partial, scales))
            step.carry = tuple(totals)
        return Fragment.stack(step.carry)


def _finished(sums: Fragment) -> Fragment:
    """Wait for wgmma, and give back `sums` as values that cannot be used any earlier."""
    nvvm.wgmma_wait_group_sync_aligned(0)
    return _pinned(sums)


def _pinned(sums: Fragment) -> Fragment:
    """`sums`, through empty statements across which LLVM moves neither their making nor use."""

    def pin(value: Val) -> Val:
        statement = llvm.InlineAsmOp(value.type, [value.raw], "", "=f,0", has_side_effects=True)
        return Val(statement.result)

    return sums.with_atoms([vector_of(list(map(pin, atom.elements()))) for atom in sums.atoms])
