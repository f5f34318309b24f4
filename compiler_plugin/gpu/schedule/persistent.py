"""Schedulers whose workgroups stay resident, and take tile after tile."""

from functools import partial

from compiler_plugin.gpu.arguments import Sizes
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.pipeline.ring import Ring
from compiler_plugin.gpu.schedule.grouped_order import Cursor, GroupedOrder
from compiler_plugin.gpu.schedule.scheduler import Scheduler, Visit, Work
from compiler_plugin.gpu.schedule.tile_order import Place
from compiler_plugin.gpu.workgroup import SPARE_WARP, Workgroup
from compiler_plugin.ir.control import branch, loop, loop_while, when
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val, as_val, maximum, minimum
from compiler_plugin.planning.parts.mma import WARP
from compiler_plugin.planning.parts.schedulers import TICKETS
from compiler_plugin.planning.plan import GemmPlan


class StaticScheduler(Scheduler):
    """Workgroup i takes tiles i, i + workgroups, and so on."""

    def __init__(self, workgroup: Workgroup) -> None:
        super().__init__(workgroup)
        self.clusters = maximum(self.clusters_for(self.plan, self.order.sizes), 1)
        self.first_tile = workgroup.id // self.plan.cluster

    @classmethod
    def clusters_for(cls, plan: GemmPlan, sizes: Sizes) -> Int:
        return minimum(super().clusters_for(plan, sizes), plan.target.processors // plan.cluster)

    def work(self, tile: Val, ordinal: Val, place: Place | None = None) -> Work:
        config, rank = self.workgroup.config, self.workgroup.rank
        place = place or self.order.place(tile)
        steps = self.order.steps
        return Work(
            tile,
            place.group,
            self._corner("m", place.row, config.tile_m, config.cluster_m),
            self._corner("n", place.column, self.order.config.tile_n, config.cluster_n),
            first_step=rank * steps if config.split_k > 1 else 0,
            steps=steps,
            depth=config.tile_k,
            ordinal=ordinal,
            position=ordinal * steps,
        )

    def _corner(self, axis: str, start: Val, extent: int, sharers: int) -> Val:
        """Where this workgroup's tile begins, given where its cluster's does."""
        size = self.order.sizes[axis]
        own = start + self.workgroup.rank * extent if sharers > 1 else start
        is_whole = isinstance(size, int) and size % (extent * sharers) == 0
        if is_whole or axis not in self.plan.scheduler.overlapping_axes:
            return own
        return minimum(own, maximum(size, extent) - extent)

    def first(self) -> tuple[Work, Val]:
        return self.work(self.first_tile, as_val(0)), self.first_tile < self.order.count

    def for_each(self, visit: Visit) -> None:
        with loop(self.first_tile, self.order.count, self.clusters, carry=as_val(0)) as tiles:
            visit(self.work(tiles.index, tiles.carry))
            tiles.carry += 1


class GroupedScheduler(StaticScheduler):
    """A static scheduler for groups of rows, which walks their bounds to find each tile."""

    def __init__(self, workgroup: Workgroup) -> None:
        super().__init__(workgroup)
        self.groups = GroupedOrder(workgroup)
        self.start = self.groups.seek(self.first_tile)

    def _work(self, tile: Val, ordinal: Val, cursor: Cursor) -> Work:
        return self.work(tile, ordinal, self.groups.place(tile, cursor))

    def first(self) -> tuple[Work, Val]:
        work = self._work(self.first_tile, as_val(0), self.start)
        return work, self.first_tile < self.start.tiles

    def for_each(self, visit: Visit) -> None:
        def tile(ordinal: Val) -> Val:
            return self.first_tile + ordinal * self.clusters

        with loop_while(
            lambda at: tile(at[0]) < at[1].tiles, carry=(as_val(0), self.start)
        ) as trip:
            ordinal, cursor = trip.carry
            visit(self._work(tile(ordinal), ordinal, cursor))
            trip.carry = ordinal + 1, self.groups.seek(tile(ordinal + 1), cursor)


class DynamicScheduler(StaticScheduler):
    """After its first tile, a workgroup takes whichever is next, so a delayed one takes fewer."""

    workspace_access = "update"

    def __init__(self, workgroup: Workgroup) -> None:
        super().__init__(workgroup)
        pipeline = self.plan.specialised
        followers = pipeline.loader.warps + 4 * pipeline.warpgroups + self.plan.mma.has_issuer
        self.ring = Ring(workgroup.region("ticket_barriers"), TICKETS, 1, followers)

    @classmethod
    def workspace_words(cls, plan: GemmPlan, sizes: Sizes) -> Int:
        """The workspace is one counter of the tiles that have been handed out."""
        return 1

    def _ticket(self, ordinal: Val) -> Pointer:
        return self.workgroup.region("tickets") + self.ring.slot(ordinal) * 4

    def _has_work(self, state: tuple[Val, Val]) -> Val:
        return state[0] < self.order.count

    def initialise(self) -> None:
        self.ring.initialise()

    def serve(self) -> None:
        counter = self.workgroup.arguments.workspace
        assert counter
        with (
            when(self.workgroup.thread.equals(SPARE_WARP * WARP)),
            loop_while(self._has_work, carry=(self.first_tile, as_val(0))) as state,
        ):
            _, ordinal = state.carry
            self.ring.wait_until_free(ordinal)
            # There is one draw a tile, so the last leaves the counter at zero again.
            tile = nvidia.increment_wrapping(counter, self.order.count) + self.clusters
            self._ticket(ordinal).store(tile)
            self.ring.full(ordinal).arrive()
            state.carry = tile, ordinal + 1

    def for_each(self, visit: Visit) -> None:
        with loop_while(self._has_work, carry=(self.first_tile, as_val(0))) as state:
            tile, ordinal = state.carry
            visit(self.work(tile, ordinal))
            self.ring.wait_until_full(ordinal)
            # Only the lane that releases the ticket reads it, so that racecheck can follow.
            read = partial(self._ticket(ordinal).load, "i32")
            following = nvidia.uniform(branch(self.workgroup.lane.equals(0), read, lambda: tile))
            self.ring.release(ordinal, self.workgroup.lane)
            state.carry = following, ordinal + 1
