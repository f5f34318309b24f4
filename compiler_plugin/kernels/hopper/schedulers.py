"""Decide which tiles, and which part of K of each, a workgroup computes.

The producer and the consumers each walk the same sequence of work on their own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from compiler_plugin.gpu.arguments import Group, Sizes
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.ring import Ring
from compiler_plugin.gpu.schedule.grouped_order import Cursor, GroupedOrder, most_tiles
from compiler_plugin.gpu.schedule.tile_order import Place, TileOrder
from compiler_plugin.ir.control import loop, loop_while, when
from compiler_plugin.ir.memory import Pointer, allocate_global
from compiler_plugin.ir.values import Int, Val, as_val, ceil_div, maximum, minimum
from compiler_plugin.kernels.hopper.workgroup import SPARE_WARP, Workgroup
from compiler_plugin.planning.hopper_plan import TICKETS, WARP, HopperPlan


@dataclass(frozen=True)
class Work:
    """A piece of work: some consecutive steps of K of one tile."""

    tile: Val
    group: Group
    row: Val
    column: Val
    first_step: Int
    steps: Int
    #: How many pieces of work, and how many stages, the workgroup has had before this.
    ordinal: Val
    position: Val

    @property
    def corner(self) -> dict[str, Val]:
        return {"m": self.row, "n": self.column}


Visit = Callable[[Work], None]


def cluster_count(plan: HopperPlan, sizes: Sizes) -> Int:
    """The size of the grid, in clusters.

    Workgroups stay resident and take tile after tile, unless a cluster shares one tile's K.
    """
    config = plan.config
    tiles = most_tiles(plan.problem, plan.tiling, sizes)
    if config.split_k > 1:
        return tiles
    resident = plan.target.processors // config.cluster
    return resident if config.scheduler == "streamk" else minimum(tiles, resident)


@dataclass
class StaticScheduler:
    """Workgroup i takes tiles i, i + workgroups, and so on."""

    workgroup: Workgroup

    def __post_init__(self) -> None:
        self.order = TileOrder(self.workgroup.plan.tiling, self.workgroup.arguments.sizes)
        self.clusters = maximum(cluster_count(self.workgroup.plan, self.order.sizes), 1)
        self.first_tile = self.workgroup.id // self.workgroup.config.cluster

    def initialise(self) -> None:
        """One thread initialises any barriers, before the workgroup first synchronises."""

    def serve(self) -> None:
        """Do the scheduler's own work. The producer's warps call this after their loads."""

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
            ordinal=ordinal,
            position=ordinal * steps,
        )

    def _corner(self, axis: str, start: Val, extent: int, sharers: int) -> Val:
        """Where this workgroup's tile begins, given where its cluster's does."""
        size = self.order.sizes[axis]
        own = start + self.workgroup.rank * extent if sharers > 1 else start
        is_whole = isinstance(size, int) and size % (extent * sharers) == 0
        if is_whole or axis not in self.workgroup.plan.overlapping_axes:
            return own
        return minimum(own, maximum(size, extent) - extent)

    def first(self) -> tuple[Work, Val]:
        """The first piece of work, and whether there is any."""
        return self.work(self.first_tile, as_val(0)), self.first_tile < self.order.count

    def for_each(self, visit: Visit) -> None:
        with loop(self.first_tile, self.order.count, self.clusters, carry=as_val(0)) as tiles:
            visit(self.work(tiles.index, tiles.carry))
            tiles.carry += 1


@dataclass
class GroupedScheduler(StaticScheduler):
    """A static scheduler for groups of rows, which walks their bounds to find each tile."""

    def __post_init__(self) -> None:
        super().__post_init__()
        plan = self.workgroup.plan
        self.groups = GroupedOrder(plan.problem, plan.tiling, self.workgroup.arguments)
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
        ) as turn:
            ordinal, cursor = turn.carry
            visit(self._work(tile(ordinal), ordinal, cursor))
            turn.carry = ordinal + 1, self.groups.seek(tile(ordinal + 1), cursor)


@dataclass
class DynamicScheduler(StaticScheduler):
    """After its first tile, a workgroup takes whichever is next, so a delayed one takes fewer."""

    #: The number of warps that call `for_each`.
    followers: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ring = Ring(self.workgroup.region("ticket_barriers"), TICKETS, 1, self.followers)

    def _ticket(self, ordinal: Val) -> Pointer:
        return self.workgroup.region("tickets") + self.ring.slot(ordinal) * 4

    def _has_work(self, state: tuple[Val, Val]) -> Val:
        return state[0] < self.order.count

    def initialise(self) -> None:
        self.ring.initialise()

    def serve(self) -> None:
        counter = allocate_global("tiles_taken", 4)
        with (
            when(self.workgroup.thread.equals(SPARE_WARP * WARP)),
            loop_while(self._has_work, carry=(self.first_tile, as_val(0))) as state,
        ):
            _, ordinal = state.carry
            self.ring.wait_until_free(ordinal)
            # There is one draw a tile, so the last leaves the counter at zero for the next launch.
            tile = nvidia.increment_wrapping(counter, self.order.count) + self.clusters
            self._ticket(ordinal).store(tile)
            self.ring.full(ordinal).arrive()
            state.carry = tile, ordinal + 1

    def for_each(self, visit: Visit) -> None:
        with loop_while(self._has_work, carry=(self.first_tile, as_val(0))) as state:
            tile, ordinal = state.carry
            visit(self.work(tile, ordinal))
            self.ring.wait_until_full(ordinal)
            following = nvidia.uniform(self._ticket(ordinal).load("i32"))
            self.ring.release(ordinal, self.workgroup.lane)
            state.carry = following, ordinal + 1


@dataclass
class StreamKScheduler(StaticScheduler):
    """Whole waves are scheduled statically. The stages of the tiles left over are shared evenly.

    A workgroup's share is at most the end of one tile and then the start of the next.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.waves = self.order.count // self.clusters
        self.streamed = self.order.count % self.clusters * self.order.steps
        self.share = maximum(ceil_div(self.streamed, self.clusters), 1)
        self.begin = minimum(self.workgroup.id * self.share, self.streamed)
        self.end = minimum(self.begin + self.share, self.streamed)
        touched = (self.end - 1) // self.order.steps - self.begin // self.order.steps + 1
        self.pieces = (self.begin < self.end).select(touched, 0) + self.waves

    def _piece(self, ordinal: Val, position: Val) -> Work:
        steps, is_whole = self.order.steps, ordinal < self.waves
        leftover = self.begin // steps + (ordinal - self.waves)
        first = maximum(self.begin, leftover * steps)
        last = minimum(self.end, (leftover + 1) * steps)
        whole_tile = ordinal * self.clusters + self.workgroup.id
        return replace(
            self.work(is_whole.select(whole_tile, leftover + self.waves * self.clusters), ordinal),
            first_step=is_whole.select(0, first - leftover * steps),
            steps=is_whole.select(steps, last - first),
            position=position,
        )

    def first(self) -> tuple[Work, Val]:
        return self._piece(as_val(0), as_val(0)), self.pieces > 0

    def for_each(self, visit: Visit) -> None:
        with loop(0, self.pieces, carry=as_val(0)) as piece:
            work = self._piece(piece.index, piece.carry)
            visit(work)
            piece.carry += work.steps

    def helpers(self, work: Work) -> Val:
        """How many of the following workgroups hold the rest of a tile that this one began."""
        missing = self.order.steps - as_val(work.steps)
        return as_val(ceil_div(missing, self.share))
