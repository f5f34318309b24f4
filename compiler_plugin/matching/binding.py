"""Turns traced expressions into ones over M, N and K, reshaping the tensors that they read."""

from collections.abc import Container, Sequence

from iree.compiler import ir

from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Expr, Load, Position
from compiler_plugin.ir.values import Int
from compiler_plugin.matching.digits import Axes, Digits, flatten
from compiler_plugin.matching.tracing import Opaque
from compiler_plugin.spec.formats import ELEMENT_BITS, ELEMENT_BYTES
from compiler_plugin.spec.tensors import Dim, G, Indexing, unstacked


def can_bind(expr: Expr, axes: Axes, types: Container[str] = ELEMENT_BYTES) -> bool:
    """Whether `bind` can index every load in `expr` by whole axes, and count every position."""
    for node in expressions.nodes([expr]):
        if isinstance(node, Load):
            if str(node.type) not in types or axes.indexing(node.index) is None:
                return False
        elif isinstance(node, Position) and not _is_countable(node.where, axes):
            return False
    return True


def bind(exprs: Sequence[Expr], axes: Axes, types: Container[str] = ELEMENT_BYTES) -> list[Expr]:
    """Rewrite `exprs` to index each load by `Dim`s, and put each position on a whole axis."""
    if not all(can_bind(expr, axes, types) for expr in exprs):
        raise Opaque("a tensor's layout does not reduce to rows and columns")

    def change(node: Expr) -> Expr:
        if isinstance(node, Load):
            indexing = axes.indexing(node.index) or ()
            return Load(node.type, _collapse(node, axes, indexing), indexing)
        return _count(node, axes) if isinstance(node, Position) else node

    return expressions.rewrite(exprs, change)


def repeated_over_batch(expr: Expr, axes: Axes) -> Expr:
    """Repeat the tensors that vary only with inner batch loops, for each step of the outer ones."""
    batch = axes.loops["g"]

    def repeat(node: Expr) -> Expr:
        read = flatten(node.index) if isinstance(node, Load) else ()
        outer = batch[: batch.index(read[0].loop)] if read and read[0].loop in batch else ()
        if not (outer and isinstance(node, Load)):
            return node
        shape = [
            *(tensors.size_of(*loop.span) for loop in outer if loop.span),
            *tensors.shape_of(node.source),
        ]
        whole = ir.AffineMap.get_identity(len(shape))
        inputs = [(node.source, whole.get_minor_submap(len(node.index)))]
        outputs = [(tensors.empty(shape, node.source.type.element_type), whole)]
        (copies,) = tensors.generic(inputs, outputs, lambda elements: elements[:1])
        return Load(node.type, copies, (*(loop.digits for loop in outer), *node.index))

    return expressions.rewrite([expr], repeat)[0]


def with_axes(indexing: Indexing, axes: str) -> Indexing:
    """`indexing` with the axes of size 1, which have no digits, put back in the order of `axes`."""
    (stack, matrix), own = unstacked(indexing), axes.removeprefix("g")
    return (G if "g" in axes else stack) + (
        matrix if len(matrix) == len(own) else tuple(map(Dim, own))
    )


def _collapse(read: Load, axes: Axes, indexing: Indexing) -> ir.Value:
    """Reshape a loaded tensor to one dimension for each axis.

    It keeps its own sizes, so that a mismatch still shows.
    """
    if not isinstance(read.source.type, ir.RankedTensorType):
        return read.source
    # A word may hold several codes, which the index counts.
    word, bits = read.source.type.element_type.width, ELEMENT_BITS.get(str(read.type), 64)
    codes = max(1, word // bits)
    factors: dict[str | None, list[Int]] = {dim.axis: [] for dim in indexing}
    for dimension, digits in enumerate(read.index):
        owners = [axes.axis_of(digit.loop) for digit in digits]
        if len(set(owners)) == 1:
            is_last = not any(read.index[dimension + 1 :])
            factors[owners[0]].append(tensors.size_of(read.source, dimension) * codes**is_last)
        else:
            for owner, digit in zip(owners, digits, strict=True):
                factors[owner].append(digit.extent or 0)
    shape = [tensors.product(sizes) for sizes in factors.values()]
    if codes == 1:
        return tensors.reshape(read.source, shape)
    if isinstance(shape[-1], int) and shape[-1] % codes:
        raise Opaque("a row of packed codes does not start on a word")
    shape[-1] //= 8 // bits
    if word == 8:
        return tensors.reshape(read.source, shape)
    return tensors.bitcast(read.source, shape, "i8")


def _is_countable(digits: Digits, axes: Axes) -> bool:
    whole_axes = [loops[0] for loops in axes.loops.values() if len(loops) == 1]
    inner_extents_known = all(digit.extent for digit in digits[1:])
    return inner_extents_known and all(d.loop in whole_axes and not d.piece for d in digits)


def _count(position: Position, axes: Axes) -> Expr:
    """Build the expression for the number that a position's digits spell."""

    def step(name: str, left: Expr, right: int) -> Expr:
        return expressions.binary(name, left, expressions.literal(right, position.type))

    total: Expr | None = None
    for digit in position.where:
        value: Expr = Position(ops.type_named("index"), axes.axis_of(digit.loop))
        if digit.step > 1:
            value = step("arith.divui", value, digit.step)
        if not digit.is_leading:
            value = step("arith.remui", value, digit.extent)
        if total is not None:
            value = expressions.binary("arith.addi", step("arith.muli", total, digit.extent), value)
        total = value
    return total or expressions.literal(0, position.type)
