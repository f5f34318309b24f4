"""What a GEMM asks of its scheduler, and the simplest one: a tile for each workgroup."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from compiler_plugin.gpu.arguments import Group, Sizes, WorkspaceAccess
from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.gpu.schedule.grouped_order import GroupedOrder, most_tiles
from compiler_plugin.gpu.schedule.tile_order import Place, TileOrder, by_chiplet
from compiler_plugin.gpu.workgroup import Workgroup
from compiler_plugin.ir.control import when
from compiler_plugin.ir.values import Int, Val, as_val, ceil_div
from compiler_plugin.planning.plan import GemmPlan


@dataclass(frozen=True)
class Work:
    """A piece of work: some consecutive steps of K of one tile."""

    tile: Val
    group: Group
    row: Val
    column: Val
    first_step: Int
    steps: Int
    #: The K of one step.
    depth: int
    #: How many pieces of work, and how many stages, the workgroup has had before this.
    ordinal: Val
    position: Int

    @property
    def corner(self) -> dict[str, Val]:
        return {"m": self.row, "n": self.column}

    def first_k(self, step: Int) -> Int:
        """Where along K a step starts. Steps count from the start of this piece."""
        return (step + self.first_step) * self.depth


Visit = Callable[[Work], None]
Finish = Callable[[Fragment], None]


class Scheduler(ABC):
    """Deals out the pieces of work. A producer and its consumers each walk them on their own."""

    workspace_access: ClassVar[WorkspaceAccess | None] = None

    def __init__(self, workgroup: Workgroup) -> None:
        self.workgroup, self.plan = workgroup, workgroup.plan
        self.order = TileOrder(self.plan.tiling, workgroup.arguments.sizes)

    @classmethod
    def clusters_for(cls, plan: GemmPlan, sizes: Sizes) -> Int:
        """The size of the grid, in clusters."""
        return most_tiles(plan.problem, plan.tiling, sizes)

    @classmethod
    def workspace_words(cls, plan: GemmPlan, sizes: Sizes) -> Int:
        return 0

    @abstractmethod
    def first(self) -> tuple[Work, Val]:
        """The first piece of work, and whether there is any."""

    @abstractmethod
    def for_each(self, visit: Visit) -> None: ...

    def combine(self, work: Work, sums: Fragment, finish: Finish) -> None:
        """Bring together the sums of all the pieces of a tile. One workgroup calls `finish`."""
        finish(sums)

    def initialise(self) -> None:  # noqa: B027 (most schedulers have no barriers)
        """One of a producer's threads initialises any barriers, before the others may use them."""

    def serve(self) -> None:  # noqa: B027 (most schedulers have no work of their own)
        """Do the scheduler's own work. A producer's warps call this after their loads."""


class TileScheduler(Scheduler):
    """Each workgroup takes one tile."""

    @property
    def _tile(self) -> Val:
        return self.workgroup.id

    def _steps(self, steps: Int) -> tuple[Int, Int]:
        """The first of this workgroup's steps, and their number, out of all the tile's `steps`."""
        return 0, steps

    def _work(self, place: Place) -> Work:
        depth = self.plan.config.tile_k
        steps = self._steps(ceil_div(self.order.sizes["k"], depth))
        return Work(self._tile, place.group, place.row, place.column, *steps, depth, as_val(0), 0)

    def _ungrouped_work(self) -> Work:
        tile = by_chiplet(self._tile, self.order.count, self.plan.target.chiplets)
        return self._work(self.order.place(tile))

    def first(self) -> tuple[Work, Val]:
        assert not self.plan.problem.grouping, "a producer walks groups with a persistent scheduler"
        return self._ungrouped_work(), self._tile < self.order.count

    def for_each(self, visit: Visit) -> None:
        tile, plan = self._tile, self.plan
        if plan.problem.grouping:
            # The grid's spare workgroups come last, so tiles are dealt to all chiplets in turn.
            groups = GroupedOrder(self.workgroup)
            cursor = groups.seek(tile)
            with when(tile < cursor.tiles):
                visit(self._work(groups.place(tile, cursor)))
        else:
            count = self.order.count
            with when(None if isinstance(count, int) and count else tile < count):
                visit(self._ungrouped_work())
