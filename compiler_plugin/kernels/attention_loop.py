"""Attention's main loop, in which a consumer takes its rows of a tile through the tile's keys."""

import math
from dataclasses import replace
from functools import partial, reduce

from iree.compiler import ir

from compiler_plugin.dialects import attention
from compiler_plugin.dialects.attention import steps_along
from compiler_plugin.dialects.computation import SATURATE
from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.gpu.arguments import Sizes
from compiler_plugin.gpu.attention import softmax
from compiler_plugin.gpu.attention.pipeline import Pipeline
from compiler_plugin.gpu.attention.softmax import ByRow, Softmax, spread
from compiler_plugin.gpu.attention.tiles import Tile
from compiler_plugin.gpu.fragments import Fragment, first_element, matmul
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.mma.operands import finished, pinned
from compiler_plugin.gpu.teams import Team
from compiler_plugin.gpu.widening import Widening
from compiler_plugin.ir import expressions
from compiler_plugin.ir.control import branch, keep_rolled, loop, rarely
from compiler_plugin.ir.expressions import Expr, is_op
from compiler_plugin.ir.values import Val, apply, constant, fma, magnitude, vector_of, vector_type
from compiler_plugin.spec.formats import FLOAT8, SMALLEST_NORMAL_F32
from compiler_plugin.targets.layouts import LaneLayout

#: The most keys whose scores are multiplied at once.
_STRIP_KEYS = 128


