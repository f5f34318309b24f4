"""Merges a matmul with a later op that reads its results element by element."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.dialects import kernel_ops, scaled_matmul
from compiler_plugin.dialects.computation import Computation, Result
from compiler_plugin.dialects.matmul_reader import read_matmul
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.expressions import Expr, Load
from compiler_plugin.matching import neighbours, tracing
from compiler_plugin.matching.neighbours import unshaped
from compiler_plugin.spec.tensors import Indexing


@dataclass(frozen=True)
class Candidate:
    """A matmul, `first`, that could merge into a later op, `second`, which reads its results."""

    first_op: ir.Operation
    first: ScaledMatmul
    second_op: ir.Operation
    second: Computation
    #: The second op's inputs that the first computes, each with its number among the first's
    #: results.
    passed: dict[Load, int]
    #: The ops between the two that depend on the first.
    dependents: list[ir.Operation]

    @staticmethod
    def into(op: ir.Operation) -> Iterator[Candidate]:
        """A candidate for each matmul that could move down to `op`."""
        second = kernel_ops.read(op)
        sources = (
            ops.producer(unshaped(read.source), scaled_matmul.NAME) for read in second.inputs
        )
        for first_op in dict.fromkeys(filter(None, sources)):
            first = read_matmul(first_op)
            passed = {
                read: unshaped(read.source).result_number
                for read in second.inputs
                if unshaped(read.source) in list(first_op.results)
            }
            dependents = neighbours.dependents(first_op, until=op)
            if dependents is None or not _line_up(first, second, passed):
                continue
            late = {value for late_op in (first_op, *dependents) for value in late_op.results}
            others = list(second.operands)
            for read in passed:
                others.remove(read)
            if not any(other.source in late for other in others):
                yield Candidate(first_op, first, op, second, passed, dependents)

    @property
    def _kept(self) -> list[ir.Value]:
        """The first op's results that something other than the second needs too."""

        def escapes(value: ir.Value) -> bool:
            users = [op for op in ops.users(value) if op != self.second_op]
            return any(op.name not in tracing.RESHAPES or escapes(op.result) for op in users)

        return list(filter(escapes, self.first_op.results))

    def results(self, second: Computation) -> tuple[Result, ...]:
        """The merged op's results. `second` is the second op, or a stand-in with other sums."""
        known: dict[Expr, Expr] = {r: self.first.epilogue[n] for r, n in self.passed.items()}
        second = second.with_epilogue(expressions.substitute(second.epilogue, known))
        return (*(self.first.results[value.result_number] for value in self._kept), *second.results)

    def replace_with(self, merged: ScaledMatmul) -> ir.Operation:
        """Replace both ops by `merged`, whose results must be those that `results` gives."""
        with ops.before(self.second_op), self.first_op.location:
            new = merged.build()
        for old, value in zip([*self._kept, *self.second_op.results], new.results, strict=True):
            old.replace_all_uses_with(value)
        for op in self.dependents:
            op.move_before(self.second_op)
        views = [op for op in self.dependents if op.name in tracing.RESHAPES]
        neighbours.erase_unused([self.second_op, *views, self.first_op])
        return new


def _line_up(first: ScaledMatmul, second: Computation, passed: dict[Load, int]) -> bool:
    """Whether the second op reads each element at the row and column where the first makes it."""
    if isinstance(second, ScaledMatmul):
        if (first.axes, first.groups, first.rows) != (second.axes, second.groups, second.rows):
            return False
    elif first.result_axes != second.axes:
        return False
    sizes = {axis: first.static_size(axis) for axis in first.result_axes}
    if any(second.static_size(axis) != size for axis, size in sizes.items()):
        return False

    def varying(indexing: Indexing) -> Indexing:
        return tuple(dim for dim in indexing if sizes[dim.axis] != 1)

    # A reshape keeps the number of elements, which settles one dynamic size but not two.
    is_settled = sum(not size for size in sizes.values()) < 2 or all(
        unshaped(r.source) == r.source for r in passed
    )
    return is_settled and all(
        first.results[n].is_matrix and varying(read.index) == varying(first.results[n].indexing)
        for read, n in passed.items()
    )
