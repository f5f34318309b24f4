"""Attention, assembled from its tiles, a pipeline and its main loop."""

import math
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects.arith import CmpFPredicate

from compiler_plugin.gpu.arguments import Arguments, Sizes, WorkspaceAccess
from compiler_plugin.gpu.attention.lock_step import LockStep
from compiler_plugin.gpu.attention.positions import Evaluator
from compiler_plugin.gpu.attention.softmax import ByRow, exp2, finite, spread
from compiler_plugin.gpu.attention.specialised import Specialised
from compiler_plugin.gpu.attention.tiles import Counts, Tile, Tiles
from compiler_plugin.gpu.fragments import Fragment, first_element
from compiler_plugin.gpu.isa.ids import thread_id, workgroup_id
from compiler_plugin.ir import ops
from compiler_plugin.ir.control import loop, when
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import (
    Int,
    Val,
    apply,
    as_val,
    ceil_div,
    compare_floats,
    constant,
    fma,
    vector_of,
    vector_type,
    widened,
)
from compiler_plugin.kernels.attention_loop import AttentionLoop
from compiler_plugin.kernels.kernel import Kernel
from compiler_plugin.planning.attention import AttentionPlan
from compiler_plugin.targets import Gpu
from compiler_plugin.targets.layouts import LaneLayout

#: The words in a vector of the workspace.
_RUN = 4


def dispatches(plan: AttentionPlan) -> tuple[Kernel, ...]:
    """The kernels that are launched in turn. The first of two fills a workspace."""
    first = AttentionKernel(plan.target, plan)
    return (first, _CombineSplits(plan.target, plan)) if plan.splits_keys else (first,)


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """With split keys, the workspace has for each row of each piece its sums, shift and total.

    The last two are there twice, which keeps the rows aligned.
    """

    target: Gpu
    plan: AttentionPlan

    @property
    def threads(self) -> int:
        return self.plan.threads

    def workgroups(self, sizes: Sizes) -> Int:
        return Counts(self.plan, sizes).workgroups

    @property
    def workspace_access(self) -> WorkspaceAccess | None:
        return "write" if self.plan.splits_keys else None

    @property
    def _row_words(self) -> int:
        return self.plan.problem.head("e") + _RUN

    def workspace_words(self, sizes: Sizes) -> Int:
        counts = Counts(self.plan, sizes)
        return counts.heads * counts.splits * counts.rows * self._row_words

    def _saved(self, arguments: Arguments, piece: Val, row: Val, column: Int) -> Pointer:
        assert arguments.workspace
        rows = widened(piece * Counts(self.plan, arguments.sizes).rows + row)
        return arguments.workspace + (rows * self._row_words + widened(column)) * 4

    def attributes(self) -> dict[str, ir.Attribute]:
        is_cuda = self.target.driver == "cuda"
        return {"nvvm.minctasm": ops.integer_attribute(1, "i32")} if is_cuda else {}

    def build(self, arguments: Arguments) -> None:
        evaluator, counts = Evaluator(arguments), Counts(self.plan, arguments.sizes)
        pipeline = (Specialised if self.plan.is_async else LockStep)(Tiles(counts, evaluator))

        def compute(tile: Tile) -> None:
            main_loop = AttentionLoop(pipeline, tile)
            sums, softmax = main_loop.run()
            rows, (_, column) = main_loop.rows(), first_element(sums.layout, main_loop.lane())
            inside = {offset: tile.first_row + row < counts.rows for offset, row in rows.items()}
            if not self.plan.splits_keys:
                evaluator.store(
                    _divided(sums, softmax.totals), main_loop.positions(), column, inside
                )
                return
            for (offset, row), *state in zip(
                rows.items(), softmax.shifts, softmax.totals, strict=True
            ):
                with when(inside[offset]):
                    for at, run in sums.runs(offset, _RUN):
                        self._saved(arguments, tile.piece, row, column + at).store(run)
                    with when(as_val(column).equals(0)):
                        self._saved(arguments, tile.piece, row, sums.columns).store(
                            vector_of(state * 2)
                        )

        pipeline.run(compute)


def _divided(sums: Fragment, totals: ByRow) -> Fragment:
    """The averages. A row that has seen no key has sums of zero."""
    divisors = (
        compare_floats(CmpFPredicate.OEQ, total, 0.0).select(1.0, total) for total in totals
    )
    inverses = tuple(apply("arith.divf", divisor.like(1.0), divisor) for divisor in divisors)
    return sums.map(Val.__mul__, spread(sums, inverses))


class _CombineSplits(AttentionKernel):
    """The second dispatch. A thread adds a few columns of one row's pieces, in their order."""

    @property
    def threads(self) -> int:
        return 128

    @property
    def workspace_access(self) -> WorkspaceAccess | None:
        return "read"

    @property
    def _runs_a_row(self) -> int:
        return self.plan.problem.head("e") // _RUN

    def workgroups(self, sizes: Sizes) -> Int:
        counts = Counts(self.plan, sizes)
        return ceil_div(counts.heads * counts.rows * self._runs_a_row, self.threads)

    def build(self, arguments: Arguments) -> None:
        counts, width = Counts(self.plan, arguments.sizes), self.plan.problem.head("e")
        number = workgroup_id() * self.threads + thread_id()
        of_batch, column = number // self._runs_a_row, number % self._runs_a_row * _RUN
        with when(of_batch < counts.heads * counts.rows):
            head, row = of_batch // counts.rows, of_batch % counts.rows

            def read(split: Val, first: Int, count: int) -> Val:
                at = self._saved(arguments, head * counts.splits + split, row, first)
                return at.load(vector_type(count, "f32"))

            with loop(0, counts.splits, carry=constant(-math.inf, "f32")) as largest:
                shift, _ = read(largest.index, width, 2).elements()
                largest.carry = apply("arith.maxnumf", largest.carry, shift)
            zeros = constant(0.0, vector_type(_RUN, "f32"))
            with loop(0, counts.splits, carry=(zeros, zeros)) as adding:
                shift, total = read(adding.index, width, 2).elements()
                share = exp2(vector_of([shift - finite(largest.carry)] * _RUN))
                terms = read(adding.index, column, _RUN), vector_of([total] * _RUN)
                sums, totals = (fma(share, *pair) for pair in zip(terms, adding.carry, strict=True))
                adding.carry = sums, totals
            own = Fragment(LaneLayout((), ((0, 1), (0, 2))), 1, _RUN, adding.carry[:1])
            averages = _divided(own, (adding.carry[1].elements()[0],))
            Evaluator(arguments).store(averages, {0: counts.position(head, row)}, column, {0: None})
