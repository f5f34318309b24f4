"""The ops with which an epilogue mixes the two halves of each head, as a rotary embedding does.

    %low = "fp8.half"(%x) {axis = "n", run = 128, number = 0} : (f32) -> f32
    %y = "fp8.join_halves"(%first, %second) {axis = "n", run = 128} : (f32, f32) -> f32

The axis is cut into runs. `fp8.half` gives each element the value at its own place in one half of
its run. `fp8.join_halves` gives its first operand in a run's first half, and otherwise its second.
"""

from collections.abc import Iterable

from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.expressions import Apply, Expr
from compiler_plugin.spec.tensors import OTHER_AXIS, Dim

NAMES = HALF, JOIN = "fp8.half", "fp8.join_halves"


def _node(name: str, operands: tuple[Expr, ...], **attributes: object) -> Apply:
    converted = {key: ops.attribute(value) for key, value in attributes.items()}
    return Apply(operands[0].type, name, operands, converted)


def half(value: Expr, run: int, number: int) -> Apply:
    """One half of each run of so many columns."""
    return _node(HALF, (value,), axis="n", run=run, number=number)


def join(first: Expr, second: Expr, run: int) -> Apply:
    return _node(JOIN, (first, second), axis="n", run=run)


def run_of(node: Apply) -> Dim:
    """The axis that the op cuts, with the length of a run as its block."""
    return Dim(node.attributes["axis"].value, node.attributes["run"].value)


def transposed(node: Apply) -> Apply:
    axis = ops.attribute(OTHER_AXIS[run_of(node).axis])
    return Apply(node.type, node.name, node.operands, {**node.attributes, "axis": axis})


def within(roots: Iterable[Expr]) -> list[Apply]:
    return [n for n in expressions.nodes(roots) if isinstance(n, Apply) and n.name in NAMES]


def source(node: Apply, corner: tuple[int, int]) -> tuple[Expr, tuple[int, int]]:
    """The operand that gives the op's value at an offset from a run's start, and where it does."""
    run, place = run_of(node), list(corner)
    axis, length = "mn".index(run.axis), run.block // 2
    own = place[axis] // length % 2
    if node.name == JOIN:
        return node.operands[own], corner
    place[axis] += (node.attributes["number"].value - own) * length
    return node.operands[0], (place[0], place[1])
