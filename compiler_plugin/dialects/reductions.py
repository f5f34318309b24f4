"""The reductions in an epilogue. Each gives every element the value for the block around it.

    %amax = "fp8.block_max"(%magnitude) {of = "arith.maximumf", m = 1, n = 128} : (f32) -> f32
    %squares = "fp8.row_sum"(%square) : (f32) -> f32

Blocks start at the origin, and the last may be partial. A block spans the whole of any axis that
the op does not name. Only a quantiser takes sums, and their block is a row.
"""

import math
from collections.abc import Iterable, Sequence

from compiler_plugin.dialects import halves
from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.expressions import Accumulator, Apply, Expr, Load, Position, is_op
from compiler_plugin.spec.tensors import Dim, Indexing

NAMES = BLOCK_MAX, ROW_SUM = "fp8.block_max", "fp8.row_sum"

#: The ops that may combine a block's values, and what each gives for no values at all.
IDENTITIES = {"arith.maximumf": -math.inf, "arith.maxnumf": math.nan}


def block_max(value: Expr, combiner: str, block: Indexing) -> Apply:
    """The maximum of the f32 `value` over each block, as the op `combiner` takes it."""
    attributes = {"of": combiner, **{dim.axis: dim.block for dim in block}}
    return Apply(
        value.type, BLOCK_MAX, (value,), {k: ops.attribute(v) for k, v in attributes.items()}
    )


def over(maximum: Apply, block: Indexing) -> Apply:
    """The same maximum, taken over other blocks."""
    return block_max(maximum.operands[0], combiner_of(maximum), block)


def row_sum(value: Expr) -> Apply:
    return Apply(value.type, ROW_SUM, (value,))


def within_row(node: Expr) -> Expr:
    """A maximum with its blocks cut down to single rows, or any other node as it is."""
    if not (isinstance(node, Apply) and node.name == BLOCK_MAX):
        return node
    return over(node, (Dim("m"), *(dim for dim in block_of(node) if dim.axis == "n")))


def within_rows(roots: Sequence[Expr]) -> list[Expr]:
    """Cut each maximum's blocks down to single rows, which changes nothing if M is 1."""
    return expressions.rewrite(roots, within_row)


def combiner_of(reduction: Apply) -> str:
    return "arith.addf" if reduction.name == ROW_SUM else str(reduction.attributes["of"].value)


def identity_of(reduction: Apply) -> float:
    """The value that a reduction gives for no elements at all."""
    return -0.0 if reduction.name == ROW_SUM else IDENTITIES[combiner_of(reduction)]


def block_of(reduction: Apply) -> Indexing:
    """The indexing of a tensor that holds the reduction's value for each block."""
    if reduction.name == ROW_SUM:
        return (Dim("m"),)
    sizes = reduction.attributes
    return tuple(Dim(axis, sizes[axis].value) for axis in "mn" if axis in sizes)


def within(roots: Iterable[Expr]) -> list[Apply]:
    """The reductions in the expressions."""
    return [n for n in expressions.nodes(roots) if isinstance(n, Apply) and n.name in NAMES]


def has_sums(roots: Iterable[Expr]) -> bool:
    return any(node.name == ROW_SUM for node in within(roots))


def spans(roots: Sequence[Expr]) -> dict[Expr, tuple[int, int]]:
    """For each node, how many rows and how many columns of a tile share its value; 0 means all."""
    found: dict[Expr, tuple[int, int]] = {}
    for node in expressions.nodes(roots):
        steps: dict[str, int]
        if isinstance(node, Apply) and is_op(node, *NAMES):
            steps = {dim.axis: dim.block for dim in block_of(node)}
        elif isinstance(node, Load):
            # A tile may start in the middle of an input's block.
            steps = {dim.axis: 1 for dim in node.index}
        elif isinstance(node, Position):
            steps = {node.where: 1}
        elif isinstance(node, Accumulator) or is_op(node, *halves.NAMES):
            steps = {"m": 1, "n": 1}
        else:
            own = [found[operand] for operand in node.operands]
            steps = {axis: math.gcd(*(span[i] for span in own)) for i, axis in enumerate("mn")}
        found[node] = steps.get("m", 0), steps.get("n", 0)
    return found
