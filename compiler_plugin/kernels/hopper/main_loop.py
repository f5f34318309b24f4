"""A consumer's main loop: multiplies the stages of one piece of work."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from iree.compiler.dialects import llvm, nvvm

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.ir.control import loop, when
from compiler_plugin.ir.values import Val, constant, vector_of
from compiler_plugin.kernels import nvidia
from compiler_plugin.kernels.fragments import Fragment, matmul
from compiler_plugin.kernels.hopper.ring import Ring
from compiler_plugin.kernels.hopper.scales import ScaleRing
from compiler_plugin.kernels.hopper.schedulers import Work
from compiler_plugin.kernels.hopper.workgroup import Workgroup
from compiler_plugin.kernels.promotion import promote
from compiler_plugin.targets.layouts import LaneLayout

Operands = tuple[SharedTile, SharedTile]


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

    def _acquire(self, position: Val, seen_full: Val | None = None) -> list[Operands]:
        """Wait for a stage, and give this warpgroup's operands in each of its panels."""
        group = self.group
        with when(None if seen_full is None else seen_full ^ 1):
            self.ring.wait_until_full(position)
        if group.plan.consumers_fence:
            nvidia.fence_shared_for_async()
        panels = group.stage(self.ring.slot(position))
        return [(p["m"].slice_rows(group.group_row, group.plan.group_rows), p["n"]) for p in panels]

    def _chained(self, work: Work, issued: Callable[[], None]) -> Fragment:
        """Sums stay in the tensor cores, and each stage is issued before the last has finished."""
        plan, lane = self.group.plan, self.group.lane

        def multiply(position: Val, onto: Fragment | LaneLayout) -> Fragment:
            for a, b in self._acquire(position):
                onto = sums = matmul(a, b, onto)
            return sums

        first = multiply(work.position, plan.instruction.accumulator)
        with loop(1, work.steps, carry=first) as step:
            position = work.position + step.index
            step.carry = multiply(position, step.carry)
            nvvm.wgmma_wait_group_sync_aligned(plan.panels)
            self.ring.release(position - 1, lane)
        issued()
        sums = _finished(step.carry)
        self.ring.release(work.position + work.steps - 1, lane)
        return sums

    def _promoting(self, work: Work) -> Fragment:
        """Sums move to f32 after each interval of K, while another warpgroup multiplies."""
        plan = self.group.plan
        slab = Fragment.zeros(plan.instruction.accumulator, plan.instruction.m, plan.config.tile_n)
        with loop(0, work.steps, carry=((slab,) * plan.slabs, constant(0, "i1"))) as step:
            position, (totals, seen_full) = work.position + step.index, step.carry
            intervals = [
                (a.slice_k(k, plan.scale_interval), b.slice_k(k, plan.scale_interval))
                for a, b in self._acquire(position, seen_full)
                for k in range(0, plan.panel_k, plan.scale_interval)
            ]
            step.carry = self._promote_stage(position, intervals, list(totals))
        return Fragment.stack(step.carry[0])

    def _promote_stage(
        self, position: Val, intervals: list[Operands], totals: list[Fragment]
    ) -> tuple[tuple[Fragment, ...], Val]:
        """The new totals, and whether the next stage has been seen to be full.

        A narrow tile's wgmmas are too short to hide their own latency, so a stage's run as one
        batch. A wide tile has registers for only one partial sum, which its slabs use in turn.
        """
        plan, scale_ring = self.group.plan, ScaleRing(self.group)
        layout, height = plan.instruction.accumulator, plan.instruction.m
        turns = list(product(range(len(intervals)), range(len(totals))))

        def multiply(a: SharedTile, b: SharedTile, slab: int) -> Fragment:
            return matmul(a.slice_rows(slab * height, height), b, layout)

        for batch in [turns] if plan.overlaps_intervals else [[turn] for turn in turns]:
            if batch[0] != turns[0]:
                # This passes at once, but its branch stops ptxas from starting the next wgmma
                # in the middle of the last promotion.
                self.ring.wait_until_full(position)
            running = [multiply(*intervals[interval], slab) for interval, slab in batch]
            # wgmma starves other reads of shared memory, so issue it before waiting for them.
            nvidia.sync_warp()
            scales = [scale_ring.read(position, i, totals[s], s * height) for i, s in batch]
            if batch[-1] == turns[-1]:
                next_is_full = self.ring.is_full(position + 1)
            for number, (interval, slab) in enumerate(batch):
                partial = _finished(running[number], behind=len(batch) - 1 - number)
                if (interval, slab) == turns[-1]:
                    self.ring.release(position, self.group.lane)
                totals[slab] = _pinned(promote(totals[slab], partial, scales[number]))
        return tuple(totals), next_is_full


def _finished(sums: Fragment, behind: int = 0) -> Fragment:
    """Wait for the matmul that makes `sums`, but not for those issued `behind` it."""
    nvvm.wgmma_wait_group_sync_aligned(behind)
    return _pinned(sums)


def _pinned(sums: Fragment) -> Fragment:
    """`sums`, through empty statements across which LLVM moves neither their making nor use."""

    def pin(value: Val) -> Val:
        tied = "=f,0" if value.is_float else "=r,0"
        statement = llvm.InlineAsmOp(value.type, [value.raw], "", tied, has_side_effects=True)
        return Val(statement.result)

    return sums.with_atoms([vector_of(list(map(pin, atom.elements()))) for atom in sums.atoms])
