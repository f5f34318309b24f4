"""Tensors in the host program: their sizes, reshapes, and generic ops."""

import math
from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Int, Val, as_val

#: The ops whose last operands are the result's dynamic sizes.
_END_WITH_SIZES = (
    "tensor.empty",
    "tensor.expand_shape",
    "flow.tensor.reshape",
    "flow.tensor.bitcast",
    "iree_tensor_ext.bitcast",
)


def static_shape(value: ir.Value) -> list[int | None]:
    """Each dimension's size, or `None` where it is dynamic. A scalar has no dimensions."""
    if not isinstance(value.type, ir.RankedTensorType):
        return []
    return [None if size < 0 else size for size in value.type.shape]


def tensor_type(shape: Sequence[Int], element: ir.Type) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    return ir.RankedTensorType.get(
        [size if isinstance(size, int) else dynamic for size in shape], element
    )


def dynamic_sizes(shape: Sequence[Int]) -> list[ir.Value]:
    return [size.raw for size in shape if isinstance(size, Val)]


def shape_of(value: ir.Value) -> list[Int]:
    return [size_of(value, dimension) for dimension in range(len(static_shape(value)))]


def size_of(value: ir.Value, dimension: int) -> Int:
    """One dimension's size, taken from what defines it, so as not to keep `value` alive."""
    shape = static_shape(value)
    if (size := shape[dimension]) is not None:
        return size
    op = ops.producer(value)
    if op is not None and op.name == "linalg.generic":
        return size_of(op.opview.outputs[value.result_number], dimension)
    if op is not None and op.name in _END_WITH_SIZES:
        return Val(op.operands[len(op.operands) - shape[dimension:].count(None)])
    if op is not None and op.name == "tensor.collapse_shape":
        dims = op.attributes["reassociation"][dimension]
        return product([size_of(op.operands[0], dim.value) for dim in dims])
    return Val(tensor.dim(value, as_val(dimension, "index").raw))


def asked_dimension(size: Int) -> tuple[ir.Value, int] | None:
    """The tensor and its dimension, if `size` is `tensor.dim` of them, perhaps cast and back."""
    if isinstance(size, int):
        return None
    value = size.raw
    while cast := ops.producer(value, "arith.index_cast", "arith.index_castui"):
        value = cast.operands[0]
    dim = ops.producer(value, "tensor.dim")
    which = dim and ops.producer(dim.operands[1], "arith.constant")
    return (dim.operands[0], which.attributes["value"].value) if dim and which else None


def is_same_size(first: Int, second: Int) -> bool:
    """Whether two sizes are sure to be equal."""
    if isinstance(first, int) or isinstance(second, int):
        return first == second
    return (asked_dimension(first) or (first.raw,)) == (asked_dimension(second) or (second.raw,))


def product(sizes: Sequence[Int]) -> Int:
    total: Int = math.prod(size for size in sizes if isinstance(size, int))
    for size in sizes:
        if isinstance(size, Val):
            total = size * total
    return total


def reshape(value: ir.Value, shape: Sequence[Int]) -> ir.Value:
    """Reshape a tensor, keeping its elements in the same order."""
    type = tensor_type(shape, value.type.element_type)
    if type == value.type:
        return value
    return _view("flow.tensor.reshape", value, shape, type)


def bitcast(value: ir.Value, shape: Sequence[Int], element: str) -> ir.Value:
    """Bitcast a tensor to elements of another width."""
    return _view("flow.tensor.bitcast", value, shape, tensor_type(shape, ops.type_named(element)))


def _view(name: str, value: ir.Value, shape: Sequence[Int], type: ir.Type) -> ir.Value:
    lists = [value], dynamic_sizes(shape_of(value)), dynamic_sizes(shape)
    operands = [operand for values in lists for operand in values]
    return ops.create(name, operands, [type], operandSegmentSizes=ops.segments(*lists)).result


def empty(shape: Sequence[Int], element: ir.Type) -> ir.Value:
    return ops.create("tensor.empty", dynamic_sizes(shape), [tensor_type(shape, element)]).result


def zeros(shape: Sequence[Int], element: ir.Type) -> ir.Value:
    return filled(shape, as_val(0, str(element)))


def filled(shape: Sequence[Int], value: Val) -> ir.Value:
    return linalg.fill(value.raw, outs=[empty(shape, value.type)])


