"""What the compiler can know of an integer: its value, a bound, or that no data sets it."""

import math

from iree.compiler import ir

from compiler_plugin.ir import ops

_SAME_ELEMENTS = (
    *("tensor.cast", "tensor.collapse_shape", "tensor.expand_shape", "tensor.extract"),
    *("tensor.extract_slice", "tensor.reshape", "flow.tensor.reshape"),
)
#: How many ops `largest` looks back through.
_DEPTH = 16


def depends_on_data(value: ir.Value) -> bool:
    """Whether a scalar may follow from more than sizes, constants and a generic's loop counters."""
    pending, seen = [value], {value}
    while pending:
        op = ops.producer(pending.pop())
        if op is None or not op.name.startswith(("arith.", "math.", "affine.", "index.")):
            if op is None or op.name not in ("tensor.dim", "linalg.index"):
                return True
        else:
            pending += (new := set(op.operands) - seen)
            seen |= new
    return False


def largest(value: ir.Value, depth: int = _DEPTH) -> float:
    """An upper bound on an integer, or on all of a tensor's elements, when read as unsigned."""
    width = getattr(ops.element_of(value.type), "width", 64)
    return min(_bound(value, depth - 1) if depth else math.inf, 2**width - 1)


def _bound(value: ir.Value, depth: int) -> float:
    op = ops.producer(value)
    if op is None:
        owner = value.owner.owner.operation
        number = ir.BlockArgument(value).arg_number
        is_input = owner.name == "linalg.generic" and number < len(owner.opview.inputs)
        return largest(owner.operands[number], depth) if is_input else math.inf
    if op.name == "linalg.generic":
        if "reduction" in str(op.attributes["iterator_types"]):
            return math.inf
        return largest(ops.children(ops.body(op))[-1].operands[value.result_number], depth)
    if (number := literal(value)) is not None:
        return number if number >= 0 else math.inf
    bounds = (largest(operand, depth) for operand in op.operands)
    match op.name.removeprefix("arith."):
        case "andi" | "minui":
            return min(bounds)
        case "tensor.concat":
            return max(bounds)
        case "select":
            return max(largest(operand, depth) for operand in op.operands[1:])
        case "shrui":
            return int(next(bounds)) >> max(literal(op.operands[1]) or 0, 0)
        case "extui" | "index_castui" | "trunci" | "divui" | "remui":
            return next(bounds)
        case "extsi" | "index_cast":
            bound, width = next(bounds), getattr(op.operands[0].type, "width", 64)
            return bound if bound < 2 ** (width - 1) else math.inf
    return next(bounds) if op.name in _SAME_ELEMENTS else math.inf


def literal(value: ir.Value) -> int | None:
    """The value of a constant integer, or of all the elements of a constant tensor."""
    op = ops.producer(value, "arith.constant")
    data = op and op.attributes["value"]
    if isinstance(data, ir.DenseElementsAttr) and data.is_splat:
        data = data.get_splat_value()
    return int(data.value) if isinstance(data, ir.IntegerAttr) else None
