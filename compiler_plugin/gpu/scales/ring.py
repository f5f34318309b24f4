"""Block scales on their way through shared memory, in a ring beside the stages."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from compiler_plugin.gpu import promotion
from compiler_plugin.gpu.arguments import GlobalTensor
from compiler_plugin.gpu.fragments import Fragment, first_element
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.promotion import BlockScales
from compiler_plugin.gpu.scales.scales import Codes, ScaleReader, Scales
from compiler_plugin.gpu.schedule.scheduler import Work
from compiler_plugin.ir.control import all_of, loop, when
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val, minimum, vector_type
from compiler_plugin.planning.parts.scales import ScaleRingPlan, ScaleRun
from compiler_plugin.spec.tensors import block_along
from compiler_plugin.targets.layouts import Offset


@dataclass(frozen=True)
class ScaleRing(Scales):
    """A ring of block scales, guarded by the stages' barriers.

    A slot holds both operands' scales for one interval of K.
    """

    plan: ScaleRingPlan

    def _slot(self, position: Val, interval: Int) -> Pointer:
        plan = self.workgroup.plan
        slot = (position * plan.mma.intervals + interval) % self.plan.slots
        return self.workgroup.region("scales") + slot * self.plan.slot_bytes

    def fetch(self, work: Work, step: Val, thread: Val, threads: int) -> None:
        """At every few steps, start copying the scales of the next batch of intervals."""
        plan = self.workgroup.plan
        for axis in self.plan.runs:
            runs = list(self._runs(work, axis))
            batch = self.plan.batch(runs[0][1].spec)
            ahead = thread % batch
            interval = step * plan.mma.intervals + ahead
            is_due = (step % (batch // plan.mma.intervals)).equals(0)
            with when(is_due & (interval < work.steps * plan.mma.intervals)):
                slot = self._slot(work.position + step, ahead)
                k = (interval + work.first_step * plan.mma.intervals) * plan.mma.interval
                entries = thread // batch, threads // batch
                for run, tensor in runs:
                    self._copy_run(axis, run, tensor, slot, work.corner[axis], k, *entries)

    def _runs(self, work: Work, axis: str) -> Iterator[tuple[ScaleRun, GlobalTensor]]:
        """The part of an axis's run of scales that belongs to each operand along that axis."""
        run = self.plan.runs[axis]
        sources = self.workgroup.arguments.within(work.group).sources(axis)
        count = run.count // len(sources)
        for number, source in enumerate(sources):
            assert source.scale
            yield ScaleRun(run.offset + number * count, count, run.span), source.scale

    def _copy_run(
        self,
        axis: str,
        run: ScaleRun,
        tensor: GlobalTensor,
        slot: Pointer,
        corner: Val,
        k: Val,
        first: Val,
        stride: int,
    ) -> None:
        """Copy every `stride`-th of one operand's scales for a tile, starting from the `first`.

        A block past the edge gets the last one's scale. Its codes may be the next group's, and with
        a scale of zero their sums would look as if they had underflowed.
        """
        evenly_spaced = block_along(tensor.spec.indexing, axis) == 1 and not tensor.rows
        start = tensor.at({axis: corner + first * run.span, "k": k})
        # One warp's instructions follow each other slowly, so the loop does no more than it must.
        with loop(first, run.count, stride, carry=start) as entry:
            at = corner + entry.index * run.span
            at = minimum(at, tensor.sizes[axis] - 1) if run.span > 1 else at
            source = entry.carry if evenly_spaced else tensor.at({axis: at, "k": k})
            valid = all_of(at < tensor.sizes[axis], k < tensor.sizes["k"])
            nvidia.copy_async(slot + (entry.index + run.offset) * 4, source, 4, valid)
            if evenly_spaced:
                entry.carry += (4 if tensor.spec.axes[-1] == axis else tensor.row_bytes) * stride

    def reader(self, work: Work, step: Val, early: Codes) -> ScaleReader:
        return partial(self._read_slot, work.position + step)

    def _read_slot(
        self, position: Val, interval: int, sums: Fragment, first: Offset
    ) -> BlockScales:
        """Read the scales for `sums`, which start at `first` in this warpgroup's tile."""
        workgroup, runs = self.workgroup, self.plan.runs
        slot = self._slot(position, interval)
        lane = first_element(sums.layout, workgroup.consumer_thread)
        corner = (workgroup.offset("m") + first[0], first[1])

        def along(axis: int) -> dict[int, Val] | None:
            run = runs.get("mn"[axis])
            if run is None:
                return None
            offsets = promotion.offsets_along(sums, axis)

            @cache
            def load(entry: Int, width: int) -> list[Val]:
                return (slot + (entry + run.offset) * 4).load(vector_type(width, "f32")).elements()

            if run.span == 1:
                # Neighbouring registers' scales come in one load.
                width = sums.layout.run(axis)
                own = cache(lambda at: corner[axis] + lane[axis] + at)
                return {at: load(own(at - at % width), width)[at % width] for at in offsets}
            if axis == 0:
                slab = cache(lambda at: (corner[0] + at) // run.span)
                return {at: load(slab(at - at % sums.layout.shape[0]), 1)[0] for at in offsets}
            values: list[Val] = []
            while left := run.count - len(values):
                values += load(len(values), min(4, 1 << left.bit_length() - 1))
            return {at: values[(first[1] + at) // run.span] for at in offsets}

        return BlockScales(along(0), along(1))
