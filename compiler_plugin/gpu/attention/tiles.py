"""Deals an attention's tiles to workgroups, and finds the keys that each must visit.

A tile's rows are the queries of one head of keys. They go through the heads that share those keys,
and then along M, so a step's keys serve all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass

from compiler_plugin.gpu.arguments import Sizes
from compiler_plugin.gpu.attention.positions import Evaluator
from compiler_plugin.gpu.isa.ids import workgroup_id
from compiler_plugin.ir.control import loop
from compiler_plugin.ir.values import Int, Val, as_val, ceil_div, clamped, maximum, minimum
from compiler_plugin.planning.attention import AttentionPlan

#: Keys are split until each processor has so many pieces, or one where a producer loads ahead.
_PIECES_A_PROCESSOR = 4
_LEAST_KEYS_A_SPLIT = 512


@dataclass(frozen=True)
class Counts:
    """How the work divides. The host and the kernel both compute this."""

    plan: AttentionPlan
    sizes: Sizes

    @property
    def rows(self) -> Int:
        return self.sizes["q"] * self.sizes["m"]

    @property
    def heads(self) -> Int:
        return self.sizes["b"] * self.sizes["h"]

    @property
    def tiles_a_head(self) -> Int:
        return ceil_div(self.rows, self.plan.rows)

    @property
    def splits(self) -> Int:
        if not self.plan.splits_keys:
            return 1
        pieces = self.plan.target.processors * (1 if self.plan.is_async else _PIECES_A_PROCESSOR)
        wanted = pieces // maximum(self.heads, 1)
        return maximum(minimum(wanted, self.sizes["n"] // _LEAST_KEYS_A_SPLIT), 1)

    @property
    def together(self) -> Int:
        """The tiles in a piece of work. A long and a short one of a triangle make an even pair."""
        if not (self.plan.problem.is_triangular and self.plan.is_async) or self.plan.splits_keys:
            return 1
        rounds = ceil_div(self.heads * self.tiles_a_head, self.plan.target.processors)
        return maximum(minimum(rounds, 2), 1)

    @property
    def pieces_a_head(self) -> Int:
        return ceil_div(self.tiles_a_head, self.together) * self.splits

    @property
    def workgroups(self) -> Int:
        """A workgroup with a producer stays resident, and takes piece after piece."""
        pieces = self.heads * self.pieces_a_head
        return minimum(pieces, self.plan.target.processors) if self.plan.is_async else pieces

    def position(self, head: Val, row: Int) -> dict[str, Int]:
        """The position of one of a head's rows. A row past the end stands for the last."""
        heads, sharers = self.sizes["h"], self.sizes["q"]
        row = minimum(row, self.rows - 1)
        return {"b": head // heads, "h": head % heads, "q": row % sharers, "m": row // sharers}


@dataclass(frozen=True)
class Tile:
    #: The number of the piece of work, and of its head of keys among those of the whole batch.
    piece: Val
    head: Val
    first_row: Val
    first_key: Val
    steps: Val
    #: The keys that every row sees, and the end of those that any row does.
    common: tuple[Val, Val]
    end: Val
    #: How many tiles with any steps, and how many steps, the workgroup has had before this.
    ordinal: Val
    position: Val


@dataclass(frozen=True)
class Tiles:
    counts: Counts
    evaluator: Evaluator

    def bounds(self, position: Sizes) -> tuple[Val, Val]:
        """The first key that a row sees, and the end of them."""
        keys = as_val(self.counts.sizes["n"], "i64")
        first, end = (self.evaluator.scalar(b, position) for b in self.evaluator.work.bounds)
        return clamped(first, 0, keys).to("i32"), clamped(end, 0, keys).to("i32")

    def for_each(self, visit: Callable[[Tile], None]) -> None:
        counts, start = self.counts, (as_val(0), as_val(0))
        total, stride = counts.heads * counts.pieces_a_head, maximum(counts.workgroups, 1)
        with loop(workgroup_id(), total, stride, carry=start) as pieces:
            # The longest tiles come first.
            short = pieces.index % counts.pieces_a_head // counts.splits
            long = counts.tiles_a_head - 1 - short
            count = long.equals(short).select(1, counts.together)
            with loop(0, count, carry=pieces.carry) as own:
                tile = self._tile(pieces.index, own.index.equals(0).select(long, short), *own.carry)
                visit(tile)
                own.carry = tile.ordinal + minimum(tile.steps, 1), tile.position + tile.steps
            pieces.carry = own.carry

    def _tile(self, piece: Val, number: Val, ordinal: Val, position: Val) -> Tile:
        counts, plan = self.counts, self.counts.plan
        head, row = piece // counts.pieces_a_head, number * plan.rows
        (first, common_end), (common_first, end) = (
            self.bounds(counts.position(head, row + last)) for last in (0, plan.rows - 1)
        )
        start = first // plan.keys
        steps = (first < end).select(as_val(ceil_div(end, plan.keys)) - start, 0)
        if plan.splits_keys:
            split, share = piece % counts.splits, as_val(ceil_div(steps, counts.splits))
            skipped = minimum(split * share, steps)
            start, steps = start + skipped, minimum(share, steps - skipped)
        common = common_first, common_end
        return Tile(piece, head, row, start * plan.keys, steps, common, end, ordinal, position)
