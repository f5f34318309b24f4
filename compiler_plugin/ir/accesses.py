"""The ops that read or write a tensor at computed positions, and the checks of those positions."""

from collections.abc import Callable, Iterator, Sequence

from iree.compiler import ir
from iree.compiler.dialects import linalg

from compiler_plugin.ir import ops, tensors, values
from compiler_plugin.ir.control import check
from compiler_plugin.ir.integers import depends_on_data, largest
from compiler_plugin.ir.values import Int, Val, as_val

SCATTER, GATHER = "iree_linalg_ext.scatter", "iree_linalg_ext.gather"
OUT_OF_RANGE = "an index is out of range"


def clamped(index: Val, size: Int) -> Val:
    """Clamp a signed index into a dimension of this size."""
    return values.clamped(index, 0, size - 1)


def checked(index: Val, size: Int, user: ir.Operation) -> Val:
    """Assert that an index is in range, and clamp it so that it is safe to use even if not."""
    check(index < size, user, OUT_OF_RANGE)
    return clamped(index, size)


def unproven_indices(access: ir.Operation) -> Iterator[tuple[int, Int]]:
    """The operands of a `tensor.extract` or `tensor.insert` that data may put out of range.

    Each comes with the size of its dimension.
    """
    first = 2 if access.name == "tensor.insert" else 1
    tensor = access.operands[first - 1]
    for dimension, size in enumerate(tensors.static_shape(tensor)):
        index = access.operands[first + dimension]
        if depends_on_data(index) and not (size and largest(index) < size):
            yield first + dimension, tensors.size_of(tensor, dimension)


def by_position(sizes: Sequence[Int], loop: int) -> Val:
    """In a generic's body: the size that a loop's counter selects, or the only one."""
    size = as_val(sizes[0], "index")
    for position, other in enumerate(sizes[1:], 1):
        size = (
            Val(linalg.IndexOp(loop).result).equals(position).select(as_val(other, "index"), size)
        )
    return size


def _has_coordinates(op: ir.Operation) -> bool:
    """Whether the last dimension of a scatter's or gather's indices runs over coordinates."""
    indices, slices = op.operands[1].type, op.operands[0 if op.name == SCATTER else -1].type
    depth = len(op.attributes["dimension_map"])
    if depth > 1 or not indices.rank or indices.shape[-1] != 1:
        return depth > 1
    return bool(indices.rank > 1 or slices.shape[:1] != [1])


def batch_shape(op: ir.Operation) -> list[Int]:
    """The dimensions of a scatter's or gather's indices that number its slices."""
    shape = tensors.shape_of(op.operands[1])
    return shape[:-1] if _has_coordinates(op) else shape


def scatter_limits(op: ir.Operation) -> list[Int]:
    """For each coordinate of a scatter or gather, the number of places at which a slice fits."""
    operands = list(op.operands)
    slices, whole = (operands[0], operands[-1])[:: 1 if op.name == SCATTER else -1]
    window = tensors.shape_of(slices)[len(batch_shape(op)) :]
    window = [*[1] * (whole.type.rank - len(window)), *window]
    return [tensors.size_of(whole, d) - window[d] + 1 for d in op.attributes["dimension_map"]]


def scatter_index(
    index: Val, op: ir.Operation, limits: Sequence[Int], bound: Callable[[Val, Val], Val]
) -> Val:
    """In a generic over a scatter's or gather's indices, apply `bound` to one and its limit."""
    limit = by_position(limits, op.operands[1].type.rank - 1)
    bounded = bound(index.cast("arith.index_cast", "index"), limit)
    return bounded.cast("arith.index_cast", ops.element_name(index.raw))
