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
from compiler_plugin.ir.memory import Pointer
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
            following = nvidia.uniform(self._ticket(ordinal).load("i32"))
            self.ring.release(ordinal, self.workgroup.lane)
            state.carry = following, ordinal + 1


@dataclass
class StreamKScheduler(StaticScheduler):
    """Stream-K's second dispatch, which stores every tile.

    Whole waves of tiles are scheduled statically. Of a tile that is left over, this multiplies only
    the first step: `StreamKShares` has left the sums of the other steps in the workspace.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.whole_tiles = self.order.count // self.clusters * self.clusters
        #: The steps that are shared out: of one tile, of all tiles, and to one workgroup.
        self.rest = self.order.steps - 1
        self.shared = (self.order.count - self.whole_tiles) * self.rest
        self.share = maximum(ceil_div(self.shared, self.clusters), 1)

    def work(self, tile: Val, ordinal: Val, place: Place | None = None) -> Work:
        whole = super().work(tile, ordinal, place)
        return replace(whole, steps=(tile < self.whole_tiles).select(as_val(whole.steps), 1))

    def slots(self, work: Work) -> tuple[Val, Val]:
        """The range of the workspace's slots that hold the rest of a tile. It may be empty."""
        leftover = work.tile - self.whole_tiles
        first = leftover * self.rest // self.share + leftover
        end = ceil_div((leftover + 1) * self.rest, self.share) + leftover
        return first, (work.tile < self.whole_tiles).select(first, end)


@dataclass
class StreamKShares(StreamKScheduler):
    """Stream-K's first dispatch, which shares the leftover tiles' steps evenly among workgroups.

    A workgroup's share is at most the end of one tile and then the start of the next.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.begin = minimum(self.workgroup.id * self.share, self.shared)
        self.end = minimum(self.begin + self.share, self.shared)
        self.first_leftover = self.begin // maximum(self.rest, 1)
        touched = (self.end - 1) // maximum(self.rest, 1) - self.first_leftover + 1
        self.pieces = (self.begin < self.end).select(touched, 0)

    def _piece(self, ordinal: Val, position: Val) -> Work:
        leftover = self.first_leftover + ordinal
        first = maximum(self.begin, leftover * self.rest)
        last = minimum(self.end, (leftover + 1) * self.rest)
        return replace(
            self.work(leftover + self.whole_tiles, ordinal),
            first_step=first - leftover * self.rest + 1,
            steps=last - first,
            position=position,
        )

    def first(self) -> tuple[Work, Val]:
        return self._piece(as_val(0), as_val(0)), self.pieces > 0

    def for_each(self, visit: Visit) -> None:
        with loop(0, self.pieces, carry=as_val(0)) as piece:
            work = self._piece(piece.index, piece.carry)
            visit(work)
            piece.carry += work.steps

    def slot(self, work: Work) -> Val:
        """The slot for a piece. From one piece to the next, the workgroup or the tile goes up."""
        return self.workgroup.id + (work.tile - self.whole_tiles)


def workspace_words(plan: HopperPlan, sizes: Sizes) -> Int:
    """The size of the dynamic scheduler's counter, or of stream-K's slots."""
    if plan.config.scheduler == "dynamic":
        return 1
    workgroups = cluster_count(plan, sizes)
    slots = workgroups + TileOrder(plan.tiling, sizes).count % workgroups
    return slots * (plan.config.tile_m * plan.config.tile_n)
