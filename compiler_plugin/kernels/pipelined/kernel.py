"""The GEMM for MFMA and mma.sync. A workgroup multiplies one tile, and stores it from registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from iree.compiler import ir

from compiler_plugin.dialects.tiles import SharedTile, SparseTile
from compiler_plugin.gpu.arguments import Arguments, Sizes
from compiler_plugin.gpu.epilogue.epilogue import Epilogue
from compiler_plugin.gpu.epilogue.scaled_sums import RangeWatch
from compiler_plugin.gpu.fragments import Fragment, first_element, matmul
from compiler_plugin.gpu.isa import amd, nvidia
from compiler_plugin.gpu.isa.ids import thread_id, workgroup_id
from compiler_plugin.gpu.promotion import BlockScales, promote
from compiler_plugin.gpu.schedule.grouped_order import GroupedOrder, most_tiles
from compiler_plugin.gpu.schedule.split_k import SUM_BYTES, KRange, PartialSums
from compiler_plugin.gpu.schedule.tile_order import Place, TileOrder, by_chiplet
from compiler_plugin.gpu.sparse import metadata_words
from compiler_plugin.gpu.teams import Team
from compiler_plugin.ir import ops
from compiler_plugin.ir.control import keep_rolled, loop, when
from compiler_plugin.ir.memory import Pointer, allocate_shared
from compiler_plugin.ir.values import Int, Val, as_val, ceil_div, widened
from compiler_plugin.kernels.kernel import Kernel, WorkspaceAccess
from compiler_plugin.kernels.pipelined.instruction_scales import ScaleLoader
from compiler_plugin.kernels.pipelined.loaders import Loader, loader_for
from compiler_plugin.kernels.pipelined.scales import from_row, read_scales
from compiler_plugin.kernels.pipelined.workgroup import Workgroup
from compiler_plugin.planning.pipelined_plan import PipelinedPlan
from compiler_plugin.spec.formats import CHUNK_BYTES

#: Up to this many atoms a thread, the splits' loads may all be in flight together.
_MOST_UNROLLED_ATOMS = 2


@dataclass(frozen=True)
class PipelinedKernel(Kernel):
    #: With split-K there are two dispatches. In the first, workgroups store their partial sums in
    #: a workspace. The second, which has this set, adds them and applies the epilogue.
    reduces: bool = False

    @cached_property
    def plan(self) -> PipelinedPlan:
        return PipelinedPlan(self.problem, self.config, self.target)

    def dispatches(self) -> tuple[Kernel, ...]:
        return (self, replace(self, reduces=True)) if self.config.split_k > 1 else (self,)

    @property
    def workspace_access(self) -> WorkspaceAccess | None:
        return None if self.config.split_k == 1 else "read" if self.reduces else "write"

    def workspace_words(self, sizes: Sizes) -> Int:
        return most_tiles(self.problem, self.plan.tiling, sizes) * self.plan.partial_sums

    @property
    def cluster(self) -> int:
        return 1

    @property
    def threads(self) -> int:
        return self.plan.threads if self.reduces else self.plan.waves * self.target.wave_size

    @property
    def _splits(self) -> int:
        """How many workgroups of this dispatch share a tile."""
        return 1 if self.reduces else self.config.split_k

    def workgroups(self, sizes: Sizes) -> Int:
        return most_tiles(self.problem, self.plan.tiling, sizes) * self._splits

    def attributes(self) -> dict[str, ir.Attribute]:
        if self.target.driver == "hip":
            return {}
        # Otherwise ptxas spills a few registers where that would fit one more workgroup.
        return {"nvvm.minctasm": ops.integer_attribute(1, "i32")}

    def build(self, arguments: Arguments) -> None:
        plan = self.plan
        size = CHUNK_BYTES if self.reduces else plan.shared_bytes
        shared, thread = allocate_shared(size, plan.shared_alignment), thread_id()
        vendor = amd if self.target.driver == "hip" else nvidia
        wave = vendor.uniform(thread // self.target.wave_size)
        number = workgroup_id()
        tile, split = number // self._splits, number % self._splits
        with self._placed(tile, arguments) as place:
            own, corner = arguments.within(place.group), {"m": place.row, "n": place.column}
            steps = ceil_div(arguments.sizes["k"], self.config.tile_k)
            k_range = KRange.of_split(steps, split, self._splits)
            workgroup = Workgroup(plan, own, shared, thread, wave, corner, k_range)
            if self.reduces:
                _store(workgroup, _add_splits(workgroup, tile))
                return

            def consume() -> None:
                sums = _sum_over_k(workgroup, loader)
                if self._splits > 1:
                    slots, start = _partial_sums(workgroup, tile)
                    slots.store(start, split, sums)
                else:
                    _store(workgroup, sums)

            loader = loader_for(workgroup)
            loader.run(consume)

    @contextmanager
    def _placed(self, number: Val, arguments: Arguments) -> Iterator[Place]:
        """Where a tile lies. The block is skipped if there is no such tile."""
        if self.problem.grouping:
            # The grid's spare workgroups come last, so tiles are dealt to all chiplets in turn.
            groups = GroupedOrder(self.problem, self.plan.tiling, arguments)
            cursor = groups.seek(number)
            with when(number < cursor.tiles):
                yield groups.place(number, cursor)
        else:
            order = TileOrder(self.plan.tiling, arguments.sizes)
            count = order.count
            with when(None if isinstance(count, int) and count else number < count):
                yield order.place(by_chiplet(number, count, self.target.chiplets))


def _zeros(plan: PipelinedPlan) -> Fragment:
    rows, columns = map(plan.wave_extent, "mn")
    return Fragment.zeros(plan.instruction.accumulator, rows, columns, plan.problem.sum_type)


def _partial_sums(workgroup: Workgroup, tile: Val) -> tuple[PartialSums, Pointer]:
    """A tile's slots in the workspace, one for each split, and where they start."""
    plan, workspace = workgroup.plan, workgroup.arguments.workspace
    assert workspace
    slots = PartialSums.of(plan.instruction.accumulator, workgroup.thread, plan.threads)
    return slots, workspace + widened(tile) * (plan.partial_sums * SUM_BYTES)


