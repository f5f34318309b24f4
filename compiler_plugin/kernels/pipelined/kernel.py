"""A workgroup for each tile: load, multiply, and store from registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
from compiler_plugin.gpu.schedule.tile_order import Place, TileOrder, by_chiplet
from compiler_plugin.gpu.sparse import metadata_words
from compiler_plugin.gpu.teams import Team
from compiler_plugin.ir import ops
from compiler_plugin.ir.control import keep_rolled, loop, when
from compiler_plugin.ir.memory import allocate_shared
from compiler_plugin.ir.values import Int, Val
from compiler_plugin.kernels.kernel import Kernel
from compiler_plugin.kernels.pipelined.instruction_scales import ScaleLoader
from compiler_plugin.kernels.pipelined.loaders import LOADERS
from compiler_plugin.kernels.pipelined.scales import from_row, read_scales
from compiler_plugin.kernels.pipelined.workgroup import Workgroup
from compiler_plugin.planning.pipelined_plan import PipelinedPlan


@dataclass(frozen=True)
class PipelinedKernel(Kernel):
    @cached_property
    def plan(self) -> PipelinedPlan:
        return PipelinedPlan(self.problem, self.config, self.target)

    @property
    def threads(self) -> int:
        return self.plan.threads

    def workgroups(self, sizes: Sizes) -> Int:
        return most_tiles(self.problem, self.plan.tiling, sizes)

    def attributes(self) -> dict[str, ir.Attribute]:
        if self.target.driver == "hip":
            return {}
        # Otherwise ptxas spills a few registers where that would fit one more workgroup.
        return {"nvvm.minctasm": ops.integer_attribute(1, "i32")}

    def build(self, arguments: Arguments) -> None:
        shared, thread = allocate_shared(self.plan.shared_bytes), thread_id()
        vendor = amd if self.target.driver == "hip" else nvidia
        wave = vendor.uniform(thread // self.target.wave_size)
        with self._own_tile(arguments) as place:
            own, corner = arguments.within(place.group), {"m": place.row, "n": place.column}
            group = Workgroup(self.plan, own, shared, thread, wave, corner)
            _store(group, _sum_over_k(group))

    @contextmanager
    def _own_tile(self, arguments: Arguments) -> Iterator[Place]:
        """Skips the block in a workgroup that has none, as with an empty result."""
        number = workgroup_id()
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


def _sum_over_k(group: Workgroup) -> Fragment:
    plan = group.plan
    loader, scale_loader = LOADERS[plan.target.copies](group), ScaleLoader(group)
    rows, columns = map(plan.wave_extent, "mn")
    zeros = Fragment.zeros(plan.instruction.accumulator, rows, columns, plan.problem.sum_type)
    with loop(0, group.steps, carry=(zeros, loader.start(), scale_loader.start())) as step:
        # Unrolled, a short K's steps overlap until their registers spill.
        keep_rolled()
        total, held, held_scales = step.carry
        # Scales go first: AMD's loads return in order, and the loader's are not needed yet.
        scales = _scales_for(group, total, step.index)
        loader.acquire(step.index)
        total = _multiply(group, step.index, total, scales)
        held = loader.release(step.index, held)
        step.carry = total, held, scale_loader.release(step.index, held_scales)
    loader.finish()
    total, _, _ = step.carry
    return total.times(plan.staged.factor)


def _scales_for(group: Workgroup, total: Fragment, step: Val) -> dict[int, BlockScales]:
    """For each interval of a stage, by its offset along K."""
    depth, interval = group.plan.config.tile_k, group.plan.interval
    return {k: read_scales(group, total, step * depth + k) for k in range(0, depth, interval)}


def _multiply(
    group: Workgroup, step: Val, total: Fragment, scales: dict[int, BlockScales]
) -> Fragment:
    """Add this wave's part of one stage to `total`."""
    plan = group.plan
    values, b = (
        tile.slice_rows(group.wave_offset(axis), plan.wave_extent(axis))
        for axis, tile in group.stage(step).items()
    )
    a: SharedTile | SparseTile = values
    if plan.staged.is_sparse:
        metadata = group.metadata(step).slice_rows(group.wave_offset("m"), values.rows)
        a = SparseTile(values, metadata_words(metadata, group.lane, plan.instruction.m))
    if not plan.promotes:
        stage = group.scale_stage(step)
        own = {axis: tile.slice_rows(group.wave_offset(axis)) for axis, tile in stage.items()}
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


def _store(group: Workgroup, sums: Fragment) -> None:
    row, column = (
        group.corner[axis] + group.wave_offset(axis) + own
        for axis, own in zip("mn", first_element(sums.layout, group.lane), strict=True)
    )
    order, team = (
        TileOrder(group.plan.tiling, group.arguments.sizes),
        Team(group.plan.target, group.thread),
    )
    tile, plan = (order.height, order.width), group.plan
    watch = RangeWatch(plan.checks, plan.scale_span("n") if plan.checks.multiplies_scales else 1)
    Epilogue(group.arguments, sums, row, column, tile, team, watch=watch).store()
