"""Estimates an epilogue's cost in instructions, for the planners."""

from collections.abc import Sequence

from compiler_plugin.dialects import halves, reductions
from compiler_plugin.dialects.scaling import Scaled
from compiler_plugin.ir.expressions import Apply, Expr, is_op

_FREE_OPS = ("arith.constant", "arith.bitcast", "math.absf", *halves.NAMES)
_SLOW_OP_COST = 12
#: The cost of a division by a block's scale once `saturate` has rewritten it, less that of the
#: clamp which the same pass removes.
_BLOCK_DIVISION_COST = 4


def instructions(epilogue: Sequence[Expr]) -> int:
    """About how many instructions an element takes, without those that run once for a block."""
    spans = reductions.spans(epilogue)
    return sum(_cost(node) for node in spans if isinstance(node, Apply) and max(spans[node]) <= 1)


def _cost(node: Apply) -> int:
    if scaled := Scaled.read(node):
        return sum(1 + _SLOW_OP_COST * factor.divides for factor in scaled.factors)
    if node.name == "arith.divf":
        _, divisor = node.operands
        if reductions.within([divisor]):
            return _BLOCK_DIVISION_COST
        if any(is_op(term, "math.exp") for term in divisor.operands):
            return 0  # `streamline` makes one slow op of a sigmoid
    is_slow = node.name.startswith(("math.", "arith.div"))
    return 0 if node.name in _FREE_OPS else 1 + _SLOW_OP_COST * is_slow
