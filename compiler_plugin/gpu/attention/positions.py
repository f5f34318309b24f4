"""Evaluates an attention's expressions at a position, or over a fragment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from compiler_plugin.dialects.attention import Attention
from compiler_plugin.gpu.arguments import Arguments, Sizes
from compiler_plugin.gpu.epilogue.epilogue import from_storage, to_storage
from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.ir import expressions
from compiler_plugin.ir.control import when
from compiler_plugin.ir.expressions import Accumulator, Apply, Expr, Load, Position
from compiler_plugin.ir.values import Int, Val, as_val, minimum, vector_of
from compiler_plugin.spec.formats import storage_type


@dataclass(frozen=True)
class Evaluator:
    arguments: Arguments

    @property
    def work(self) -> Attention:
        assert isinstance(self.arguments.op, Attention)
        return self.arguments.op

    def _leaf(self, node: Expr, position: Sizes) -> Val:
        """A leaf's value, in its storage type. A position past the last key stands for that key."""
        if isinstance(node, Position):
            return as_val(position[node.where])
        assert isinstance(node, Load)
        source = self.arguments.operands[node]
        if isinstance(source, Val):
            return to_storage(source, str(node.type))
        if "n" in source.spec.axes:
            position = {**position, "n": minimum(position["n"], source.sizes["n"] - 1)}
        return source.at(position).load(storage_type(str(node.type)), invariant=True)

    @staticmethod
    def _typed(node: Expr, stored: Val) -> Val:
        is_position = isinstance(node, Position)
        return stored.to("index") if is_position else from_storage(stored, str(node.type))

    def scalar(self, expr: Expr, position: Sizes) -> Val:
        return expressions.build([expr], lambda n: self._typed(n, self._leaf(n, position)))[0]

    def over(
        self, expr: Expr, sums: Fragment, rows: Mapping[int, Sizes], columns: Sizes
    ) -> Fragment:
        """An expression's value at each element of `sums`, for which its `Accumulator` stands.

        `rows` has each row's position, and `columns` the axis of the columns with the first one.
        """
        ((axis, first),) = columns.items()

        @cache
        def leaf(node: Expr, row: int, column: int) -> Val:
            return self._leaf(node, {**rows[row], axis: first + column})

        def atom(offsets: list[tuple[int, int]], own: Val) -> Val:
            def visit(node: Expr, operands: list[Val]) -> Val:
                if isinstance(node, Apply):
                    return node.build(operands, lanes=len(offsets))
                if isinstance(node, Accumulator):
                    return own
                shared = _shared_offset(node, axis)
                return self._typed(node, vector_of([leaf(node, *shared(*at)) for at in offsets]))

            return expressions.fold([expr], visit)[0]

        return sums.with_atoms([atom(sums.offsets(corner), own) for corner, own in sums])

    def store(
        self,
        averages: Fragment,
        rows: Mapping[int, Sizes],
        column: Int,
        inside: Mapping[int, Val | None],
    ) -> None:
        """Store the results for some rows' averages, which start at this column."""
        (result,), (tensor,) = self.work.results, self.arguments.results
        values = self.over(result.value, averages, rows, {"e": column})
        values = values.map(lambda atom: to_storage(atom, tensor.spec.element))
        for row, position in rows.items():
            start = tensor.at({**position, "e": column})
            with when(inside[row]):
                for offset, run in values.runs(row, 128 // tensor.spec.bits):
                    (start + offset * tensor.spec.element_bytes).store(run)


def _shared_offset(leaf: Expr, axis: str) -> Callable[[int, int], tuple[int, int]]:
    """A function from an offset to the first one at which a leaf is sure to have the same value."""
    axes = (
        {leaf.where} if isinstance(leaf, Position) else {d.axis for d in getattr(leaf, "index", ())}
    )
    return lambda row, column: (row * bool(axes & {"m", "q"}), column * (axis in axes))
