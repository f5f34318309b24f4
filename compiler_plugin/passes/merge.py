"""`merge`: ops that could each be a kernel become one, where the target's tiles allow it."""

from dataclasses import dataclass, replace
from functools import cache

from iree.compiler import ir

from compiler_plugin.analysis.problems import problem_of
from compiler_plugin.dialects import kernel_ops, quantiser, reductions, scaled_matmul
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.expressions import Expr
from compiler_plugin.matching import neighbours
from compiler_plugin.matching.merging import Candidate
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning import selection
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.spec.problems import Problem
from compiler_plugin.targets import Gpu


@dataclass(frozen=True)
class Merge(Pass):
    """Merge the two matmuls of a gated pair, and merge a quantiser into a matmul's epilogue."""

    name = "merge"
    target: Gpu
    batch_invariant: bool = False
    config: KernelConfig | None = None

    def run(self, module: ir.Operation) -> None:
        found = list(kernel_ops.walk(module))
        if len(found) < 2:
            return
        # A later op's sizes are those of an earlier op's results.
        for op, work in reversed(found):
            kernel_ops.resolve_sizes(op, work)
        pays = cache(lambda apart, merged: selection.merging_pays(apart, merged, self.options))
        # A merge removes its own op and an earlier one, so the ops still to come stay.
        for name, combine in ((scaled_matmul.NAME, _gated_pair), (quantiser.NAME, _with_quantiser)):
            for op in ops.walk(module, name):
                for candidate in Candidate.into(op):
                    merged = combine(candidate)
                    if merged and _fits(merged) and pays(_problems(candidate), problem_of(merged)):
                        candidate.replace_with(merged)
                        break


def _fits(matmul: ScaledMatmul) -> bool:
    # Each maximum of the whole tensor leaves the kernel as a result of its own.
    whole = [node for node in reductions.within(matmul.epilogue) if not reductions.block_of(node)]
    written = len(whole) + len(matmul.results)
    operands = len(matmul.operands) - len(matmul.inputs)
    return neighbours.fits_one_kernel(matmul.epilogue, operands + written)


def _problems(candidate: Candidate) -> tuple[Problem, ...]:
    both = candidate.first, candidate.second
    return tuple(problem_of(work) for work in both if isinstance(work, ScaledMatmul))


def _gated_pair(candidate: Candidate) -> ScaledMatmul | None:
    """The two matmuls as one with two right operands, or `None` if their main loops differ."""
    first, second = candidate.first, candidate.second
    assert isinstance(second, ScaledMatmul)

    def main_loop(matmul: ScaledMatmul) -> object:
        return matmul.lhs, replace(problem_of(matmul), inputs=(), results=(), epilogue_cost=0)

    # A tile holds two right operands at most, and sparse weights must be the left operand.
    rights = first.rights + second.rights
    if len(rights) > 2 or first.rhs.metadata or main_loop(first) != main_loop(second):
        return None
    own, other = (scaled_matmul.accumulator(first.sum_type, number) for number in (0, 1))
    renumbered = second.with_epilogue(expressions.substitute(second.epilogue, {own: other}))
    notes = tuple(dict.fromkeys(first.notes + second.notes))
    return replace(first, rights=rights, results=candidate.results(renumbered), notes=notes)


def _with_quantiser(candidate: Candidate) -> ScaledMatmul | None:
    """The matmul with the quantiser in its epilogue, or `None` if a tile cannot compute that."""
    merged = replace(candidate.first, results=candidate.results(candidate.second))
    matrices = [result.value for result in merged.results if result.is_matrix]
    if not (matrices and merged.allows_maxima) or reductions.has_sums(merged.epilogue):
        return None
    awaited = reductions.within(matrices)
    if merged.static_size("m") == 1:
        # With M = 1, nothing shows whether a maximum is taken row by row. Assume that it is, so
        # that the ops merge as they would with more rows.
        rows: dict[Expr, Expr] = {node: reductions.within_row(node) for node in awaited}
        return merged.with_epilogue(expressions.substitute(merged.epilogue, rows))
    # No tile sees the whole tensor, so its maximum can only be a result.
    return merged if all(map(reductions.block_of, awaited)) else None