def pad_with_zeros(value: ir.Value, shape: Sequence[Int]) -> ir.Value:
    """Place `value` in the leading corner of a tensor of zeros."""
    return placed(value, zeros(shape, value.type.element_type))


def placed(value: ir.Value, into: ir.Value, first_row: Int = 0) -> ir.Value:
    """Insert `value` into `into`, at the slice that `corner` would extract."""
    old = shape_of(value)
    return tensor.insert_slice(
        value,
        into,
        offsets=dynamic_sizes([first_row]),
        sizes=dynamic_sizes(old),
        strides=[],
        static_offsets=_offsets(first_row, len(old)),
        static_sizes=value.type.shape,
        static_strides=[1] * len(old),
    )


def _offsets(first_row: Int, rank: int) -> list[int]:
    dynamic = ir.ShapedType.get_dynamic_stride_or_offset()
    return [first_row if isinstance(first_row, int) else dynamic] + [0] * (rank - 1)


def corner(value: ir.Value, shape: Sequence[Int], first_row: Int = 0) -> ir.Value:
    """The leading corner of `value`, or of its rows from `first_row` on."""
    type = tensor_type(shape, value.type.element_type)
    return tensor.extract_slice(
        type,
        value,
        offsets=dynamic_sizes([first_row]),
        sizes=dynamic_sizes(shape),
        strides=[],
        static_offsets=_offsets(first_row, len(shape)),
        static_sizes=type.shape,
        static_strides=[1] * len(shape),
    )


def transposed(value: ir.Value, places: Sequence[int]) -> ir.Value:
    """Build the tensor that has the `i`-th dimension of `value` as its `places[i]`-th."""
    shape = [size for _, size in sorted(zip(places, shape_of(value), strict=True))]
    result = empty(shape, value.type.element_type), ir.AffineMap.get_identity(len(shape))
    read = value, ir.AffineMap.get(len(shape), 0, list(map(ir.AffineDimExpr.get, places)))
    return generic([read], [result], lambda elements: elements[:1])[0]


def barrier(value: ir.Value) -> ir.Value:
    """Make IREE write `value` to memory, instead of recomputing it in each consumer."""
    sizes = dynamic_sizes(shape_of(value))
    hidden = ops.create("util.optimization_barrier", [value], [value.type]).result
    return ops.create("flow.tensor.tie_shape", [hidden, *sizes], [value.type]).result


def unfused(value: ir.Value) -> ir.Value:
    """Keep `value` out of its consumers' dispatches. Unlike at a `barrier`, no host waits here."""
    sizes = dynamic_sizes(shape_of(value))
    return ops.create("iree_tensor_ext.compute_barrier.end", [value, *sizes], [value.type]).result


def generic(
    inputs: Sequence[tuple[ir.Value, ir.AffineMap]],
    outputs: Sequence[tuple[ir.Value, ir.AffineMap]],
    compute: Callable[[list[Val]], Sequence[Val]],
    reductions: int = 0,
) -> list[ir.Value]:
    """A `linalg.generic` whose last `reductions` loops reduce. `compute` gets every element."""
    tensors, maps = zip(*inputs, *outputs, strict=True)
    kinds = ["parallel"] * (maps[0].n_dims - reductions) + ["reduction"] * reductions
    op = ops.create(
        "linalg.generic",
        tensors,
        [output.type for output, _ in outputs],
        regions=1,
        indexing_maps=maps,
        iterator_types=[ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds],
        operandSegmentSizes=ops.segments(inputs, outputs),
    )
    with ops.inside(
        op.regions[0], *(ops.element_of(operand.type) for operand in tensors)
    ) as elements:
        results = compute(list(map(Val, elements)))
        ops.create("linalg.yield", [result.raw for result in results])
    return list(op.results)


def loops_of(expr: ir.AffineExpr) -> set[int]:
    """The loops that an indexing map's result varies with."""
    if isinstance(expr, ir.AffineBinaryExpr):
        return loops_of(expr.lhs) | loops_of(expr.rhs)
    return {expr.position} if isinstance(expr, ir.AffineDimExpr) else set()


def extent(op: ir.Operation, maps: list[ir.AffineMap], loop: ir.AffineExpr) -> Int:
    """The number of steps of a generic's loop, as a Python integer if any operand shows it."""
    sizes = [
        size_of(operand, list(map.results).index(loop))
        for operand, map in zip(op.operands, maps, strict=True)
        if loop in list(map.results)
    ]
    return min(sizes, key=lambda size: isinstance(size, Val))
