"""Numbers the tiles of groups whose rows are known only once the kernel reads their bounds."""

from dataclasses import dataclass, replace

from compiler_plugin.gpu.arguments import Group, Sizes
from compiler_plugin.gpu.schedule.tile_order import Place, TileOrder
from compiler_plugin.gpu.teams import Team
from compiler_plugin.gpu.workgroup import Workgroup
from compiler_plugin.ir.control import branch, loop, loop_while
from compiler_plugin.ir.values import Int, Val, as_val, ceil_div, clamped, minimum
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.spec.problems import Problem


def most_tiles(problem: Problem, tiling: KernelConfig, sizes: Sizes) -> Int:
    """The most tiles that the result can have, whatever the bounds of any groups are."""
    order = TileOrder(tiling, sizes)
    if problem.grouping and problem.grouping.kind == "offsets":
        # Each boundary between groups cuts at most one row of tiles in two.
        axis = problem.grouping.axis
        one_row = TileOrder(tiling, {**sizes, axis: 1}).count
        return TileOrder(tiling, {**sizes, "g": 1}).count + one_row
    return order.count


@dataclass(frozen=True)
class Cursor:
    group: Group
    #: The number of tiles in this group and in the groups before it.
    tiles: Val


class GroupedOrder:
    """Numbers the tiles group by group, each in `TileOrder`. An empty group has no tiles.

    A cursor walks forwards over the bounds, which are clamped as they are read, so that groups
    never overlap or pass the last row. Where groups are many, each lane of a wave first walks a
    share of them. A cursor then jumps to the start of the share that has its tile.
    """

    def __init__(self, workgroup: Workgroup) -> None:
        """Whole waves must build this, and call `seek`."""
        plan, self.arguments = workgroup.plan, workgroup.arguments
        self.problem, self.tiling = plan.problem, plan.tiling
        self._team = Team(plan.target, workgroup.thread)
        self._share = ceil_div(self.arguments.sizes["g"], plan.target.wave_size)
        self._starts = self._start_of_share() if plan.scheduler.indexes_groups else None

    def _start_of_share(self) -> Cursor:
        """The cursor just before this lane's share of the groups."""
        team, count, lanes = self._team, self.arguments.sizes["g"], self._team.target.wave_size
        last_before = minimum(team.lane * self._share, count) - 1

        def walk(end: Val) -> Cursor:
            start = Cursor(Group(last_before, self._axis, end, end), as_val(0))
            with loop(0, self._share, carry=start) as step:
                number = as_val(step.carry.group.number + 1)
                # A lane that runs out of groups reads the last again, and counts nothing.
                inside = replace(step.carry.group, number=minimum(number, count - 1) - 1)
                group = replace(self._after(inside), number=number)
                tiles = (number < count).select(self._order(group).count, 0)
                step.carry = Cursor(group, step.carry.tiles + tiles)
            return step.carry

        end, _ = team.scan("arith.maxui", as_val(walk(as_val(0)).group.end), lanes)
        tiles, _ = team.scan("arith.addi", walk(end).tiles, lanes)
        return Cursor(Group(last_before, self._axis, end, end), tiles)

    def _jump(self, tile: Val, cursor: Cursor) -> Cursor:
        """The cursor before the share that has `tile`, unless `cursor` is further on."""
        assert self._starts
        team, starts = self._team, self._starts
        lane = team.count(starts.tiles <= tile) - 1
        passed = minimum(lane * self._share, self.arguments.sizes["g"])

        def start() -> Cursor:
            end, tiles = (team.broadcast(as_val(x), lane) for x in (starts.group.end, starts.tiles))
            return Cursor(Group(passed - 1, self._axis, end, end), tiles)

        return branch(passed > cursor.group.number + 1, start, lambda: cursor)

    @property
    def _axis(self) -> str:
        assert self.problem.grouping
        return self.problem.grouping.axis

    def seek(self, tile: Val, cursor: Cursor | None = None) -> Cursor:
        """Move the cursor to the group that has `tile`.

        If none has, its `tiles` is at most `tile`.
        """

        def is_behind(at: Cursor) -> Val:
            return (at.tiles <= tile) & (as_val(at.group.number + 1) < self.arguments.sizes["g"])

        cursor = cursor or Cursor(Group(as_val(-1), self._axis, as_val(0), as_val(0)), as_val(0))
        cursor = self._jump(tile, cursor) if self._starts else cursor
        with loop_while(is_behind, carry=cursor) as walk:
            group = self._after(walk.carry.group)
            walk.carry = Cursor(group, walk.carry.tiles + self._order(group).count)
        return walk.carry

    def place(self, tile: Val, cursor: Cursor) -> Place:
        order, origin = self._order(cursor.group), self._origin(cursor.group)
        own = order.place(tile - (cursor.tiles - order.count))
        row, column = (origin, 0) if self._axis == "m" else (0, origin)
        return Place(cursor.group, own.row + row, own.column + column)

    def _after(self, group: Group) -> Group:
        groups, number = self.arguments.matmul.groups, group.number + 1
        assert groups
        bound = self.arguments.tensor(groups.bounds).at({"g": number}).load("i32", invariant=True)
        first = as_val(group.end if groups.grouping.kind == "offsets" else 0)
        end = clamped(bound, first, self.arguments.sizes[self._axis])
        return replace(group, number=number, first=first, end=end)

    def _origin(self, group: Group) -> Int:
        """The row or column at which a group's first tile starts."""
        whole = TileOrder(self.tiling, self.arguments.sizes)
        extent = whole.height if self._axis == "m" else whole.width
        step = 1 if self.problem.starts_anywhere(self._axis) else extent
        return group.first // step * step

    def _order(self, group: Group) -> TileOrder:
        rows = (as_val(group.first) < group.end).select(group.end - self._origin(group), 0)
        return TileOrder(
            self.tiling, {a: self.arguments.sizes[a] for a in "mn"} | {self._axis: rows}
        )