def _add_splits(workgroup: Workgroup, tile: Val) -> Fragment:
    slots, start = _partial_sums(workgroup, tile)
    with loop(0, workgroup.plan.config.split_k, carry=_zeros(workgroup.plan)) as split:
        if len(split.carry.atoms) > _MOST_UNROLLED_ATOMS:
            keep_rolled()
        split.carry = slots.add(start, split.index, split.carry)
    return split.carry


def _sum_over_k(workgroup: Workgroup, loader: Loader) -> Fragment:
    scale_loader = ScaleLoader(workgroup)
    start = _zeros(workgroup.plan), loader.start(), scale_loader.start()
    with loop(0, workgroup.k_range.count, carry=start) as step:
        # Unrolled, a short K's steps overlap until their registers spill.
        keep_rolled()
        total, held, held_scales = step.carry
        # Scales go first: AMD's loads return in order, and the loader's are not needed yet.
        scales = _scales_for(workgroup, total, step.index)
        loader.acquire(step.index)
        total = _multiply(workgroup, step.index, total, scales)
        held = loader.release(step.index, held)
        step.carry = total, held, scale_loader.release(step.index, held_scales)
    loader.finish()
    total, _, _ = step.carry
    return total


def _scales_for(workgroup: Workgroup, total: Fragment, step: Val) -> dict[int, BlockScales]:
    """The block scales for each interval of a stage, by the interval's offset along K."""
    depth, interval = workgroup.plan.config.tile_k, workgroup.plan.interval
    return {
        k: read_scales(workgroup, total, as_val(workgroup.first_k(step) + k))
        for k in range(0, depth, interval)
    }


def _multiply(
    workgroup: Workgroup, step: Val, total: Fragment, scales: dict[int, BlockScales]
) -> Fragment:
    """Add this wave's part of one stage to `total`."""
    plan = workgroup.plan
    values, b = (
        tile.slice_rows(workgroup.wave_offset(axis), plan.wave_extent(axis))
        for axis, tile in workgroup.stage(step).items()
    )
    a: SharedTile | SparseTile = values
    if plan.staged.is_sparse:
        metadata = workgroup.metadata(step).slice_rows(workgroup.wave_offset("m"), values.rows)
        a = SparseTile(values, metadata_words(metadata, workgroup.lane, plan.instruction.m))
    if not plan.promotes:
        stage = workgroup.scale_stage(step)
        own = {axis: tile.slice_rows(workgroup.wave_offset(axis)) for axis, tile in stage.items()}
        return matmul(a, b, total, (own.get("m"), own.get("n")))

    # Partial sums are made a row of atoms at a time, so that they take few registers.
    height = plan.instruction.m
    for k, factors in scales.items():
        slabs = []
        for row in range(0, a.rows, height):
            rows = a.slice_rows(row, height).slice_k(k, plan.interval)
            partial = matmul(rows, b.slice_k(k, plan.interval), total.layout)
            slab = total.slice_rows(row, height)
            slabs.append(promote(slab, partial, from_row(factors, row), plan.checks))
        total = Fragment.stack(slabs)
    return total


def _store(workgroup: Workgroup, sums: Fragment) -> None:
    sums = sums.times(workgroup.plan.staged.factor)
    row, column = (
        workgroup.corner[axis] + workgroup.wave_offset(axis) + own
        for axis, own in zip("mn", first_element(sums.layout, workgroup.lane), strict=True)
    )
    order, team = (
        TileOrder(workgroup.plan.tiling, workgroup.arguments.sizes),
        Team(workgroup.plan.target, workgroup.thread),
    )
    tile, plan = (order.height, order.width), workgroup.plan
    watch = RangeWatch(plan.checks, plan.scale_span("n") if plan.checks.multiplies_scales else 1)
    Epilogue(workgroup.arguments, sums, row, column, tile, team, watch=watch).store()