class AttentionLoop:
    def __init__(self, pipeline: Pipeline, tile: Tile) -> None:
        plan = pipeline.plan
        self.pipeline, self.tile, self.plan, self.work = pipeline, tile, plan, pipeline.work
        self.evaluator, self.team = pipeline.tiles.evaluator, Team(plan.target, pipeline.thread)
        self.layout = plan.instruction.accumulator
        self.zeros = Fragment.zeros(self.layout, plan.own_rows, plan.problem.head("e"))

    def lane(self) -> Val:
        """The thread's number in its consumer.

        Each use gets its own, so that nothing which follows from it holds a register in the loop.
        """
        return self._pinned((self.pipeline.thread,))[0] % self.plan.consumer_threads

    def rows(self) -> dict[int, Val]:
        """The thread's rows, by their offset from its first: each one's number in the tile."""
        own, _ = first_element(self.layout, self.lane())
        first = self.pipeline.consumer * self.plan.own_rows + own
        return {offset: first + offset for offset in self.zeros.row_offsets}

    def positions(self) -> dict[int, Sizes]:
        counts, tile = self.pipeline.tiles.counts, self.tile
        return {
            offset: counts.position(tile.head, tile.first_row + row)
            for offset, row in self.rows().items()
        }

    def run(self) -> tuple[Fragment, Softmax]:
        """The weighted sums of the values, and the softmax whose whole totals divide them."""
        start = self.zeros, Softmax.start(len(self.zeros.row_offsets))
        sums, state = branch(self.tile.steps > 0, partial(self._steps, *start), lambda: start)
        totals = softmax.across_lanes(self.team, self.layout, "arith.addf", state.totals)
        sums = self.pipeline.by_feature(sums.times(self.plan.averaging.factor))
        return sums, Softmax(state.shifts, totals)

    def _steps(self, sums: Fragment, state: Softmax) -> tuple[Fragment, Softmax]:
        pipeline, tile = self.pipeline, self.tile
        element = self.plan.averaging.operands["m"].element
        headroom = math.frexp(FLOAT8[element].largest)[1] - 1 if element in FLOAT8 else 8
        factors, held = self._factors(tile.first_key), pipeline.start(tile)
        pipeline.begin_turn()
        with loop(0, tile.steps, carry=(sums, state, factors, held)) as step:
            keep_rolled()
            sums, state, factors, held = step.carry
            position, key = tile.position + step.index, tile.first_key + step.index * self.plan.keys
            held = pipeline.acquire_keys(tile, step.index, held)
            scores, tops = self._masked(*self._scores(position, key), key)
            powers, shrinks, shifts = state.step(scores, tops, factors, self.team, headroom)
            # Scales are read while the exponentials are taken, so that no matmul waits for them.
            if self._has_factors and steps_along(self.work.score, "n"):
                factors = self._pinned(self._factors(key + self.plan.keys))
            totals = None if self._sums_codes else self._pinned(softmax.sums_of(powers))
            powers, scale = self._with_value_scales(powers, key)
            codes = pinned(self.plan, pipeline.for_values(powers).map(partial(_encode, element)))
            sums, of_codes = self._add_values(sums, self._pinned(shrinks), codes, scale, position)
            state = state.after(shifts, shrinks, totals or of_codes)
            step.carry = sums, state, factors, held
        pipeline.end_turn()
        pipeline.release("queries", tile.ordinal)
        return step.carry[:2]

    def _pinned(self, values: ByRow) -> ByRow:
        """Keep LLVM from putting off the work on `values` until the consumer's turn."""
        return tuple(map(nvidia.pinned, values)) if self.plan.is_async else values

    def _is_uniform(self, expr: Expr) -> bool:
        """Whether an expression has one value for all the keys of a step."""
        return all(block % self.plan.keys == 0 for block in steps_along(expr, "n"))

    def _first_column(self, fragment: Fragment, key: Val) -> Val:
        return key + first_element(fragment.layout, self.lane())[1]

    @property
    def _has_factors(self) -> bool:
        """Whether a step's scores are its products, each times a factor for its row."""
        return _is_multiple(self.work.score) and self._is_uniform(self.work.score)

    def _factors(self, key: Val) -> ByRow:
        """For each row, the factor that turns what `_scores` gives into exponents of 2."""
        if not self._has_factors:
            return (constant(math.log2(math.e), "f32"),) * len(self.zeros.row_offsets)
        score = self.work.score
        unit = expressions.literal(self.plan.scoring.factor * math.log2(math.e), score.type)
        (factor,) = expressions.substitute([score], {attention.product(): unit})
        places = ({**row, "n": key} for row in self.positions().values())
        return tuple(self.evaluator.scalar(factor, place) for place in places)

    def _operand(self, tile: SharedTile) -> ir.Value:
        """A tile as an operand. The softmax has no registers to spare for its descriptors."""
        return replace(tile, saves_registers=self.plan.is_async).build()

    def _scores(self, position: Val, key: Val) -> tuple[Fragment, ByRow]:
        """A step's scores, less any factors, and their maxima.

        The maxima of one strip of keys are taken while the next strip is multiplied.
        """
        pipeline, plan, issued = self.pipeline, self.plan, []
        tiles = pipeline.panels("queries", self.tile.ordinal), pipeline.panels("keys", position)
        width = min(plan.keys, _STRIP_KEYS)
        for first in range(0, plan.keys, width):
            onto: Fragment | LaneLayout = self.layout
            for queries, keys in zip(*tiles, strict=True):
                own = queries.slice_rows(pipeline.consumer * plan.own_rows, plan.own_rows)
                right = self._operand(keys.slice_rows(first, width))
                onto = products = matmul(self._operand(own), right, onto)
            issued.append(products)
        pipeline.end_turn()
        strips: list[Fragment] = []
        tops = []
        while issued:
            scores = pipeline.by_key(finished(plan, issued.pop(0), len(issued) * len(tiles[0])))
            if not issued:
                pipeline.release("keys", position)
            if not self._has_factors:
                columns = {"n": self._first_column(scores, key + len(strips) * width)}
                scaled = scores.times(plan.scoring.factor)
                scores = self.evaluator.over(self.work.score, scaled, self.positions(), columns)
            strips.append(scores)
            tops.append(self._pinned(softmax.maxima(scores)))
        larger = partial(apply, "arith.maxnumf")
        return Fragment.beside(strips), tuple(
            reduce(larger, row) for row in zip(*tops, strict=True)
        )

    def _masked(self, scores: Fragment, tops: ByRow, key: Val) -> tuple[Fragment, ByRow]:
        """The scores, with minus infinity for each key that its row does not see."""
        first, end = self.tile.common

        def mask() -> tuple[Fragment, ByRow]:
            start, seen = self._first_column(scores, key), {}
            for row, position in self.positions().items():
                low, high = self.pipeline.tiles.bounds(position)
                seen[row] = start - low, (low < high).select(high - low, 0)

            def atom(offsets: list[tuple[int, int]], own: Val) -> Val:
                keeps = vector_of([seen[row][0] + column < seen[row][1] for row, column in offsets])
                return keeps.select(own, -math.inf)

            masked = scores.with_atoms([atom(scores.offsets(c), own) for c, own in scores])
            return masked, softmax.maxima(masked)

        return rarely((key < first) | (key + self.plan.keys > end), mask, (scores, tops))

    def _with_value_scales(self, powers: Fragment, key: Val) -> tuple[Fragment, Val | None]:
        """The probabilities to multiply, and the scale of the step's values if they have one.

        Scales of smaller blocks multiply the probabilities, relative to the largest of them.
        """
        scale, rows = self.work.value_scale, self.positions()
        if expressions.literal_value(scale) == 1:
            return powers, None
        if self._is_uniform(scale):
            return powers, self.evaluator.scalar(scale, {**rows[0], "n": key})
        start = self._first_column(powers, key)
        scales = self.evaluator.over(scale, powers, rows, {"n": start})
        inside = [
            vector_of([start + column < self.tile.end for _, column in scales.offsets(corner)])
            for corner, _ in scales
        ]
        scales = scales.with_atoms(inside).map(lambda keeps, own: keeps.select(own, 0.0), scales)
        own = tuple(scales.map(magnitude).reduce("arith.maximumf").values())
        largest, *_ = softmax.across_lanes(self.team, scales.layout, "arith.maximumf", own)
        largest = apply("arith.maximumf", largest, largest.like(SMALLEST_NORMAL_F32))
        inverse = spread(scales, (apply("arith.divf", largest.like(1.0), largest),) * len(rows))
        return powers.map(lambda p, own, by: p * (own * by), scales, inverse), largest

    @property
    def _sums_codes(self) -> bool:
        """Whether the probabilities are summed as codes, while the consumer waits for wgmma.

        With scales on the values, it has other work then, and no registers to spare.
        """
        return self.plan.is_async and expressions.literal_value(self.work.value_scale) == 1

    def _sum_codes(self, codes: Fragment, element: str, position: Val) -> ByRow:
        # These waits pass at once, but ptxas moves nothing across their branches.
        self.pipeline.acquire_values(position)
        widening = Widening(element, "f16", self.plan.target)
        totals = self._pinned(softmax.sums_of_codes(codes, widening))
        self.pipeline.acquire_values(position)
        return totals

    def _add_values(
        self, sums: Fragment, shrinks: ByRow, codes: Fragment, scale: Val | None, position: Val
    ) -> tuple[Fragment, ByRow]:
        """Multiply by a step's values a strip at a time, and promote each strip's sums to f32.

        This also gives the sums of the codes, if it `_sums_codes`.
        """
        pipeline, plan, strips = self.pipeline, self.plan, []
        totals: ByRow = ()
        element, panels = plan.averaging.operands["m"].element, pipeline.panels("values", position)
        pipeline.acquire_values(position)
        pipeline.begin_turn()
        for first in range(0, sums.columns, plan.strip):
            onto: Fragment | LaneLayout = self.layout
            for number, values in enumerate(panels):
                left = codes.slice_columns(number * values.columns, values.columns).as_operand(
                    element
                )
                onto = added = matmul(
                    left.build(), self._operand(values.slice_rows(first, plan.strip)), onto
                )
            earlier, shrink = sums.slice_columns(first, plan.strip), spread(added, shrinks)
            if scale is not None:
                earlier = pinned(plan, earlier.map(Val.__mul__, shrink))
            if self._sums_codes and first == 0:
                totals = self._sum_codes(codes, element, position)
            added = finished(plan, added)
            if first + plan.strip == sums.columns:
                pipeline.release("values", position)
            if scale is None:
                strip = earlier.map(fma, shrink, added)
            else:
                strip = added.map(fma, spread(added, (scale,) * len(shrinks)), earlier)
            strips.append(pinned(plan, strip))
        return Fragment.beside(strips), totals


def _is_multiple(score: Expr) -> bool:
    """Whether a score is the product of a query and a key, times factors that do not use it."""
    if is_op(score, "arith.mulf", "arith.divf"):
        own = [x for x in score.operands if attention.product() in expressions.nodes([x])]
        is_factor = own == [score.operands[0]] or (len(own) == 1 and is_op(score, "arith.mulf"))
        return is_factor and _is_multiple(own[0])
    return score == attention.product()


def _encode(element: str, probabilities: Val) -> Val:
    """The probabilities' codes, packed in words. LLVM would take a longer vector apart by bytes."""
    if element not in FLOAT8:
        return probabilities.to(element).regroup("i32")
    runs = (probabilities.slice(first, 4) for first in range(0, probabilities.type.shape[0], 4))
    codes = (apply(SATURATE, run, type=vector_type(4, element)).bitcast("i8") for run in runs)
    return vector_of([word for run in codes for word in run.regroup("i32").elements()])
