"""The producer: fills the stages with tiles of the operands and with their block scales."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from compiler_plugin.gpu.copy.converter import Converter, Held
from compiler_plugin.gpu.copy.tensor_maps import Box, MapTable, TensorMap
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.pipeline.ring import Ring
from compiler_plugin.gpu.pipeline.start import PRODUCERS
from compiler_plugin.gpu.scales.scales import Scales
from compiler_plugin.gpu.schedule.scheduler import Scheduler, Work
from compiler_plugin.gpu.stage import Stage
from compiler_plugin.gpu.workgroup import Workgroup
from compiler_plugin.ir.control import branch, keep_rolled, loop, when
from compiler_plugin.ir.values import Val, as_val, minimum
from compiler_plugin.planning.parts.loaders import ConvertingLoaderPlan, TmaLoaderPlan
from compiler_plugin.planning.parts.mma import WARP, WARPGROUP

#: About how many bytes memory can deliver to one SM while its tensor maps are being built.
_HEAD_START_BYTES = 96 * 1024


@dataclass(frozen=True)
class Loader(ABC):
    workgroup: Workgroup
    scales: Scales

    @property
    @abstractmethod
    def fillers(self) -> int:
        """The number of barrier arrivals that fill a stage."""

    @abstractmethod
    def produce(self, scheduler: Scheduler, ring: Ring, table: MapTable | None) -> None:
        """The producer fills every stage. `table` has the maps of `boxes`, built by warp 0."""

    def initialise(self, scheduler: Scheduler, ring: Ring) -> None:
        """The thread that initialises the ring calls this afterwards."""
        return

    def prime(self, scheduler: Scheduler) -> None:
        """The consumers call this at the start, before they may use any barrier."""
        return

    def _sharers(self, axis: str) -> int:
        """How many workgroups need this operand's tile. Each loads a part, for all of them."""
        plan = self.workgroup.plan
        return plan.config.cluster_n if axis == "m" else plan.config.cluster_m // plan.mma.ctas

    @property
    def _not_by_tma(self) -> list[str]:
        """The axes of the operands that TMA cannot load."""
        plan = self.workgroup.plan
        return [*plan.staged.converted, *filter(None, [plan.problem.gathered_axis])]

    def boxes(self) -> list[Box]:
        """What one TMA instruction moves, for each tensor that TMA loads."""
        plan = self.workgroup.plan
        if plan.config.loader != "tma":
            return []
        across = {"m": plan.config.cluster_n, "n": plan.config.cluster_m}
        depths = dict.fromkeys("mn", plan.mma.panel_k)
        if plan.stage.is_packed:
            depths["m"] = plan.stage.packed_k
        return [
            Box(tensor, plan.share(axis) // across[axis], k // tensor.spec.indexing[-1].block)
            for axis in "mn"
            if axis not in self._not_by_tma
            for source in self.workgroup.arguments.sources(axis)
            for tensor, k in ((source.data, depths[axis]), (source.metadata, plan.config.tile_k))
            if tensor
        ]

    def _load_boxes(self, stage: Stage, ring: Ring, maps: list[TensorMap]) -> None:
        """One warp starts the TMA loads of the tiles that need no converting."""
        plan, full = self.workgroup.plan, ring.full(as_val(stage.position))
        with when(nvidia.elect_one()):
            others = sum(map(plan.stage.tile_bytes, self._not_by_tma)) * plan.stage.panels
            full.arrive_expecting(plan.stage.operand_bytes - others)
            first_k = stage.work.first_k(stage.step)
            for tensor, tile, row, k in stage.copied():
                if tensor.rows:
                    continue
                column = first_k + k
                own = next(map for map in maps if map.box.tensor.start is tensor.start)
                sharers = self._sharers(tensor.spec.axes[0])
                part = self.workgroup.rank * (tile.rows // sharers) if sharers > 1 else 0
                destination, row = tile.start + part * tile.row_bytes, row + part + tensor.first_row
                if plan.target.has_clusters:
                    own.load(destination, row, column, full, sharers)
                else:
                    own.load_locally(destination, row, column, full)

    def _each_stage(
        self,
        scheduler: Scheduler,
        ring: Ring,
        fill: Callable[[Stage], None],
        skip: Val | None = None,
    ) -> None:
        """Call `fill` for each stage of each piece of work, except the very first `skip` stages."""

        def visit(work: Work) -> None:
            first = 0 if skip is None else work.ordinal.equals(0).select(skip, 0)
            with loop(first, work.steps) as step:
                stage = Stage(self.workgroup, work, step.index)
                ring.wait_until_free(as_val(stage.position))
                fill(stage)

        scheduler.for_each(visit)


class CopyLoader(Loader):
    """The whole warpgroup issues `cp.async`, which needs no tensor maps."""

    @property
    def fillers(self) -> int:
        return WARPGROUP * (1 + self.workgroup.plan.scales.uses_registers)

    def produce(self, scheduler: Scheduler, ring: Ring, table: MapTable | None) -> None:
        def fill(stage: Stage) -> None:
            work, step, thread = stage.work, as_val(stage.step), self.workgroup.thread
            stage.copy_async(work.first_k(step), thread, WARPGROUP)
            self.scales.fetch(work, step, thread, WARPGROUP)
            full = ring.full(as_val(stage.position))
            full.arrive_after_copies()
            if self.workgroup.plan.scales.uses_registers:
                full.arrive()

        self._each_stage(scheduler, ring, fill)
        nvidia.wait_for_all_copies()


@dataclass(frozen=True)
class TmaLoader(Loader):
    """One warp issues TMA loads. Others copy what TMA cannot: block scales, and gathered rows.

    The consumers copy the first stages for themselves, while the tensor maps are being built.
    """

    plan: TmaLoaderPlan

    @property
    def fillers(self) -> int:
        arrivals = self._copies_async + self.workgroup.plan.scales.uses_registers
        return 1 + WARP * self.plan.copy_warps * arrivals

    @property
    def _copies_async(self) -> bool:
        return self.plan.consumers_fence or not self.workgroup.plan.scales.uses_registers

    def _primed_stages(self, scheduler: Scheduler) -> Val:
        plan, (work, exists) = self.workgroup.plan, scheduler.first()
        most = min(plan.config.stages, max(1, _HEAD_START_BYTES // plan.stage.bytes))
        return exists.select(as_val(minimum(work.steps, most)), 0)

    def initialise(self, scheduler: Scheduler, ring: Ring) -> None:
        with loop(0, self._primed_stages(scheduler)) as step:
            ring.full(step.index).arrive()

    def prime(self, scheduler: Scheduler) -> None:
        workgroup, (work, _) = self.workgroup, scheduler.first()
        threads = workgroup.plan.specialised.warpgroups * WARPGROUP
        with loop(0, self._primed_stages(scheduler)) as step:
            stage, thread = Stage(workgroup, work, step.index), workgroup.multiplying_thread
            stage.copy_async(work.first_k(step.index), thread, threads)
        nvidia.wait_for_all_copies()
        nvidia.fence_shared_for_async()

    def produce(self, scheduler: Scheduler, ring: Ring, table: MapTable | None) -> None:
        workgroup, primed = self.workgroup, self._primed_stages(scheduler)

        def copy(stage: Stage) -> None:
            work, step, position = stage.work, as_val(stage.step), as_val(stage.position)
            share = workgroup.thread - WARP, self.plan.copy_warps * WARP
            if workgroup.plan.problem.gathered_axis:
                with when(position >= primed):
                    stage.gather_async(work.first_k(step), *share)
            self.scales.fetch(work, step, *share)
            if self._copies_async:
                ring.full(position).arrive_after_copies()
            if workgroup.plan.scales.uses_registers:
                ring.full(position).arrive()

        with when(workgroup.wave.equals(0)):
            assert table
            load_operands = partial(self._load_boxes, ring=ring, maps=table.maps())
            self._each_stage(scheduler, ring, load_operands, skip=primed)
        if self.plan.copy_warps:
            with when(workgroup.wave - 1 < self.plan.copy_warps):
                self._each_stage(scheduler, ring, copy)
                nvidia.wait_for_all_copies()


@dataclass(frozen=True)
class ConvertingLoader(Loader):
    """Teams of warps take the stages in turn. Each reads its own before there is room for it.

    The team also starts the copy of an operand that needs no converting.
    """

    plan: ConvertingLoaderPlan

    @property
    def _uses_tma(self) -> bool:
        return self.workgroup.config.loader == "tma"

    @property
    def _copies_async(self) -> bool:
        scales = self.workgroup.plan.scales
        return self.plan.consumers_fence or (scales.is_fetched and not scales.uses_registers)

    @property
    def fillers(self) -> int:
        threads = self.plan.team_threads
        return threads // WARP + threads * self._copies_async + self._uses_tma

    def produce(self, scheduler: Scheduler, ring: Ring, table: MapTable | None) -> None:
        workgroup, teams, warps = self.workgroup, self.plan.teams, self.plan.warps
        if table:
            nvidia.sync_threads(PRODUCERS, warps * WARP)
        maps = table.maps() if table else []
        # A second producer's warps come after the consumers'.
        warp = minimum(workgroup.wave, workgroup.wave % 4 + 4)
        team, member = warp // (warps // teams), warp % (warps // teams)

        def visit(work: Work) -> None:
            def read(step: Val) -> tuple[Held, ...]:
                converters = self._converters(Stage(workgroup, work, step), member)
                return tuple(converter.read() for converter in converters)

            first = (team - work.position) % teams
            held = read(minimum(first, work.steps - 1))
            # Reads end a trip, or ptxas would convert the first blocks before it read the last.
            with loop(first, work.steps, teams, carry=held) as step:
                keep_rolled()
                self._fill(Stage(workgroup, work, step.index), ring, maps, member, step.carry)
                following = step.index + teams
                step.carry = branch(
                    following < work.steps, partial(read, following), lambda: step.carry
                )

        scheduler.for_each(visit)
        nvidia.wait_for_all_copies()

    def _converters(self, stage: Stage, warp: Val) -> Iterator[Converter]:
        thread, k = warp * WARP + self.workgroup.lane, stage.work.first_k(stage.step)
        return stage.converters(k, thread, self.plan.team_threads)

    def _fill(
        self, stage: Stage, ring: Ring, maps: list[TensorMap], warp: Val, held: tuple[Held, ...]
    ) -> None:
        """One team fills a stage. This thread is in the team's `warp`-th warp."""
        position, work, step = as_val(stage.position), stage.work, as_val(stage.step)
        thread, threads = warp * WARP + self.workgroup.lane, self.plan.team_threads
        full = ring.full(position)
        ring.wait_until_free(position)
        if self._uses_tma:
            with when(warp.equals(0)):
                self._load_boxes(stage, ring, maps)
        else:
            stage.copy_async(work.first_k(step), thread, threads)
        for converter, registers in zip(self._converters(stage, warp), held, strict=True):
            converter.write(registers)
        self.scales.fetch(work, step, thread, threads)
        if self._copies_async:
            full.arrive_after_copies()
        if not self.plan.consumers_fence:
            nvidia.fence_shared_for_async()
        nvidia.sync_warp()
        with when(self.workgroup.lane.equals(0)):
            full.arrive()


def loader_for(workgroup: Workgroup, scales: Scales) -> Loader:
    match workgroup.plan.specialised.loader:
        case ConvertingLoaderPlan() as converting:
            return ConvertingLoader(workgroup, scales, converting)
        case TmaLoaderPlan() as tma:
            return TmaLoader(workgroup, scales, tma)
    return CopyLoader(workgroup, scales)
