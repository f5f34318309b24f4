"""The producer: fills the stages with tiles of the operands and with their block scales."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.gpu.arguments import GlobalTensor
from compiler_plugin.gpu.copy import copying
from compiler_plugin.gpu.copy.converter import Converter, Held
from compiler_plugin.gpu.copy.tensor_maps import Box, MapTable, TensorMap
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.ring import Ring
from compiler_plugin.ir.control import branch, keep_rolled, loop, when
from compiler_plugin.ir.values import Val, as_val, minimum
from compiler_plugin.kernels.hopper.converted_scales import ConvertedScaleRing
from compiler_plugin.kernels.hopper.scales import ScaleRing
from compiler_plugin.kernels.hopper.schedulers import StaticScheduler, Work
from compiler_plugin.kernels.hopper.start import PRODUCERS
from compiler_plugin.kernels.hopper.workgroup import Workgroup
from compiler_plugin.planning.hopper_plan import WARP, WARPGROUP
from compiler_plugin.planning.tma import ROW_BYTES
from compiler_plugin.spec.formats import CHUNK_BYTES

#: About how many bytes memory can deliver to one SM while its tensor maps are being built.
_HEAD_START_BYTES = 96 * 1024


@dataclass(frozen=True)
class Loader(ABC):
    workgroup: Workgroup

    @property
    @abstractmethod
    def warps(self) -> int:
        """How many of the producer's warps follow the scheduler."""

    @property
    @abstractmethod
    def fillers(self) -> int:
        """The number of barrier arrivals that fill a stage."""

    @abstractmethod
    def produce(self, scheduler: StaticScheduler, ring: Ring, table: MapTable | None) -> None:
        """The producer fills every stage.

        `table` has the maps of `boxes`, which warp 0 has built.
        """

    def boxes(self) -> list[Box]:
        return []

    def initialise(self, scheduler: StaticScheduler, ring: Ring) -> None:
        """The thread that initialises the ring calls this afterwards."""
        return

    def prime(self, scheduler: StaticScheduler) -> None:
        """The consumers call this at the start, before they may use any barrier."""
        return

    @property
    def _copied(self) -> list[str]:
        """The axes of the operands that are stored as their tiles want them."""
        return [axis for axis in "mn" if axis not in self.workgroup.plan.staged.converted]

    def _tiles(
        self, work: Work, slot: Val, step: Val
    ) -> Iterator[tuple[GlobalTensor, SharedTile, Val]]:
        """Each copied tile of a stage, with its operand and the K at which it starts."""
        workgroup, first = self.workgroup, (step + work.first_step) * self.workgroup.config.tile_k
        arguments = workgroup.arguments.within(work.group)
        (lhs,) = arguments.sources("m")
        for number, tile in enumerate(workgroup.packed(slot)):
            yield lhs.data, tile, first + number * workgroup.plan.packed_k
        if lhs.metadata and workgroup.plan.staged.is_sparse:
            yield lhs.metadata, workgroup.metadata(slot), first
        for number, panel in enumerate(workgroup.stage(slot)):
            k = first + number * workgroup.plan.panel_k
            for axis in filter(panel.__contains__, self._copied):
                filling = arguments.filling(axis, panel[axis])
                yield from ((source.data, tile, k) for source, tile in filling)

    def _boxes(self, sharers: Callable[[str], int] = lambda axis: 1) -> list[Box]:
        plan = self.workgroup.plan
        rows = {"m": plan.tiling.tile_m, "n": plan.tiling.tile_n}
        depths = {"m": plan.packed_k if plan.is_packed else plan.panel_k, "n": plan.panel_k}
        return [
            Box(tensor, rows[axis] // sharers(axis), depth // tensor.spec.indexing[-1].block)
            for axis in self._copied
            for source in self.workgroup.arguments.sources(axis)
            for tensor, depth in (
                (source.data, depths[axis]),
                (source.metadata, plan.config.tile_k),
            )
            if tensor
        ]

    def _fetch_scales(self, work: Work, step: Val, thread: Val, threads: int) -> None:
        ring = ConvertedScaleRing if self.workgroup.plan.scales.converts else ScaleRing
        ring(self.workgroup).fetch(work, step, thread, threads)

    def _copy_stage(self, work: Work, step: Val, slot: Val, thread: Val, threads: int) -> None:
        for operand, tile, k in self._tiles(work, slot, step):
            row = work.corner[operand.spec.axes[0]]
            for chunk in copying.chunks(operand, tile, row, k, thread, threads):
                with when(chunk.present):
                    nvidia.copy_async(chunk.destination, chunk.source, CHUNK_BYTES, chunk.valid)


@dataclass(frozen=True)
class CopyLoader(Loader):
    """The whole warpgroup issues `cp.async`, which needs no tensor maps."""

    @property
    def warps(self) -> int:
        return WARPGROUP // WARP

    @property
    def fillers(self) -> int:
        return WARPGROUP * (1 + self.workgroup.plan.scales.converts)

    def produce(self, scheduler: StaticScheduler, ring: Ring, table: MapTable | None) -> None:
        def fill(work: Work, step: Val, position: Val) -> None:
            self._copy_stage(work, step, ring.slot(position), self.workgroup.thread, WARPGROUP)
            self._fetch_scales(work, step, self.workgroup.thread, WARPGROUP)
            ring.full(position).arrive_after_copies()
            if self.workgroup.plan.scales.converts:
                ring.full(position).arrive()

        _each_stage(scheduler, ring, fill)
        nvidia.wait_for_all_copies()


@dataclass(frozen=True)
class TmaLoader(Loader):
    """One warp issues TMA loads. Others copy block scales, which TMA cannot take as stored.

    The consumers copy the first stages for themselves, while the tensor maps are being built.
    """

    @property
    def warps(self) -> int:
        return 1 + self.workgroup.plan.scales.warps

    @property
    def fillers(self) -> int:
        return 1 + WARP * (self.warps - 1)

    def _sharers(self, axis: str) -> int:
        """How many workgroups need this operand's tile. Each loads a part, for all of them."""
        return self.workgroup.config.cluster_n if axis == "m" else self.workgroup.config.cluster_m

    def boxes(self) -> list[Box]:
        return self._boxes(self._sharers)

    def _primed_stages(self, scheduler: StaticScheduler) -> Val:
        plan, (work, exists) = self.workgroup.plan, scheduler.first()
        most = min(plan.config.stages, max(1, _HEAD_START_BYTES // plan.stage_bytes))
        return exists.select(as_val(minimum(work.steps, most)), 0)

    def initialise(self, scheduler: StaticScheduler, ring: Ring) -> None:
        with loop(0, self._primed_stages(scheduler)) as step:
            ring.full(step.index).arrive()

    def prime(self, scheduler: StaticScheduler) -> None:
        workgroup, (work, _) = self.workgroup, scheduler.first()
        threads = workgroup.plan.consumers * WARPGROUP
        with loop(0, self._primed_stages(scheduler)) as step:
            self._copy_stage(work, step.index, step.index, workgroup.thread - WARPGROUP, threads)
        nvidia.wait_for_all_copies()
        nvidia.fence_shared_for_async()

    def produce(self, scheduler: StaticScheduler, ring: Ring, table: MapTable | None) -> None:
        workgroup, primed = self.workgroup, self._primed_stages(scheduler)

        def load_operands(maps: list[TensorMap], work: Work, step: Val, position: Val) -> None:
            full = ring.full(position)
            with when(nvidia.elect_one()):
                full.arrive_expecting(workgroup.plan.stage_bytes)
                tiles = self._tiles(work, ring.slot(position), step)
                for operand, tile, k in tiles:
                    axis, _ = operand.spec.axes
                    sharers = self._sharers(axis)
                    part = workgroup.rank * (tile.rows // sharers) if sharers > 1 else 0
                    destination, row = tile.start + part * tile.row_bytes, work.corner[axis] + part
                    _map_of(operand, maps).load(
                        destination, row + operand.first_row, k, full, sharers
                    )

        def load_scales(work: Work, step: Val, position: Val) -> None:
            self._fetch_scales(
                work, step, workgroup.thread - WARP, workgroup.plan.scales.warps * WARP
            )
            full = ring.full(position)
            (full.arrive if workgroup.plan.scales.converts else full.arrive_after_copies)()

        with when(workgroup.warp.equals(0)):
            assert table
            _each_stage(scheduler, ring, partial(load_operands, table.maps()), skip=primed)
        if workgroup.plan.scales.warps:
            with when(workgroup.warp - 1 < workgroup.plan.scales.warps):
                _each_stage(scheduler, ring, load_scales)
                nvidia.wait_for_all_copies()


@dataclass(frozen=True)
class ConvertingLoader(Loader):
    """Teams of warps take the stages in turn. Each reads its own before there is room for it.

    The team also starts the copy of an operand that needs no converting.
    """

    @property
    def warps(self) -> int:
        return self.workgroup.config.producers * WARPGROUP // WARP

    @property
    def _uses_tma(self) -> bool:
        return self.workgroup.config.loader == "tma"

    @property
    def _copies_async(self) -> bool:
        plan = self.workgroup.plan
        return bool(self._copied and not self._uses_tma) or bool(
            plan.scales.runs and not plan.scales.converts
        )

    @property
    def fillers(self) -> int:
        threads = self.workgroup.plan.team_threads
        return threads // WARP + threads * self._copies_async + self._uses_tma

    def boxes(self) -> list[Box]:
        return self._boxes() if self._uses_tma else []

    def produce(self, scheduler: StaticScheduler, ring: Ring, table: MapTable | None) -> None:
        workgroup, plan = self.workgroup, self.workgroup.plan
        if table:
            nvidia.sync_threads(PRODUCERS, self.warps * WARP)
        maps = table.maps() if table else []
        # A second producer's warps come after the consumers'.
        warp = minimum(workgroup.warp, workgroup.warp % 4 + 4)
        team, member = warp // (self.warps // plan.teams), warp % (self.warps // plan.teams)

        def visit(work: Work) -> None:
            def read(step: Val) -> tuple[Held, ...]:
                return tuple(
                    converter.read() for converter in self._converters(work, step, ring, member)
                )

            first = (team - work.position) % plan.teams
            held = read(minimum(first, work.steps - 1))
            # Reads end a turn, or ptxas would convert the first blocks before it read the last.
            with loop(first, work.steps, plan.teams, carry=held) as step:
                keep_rolled()
                self._fill(work, step.index, ring, maps, member, step.carry)
                following = step.index + plan.teams
                step.carry = branch(
                    following < work.steps, partial(read, following), lambda: step.carry
                )

        scheduler.for_each(visit)
        nvidia.wait_for_all_copies()

    def _fill(
        self,
        work: Work,
        step: Val,
        ring: Ring,
        maps: list[TensorMap],
        warp: Val,
        held: tuple[Held, ...],
    ) -> None:
        """One team fills a stage. This thread is in the team's `warp`-th warp."""
        workgroup, threads, position = (
            self.workgroup,
            self.workgroup.plan.team_threads,
            work.position + step,
        )
        thread, slot, full = warp * WARP + workgroup.lane, ring.slot(position), ring.full(position)
        ring.wait_until_free(position)
        if self._uses_tma:
            with when(warp.equals(0)), when(nvidia.elect_one()):
                tiles = list(self._tiles(work, slot, step))
                full.arrive_expecting(sum(tile.rows * tile.row_bytes for _, tile, _ in tiles))
                for operand, tile, k in tiles:
                    row = work.corner[operand.spec.axes[0]] + operand.first_row
                    _map_of(operand, maps).load(tile.start, row, k, full)
        else:
            self._copy_stage(work, step, slot, thread, threads)
        for converter, registers in zip(
            self._converters(work, step, ring, warp), held, strict=True
        ):
            converter.write(registers)
        self._fetch_scales(work, step, thread, threads)
        if self._copies_async:
            full.arrive_after_copies()
        if not workgroup.plan.consumers_fence:
            nvidia.fence_shared_for_async()
        nvidia.sync_warp()
        with when(workgroup.lane.equals(0)):
            full.arrive()

    def _converters(self, work: Work, step: Val, ring: Ring, warp: Val) -> Iterator[Converter]:
        workgroup, plan, config = self.workgroup, self.workgroup.plan, self.workgroup.plan.tiling
        spans = {"m": config.tile_m, "n": config.tile_n, "k": config.tile_k * config.split_k}
        whole = [axis for axis, span in spans.items() if plan.problem.has_whole_tiles(axis, span)]
        inside = [axis for axis in whole if getattr(plan.problem, axis)]
        panel, *_ = workgroup.stage(ring.slot(work.position + step))
        for axis, blocks in plan.blocks(plan.team_threads).items():
            for source, tile in workgroup.arguments.within(work.group).filling(axis, panel[axis]):
                yield Converter(
                    source,
                    blocks,
                    plan.target,
                    warp * WARP + workgroup.lane,
                    corner=(work.corner[axis], (step + work.first_step) * config.tile_k),
                    tile=tile,
                    panel_bytes=plan.config.tile_n * ROW_BYTES
                    if plan.is_packed
                    else plan.panel_bytes,
                    inside=inside,
                )


def loader_for(workgroup: Workgroup) -> Loader:
    if workgroup.plan.staged.converted:
        return ConvertingLoader(workgroup)
    return TmaLoader(workgroup) if workgroup.config.loader == "tma" else CopyLoader(workgroup)


def _map_of(operand: GlobalTensor, maps: list[TensorMap]) -> TensorMap:
    return next(candidate for candidate in maps if candidate.box.tensor.start is operand.start)


def _each_stage(
    scheduler: StaticScheduler,
    ring: Ring,
    fill: Callable[[Work, Val, Val], None],
    skip: Val | None = None,
) -> None:
    """Call `fill` for each stage of each piece of work, except the very first `skip` stages."""

    def visit(work: Work) -> None:
        with loop(
            0 if skip is None else work.ordinal.equals(0).select(skip, 0), work.steps
        ) as step:
            position = work.position + step.index
            ring.wait_until_free(position)
            fill(work, step.index, position)

    scheduler.for_each(visit)
