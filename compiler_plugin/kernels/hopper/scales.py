"""Block scales on their way through shared memory, in a ring beside the stages."""

from dataclasses import dataclass
from functools import cache

from compiler_plugin.ir.control import all_of, loop, when
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val, vector_type
from compiler_plugin.kernels import nvidia, promotion
from compiler_plugin.kernels.fragments import Fragment, first_element
from compiler_plugin.kernels.hopper.schedulers import Work
from compiler_plugin.kernels.hopper.workgroup import Workgroup
from compiler_plugin.kernels.promotion import BlockScales
from compiler_plugin.planning.hopper_plan import SCALE_BATCH


@dataclass(frozen=True)
class ScaleRing:
    """A slot holds both operands' scales for one interval of K. The stages' barriers guard it."""

    group: Workgroup

    @property
    def intervals(self) -> int:
        """In each stage."""
        return self.group.config.tile_k // self.group.plan.scale_interval

    def _slot(self, position: Val, interval: Int) -> Pointer:
        plan = self.group.plan
        slot = (position * self.intervals + interval) % plan.scale_slots
        return self.group.region("scales") + slot * (plan.scale_slot_floats * 4)

    def fetch(self, work: Work, step: Val, thread: Val, threads: int) -> None:
        """At every few steps, start copying the scales of the next `SCALE_BATCH` intervals."""
        plan, scales = self.group.plan, self.group.arguments.scales
        if not scales:
            return
        ahead, first_entry = thread % SCALE_BATCH, thread // SCALE_BATCH
        interval = step * self.intervals + ahead
        is_due = (step % (SCALE_BATCH // self.intervals)).equals(0)
        with when(is_due & (interval < work.steps * self.intervals)):
            slot = self._slot(work.position + step, ahead)
            k = (interval + work.first_step * self.intervals) * plan.scale_interval
            for axis, run in plan.scale_runs.items():
                tensor = scales[axis]
                with loop(first_entry, run.count, threads // SCALE_BATCH) as entry:
                    at = work.corner[axis] + entry.index * run.span
                    valid = all_of(at < tensor.sizes[axis], k < tensor.sizes["k"])
                    destination = slot + (entry.index + run.offset) * 4
                    nvidia.copy_async(destination, tensor.at({axis: at, "k": k}), 4, valid)

    def read(self, position: Val, interval: int, sums: Fragment, first_row: int) -> BlockScales:
        """The scales for `sums`, which begin `first_row` rows into this warpgroup's."""
        group, runs = self.group, self.group.plan.scale_runs
        if not runs:
            return BlockScales()
        slot = self._slot(position, interval)
        lane = first_element(sums.layout, group.group_thread)
        corner = (group.group_row + first_row, 0)

        def along(axis: int) -> dict[int, Val] | None:
            run = runs.get("mn"[axis])
            if run is None:
                return None
            # Neighbouring registers' scales come in one load; an atom inside a block has one scale.
            width = sums.layout.run(axis) if run.span == 1 else 1
            own = corner[axis] + lane[axis] if run.span == 1 else corner[axis]

            @cache
            def load(offset: int) -> list[Val]:
                entry = (own + offset) // run.span + run.offset
                return (slot + entry * 4).load(vector_type(width, "f32")).elements()

            grain = width if run.span == 1 else run.span if axis else sums.layout.shape[0]
            offsets = promotion.offsets_along(sums, axis)
            return {at: load(at // grain * grain)[at % width] for at in offsets}

        return BlockScales(along(0), along(1))
