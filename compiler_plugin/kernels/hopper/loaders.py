"""The producer: fills the stages with tiles of the operands and with their block scales."""

from collections.abc import Callable
from dataclasses import dataclass

from compiler_plugin.ir.control import loop, when
from compiler_plugin.ir.values import Val
from compiler_plugin.kernels import copying, nvidia
from compiler_plugin.kernels.hopper.ring import Ring
from compiler_plugin.kernels.hopper.scales import ScaleRing
from compiler_plugin.kernels.hopper.schedulers import StaticScheduler, Work
from compiler_plugin.kernels.hopper.tensor_maps import Box, TensorMap
from compiler_plugin.kernels.hopper.workgroup import Workgroup
from compiler_plugin.planning.hopper_plan import ROW_BYTES, WARP, WARPGROUP

#: About what memory can deliver to one SM while its tensor maps are being built.
_PREFETCH_BYTES = 48 * 1024
_PREFETCH_STRIDE = 64


@dataclass(frozen=True)
class CopyLoader:
    """The whole warpgroup issues `cp.async`. It needs no tensor maps, so it starts sooner."""

    group: Workgroup

    @property
    def fillers(self) -> int:
        return WARPGROUP

    @property
    def warps(self) -> int:
        return WARPGROUP // WARP

    def boxes(self) -> list[Box]:
        return []

    def warm_up(self, scheduler: StaticScheduler) -> None:
        """By the consumers, before the workgroup's first barrier."""

    def produce(self, scheduler: StaticScheduler, ring: Ring, maps: list[TensorMap]) -> None:
        group = self.group

        def fill(work: Work, step: Val, position: Val) -> None:
            first_k = (step + work.first_step) * group.config.tile_k
            for axis, tile in group.stage(ring.slot(position)).items():
                operand, row = group.arguments.data[axis], work.corner[axis]
                for chunk in copying.chunks(operand, tile, row, first_k, group.thread, WARPGROUP):
                    with when(chunk.present):
                        nvidia.copy_async(chunk.destination, chunk.source, 16, chunk.valid)
            ScaleRing(group).fetch(work, step, group.thread, WARPGROUP)
            ring.full(position).arrive_after_copies()

        _each_stage(scheduler, ring, fill)
        nvidia.wait_for_all_copies()


@dataclass(frozen=True)
class TmaLoader(CopyLoader):
    """One warp issues TMA loads. Another copies block scales, which TMA cannot take as stored."""

    @property
    def fillers(self) -> int:
        return 1 + WARP * (self.warps - 1)

    @property
    def warps(self) -> int:
        return 2 if self.group.arguments.scales else 1

    def _sharers(self, axis: str) -> int:
        """How many workgroups need this operand's tile. Each loads a part, for all of them."""
        return self.group.config.cluster_n if axis == "m" else self.group.config.cluster_m

    def _rows(self, axis: str) -> int:
        return self.group.config.tile_m if axis == "m" else self.group.config.tile_n

    def boxes(self) -> list[Box]:
        return [
            Box(operand, self._rows(axis) // self._sharers(axis), self.group.config.tile_k)
            for axis, operand in self.group.arguments.data.items()
        ]

    def warm_up(self, scheduler: StaticScheduler) -> None:
        """Start the first stages on their way from memory to L2 while the maps are built."""
        group = self.group
        work = scheduler.work(scheduler.first_tile, group.id.like(0))
        steps = min(group.config.stages, max(1, _PREFETCH_BYTES // group.plan.stage_bytes))
        per_row = steps * ROW_BYTES // _PREFETCH_STRIDE
        threads = group.plan.consumers * WARPGROUP
        for axis, operand in group.arguments.data.items():
            with loop(group.thread - WARPGROUP, self._rows(axis) * per_row, threads) as piece:
                row = work.corner[axis] + piece.index // per_row
                k = piece.index % per_row * (_PREFETCH_STRIDE // operand.spec.element_bytes)
                k += work.first_step * group.config.tile_k
                with when((row < operand.sizes[axis]) & (k < operand.sizes["k"])):
                    nvidia.prefetch_to_l2(operand.at({axis: row, "k": k}))

    def produce(self, scheduler: StaticScheduler, ring: Ring, maps: list[TensorMap]) -> None:
        group = self.group

        def load_operands(work: Work, step: Val, position: Val) -> None:
            first_k = (step + work.first_step) * group.config.tile_k
            tiles, full = group.stage(ring.slot(position)), ring.full(position)
            with when(nvidia.elect_one()):
                full.arrive_expecting(group.plan.stage_bytes)
                for (axis, tile), map in zip(tiles.items(), maps, strict=True):
                    sharers = self._sharers(axis)
                    part = group.rank * (tile.rows // sharers) if sharers > 1 else 0
                    destination = tile.start + part * ROW_BYTES
                    map.load(destination, work.corner[axis] + part, first_k, full, sharers)

        def load_scales(work: Work, step: Val, position: Val) -> None:
            ScaleRing(group).fetch(work, step, group.lane, WARP)
            ring.full(position).arrive_after_copies()

        with when(group.warp.equals(0)):
            _each_stage(scheduler, ring, load_operands)
        if group.arguments.scales:
            with when(group.warp.equals(1)):
                _each_stage(scheduler, ring, load_scales)
                nvidia.wait_for_all_copies()


def _each_stage(
    scheduler: StaticScheduler, ring: Ring, fill: Callable[[Work, Val, Val], None]
) -> None:
    def visit(work: Work) -> None:
        with loop(0, work.steps) as step:
            position = work.position + step.index
            ring.wait_until_free(position)
            fill(work, step.index, position)

    scheduler.for_each(visit)
