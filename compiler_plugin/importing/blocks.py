"""Linalg ops that read a tensor's scales, which cover it in blocks of any shape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_

from iree.compiler import ir
from iree.compiler.dialects import linalg

from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.control import check
from compiler_plugin.ir.values import Int, Val, apply, as_val, ceil_div, minimum
from compiler_plugin.spec.formats import MINIFLOATS

#: How one dimension of a tensor is indexed: by a loop, with the loop's iterations to an element, or
#: by nothing if its size is 1.
Step = tuple[int, int] | None

#: An attribute of the ops that `stretched` makes.
STRETCHES = "fp8.stretches"


@dataclass(frozen=True)
class Blocked:
    """A tensor that a loop nest reads, perhaps in blocks. `name` is what errors call it."""

    name: str
    tensor: ir.Value
    steps: Sequence[Step]

    @staticmethod
    def scalar(name: str, tensor: ir.Value) -> "Blocked":
        return Blocked(name, tensor, [None] * tensor.type.rank)

    @staticmethod
    def broadcast(name: str, tensor: ir.Value, rank: int) -> "Blocked":
        """A tensor that broadcasts to `rank` dimensions by numpy's rule."""
        sizes = enumerate(tensors.static_shape(tensor), rank - tensor.type.rank)
        return Blocked(name, tensor, [None if size == 1 else (loop, 1) for loop, size in sizes])

    @staticmethod
    def along(name: str, tensor: ir.Value, axis: int) -> "Blocked":
        """A vector with an element for each position on an axis, or one for all of them."""
        return (
            Blocked.scalar(name, tensor)
            if is_single(tensor)
            else Blocked(name, tensor, [(axis, 1)])
        )

    def shape_for(self, extents: Sequence[Int]) -> list[Int]:
        return [ceil_div(extents[step[0]], step[1]) if step else 1 for step in self.steps]

    def may_cover(self, extents: Sequence[Int]) -> bool:
        """Whether the tensor's static sizes fit loops of these extents."""
        return may_have_shape(self.tensor, self.shape_for(extents))

    def covers(self, extents: Sequence[Int]) -> Val:
        """Emit a run-time test of whether the tensor's sizes fit loops of these extents."""
        return reduce(and_, map(equal, tensors.shape_of(self.tensor), self.shape_for(extents)))

    def operand(self, extents: Sequence[Int], user: ir.Operation) -> tuple[ir.Value, ir.AffineMap]:
        """The tensor with its indexing map, once it is checked to cover loops of these extents."""
        have, want = tensors.shape_of(self.tensor), self.shape_for(extents)
        if not self.may_cover(extents):
            raise ops.error_at(user, f"{self.name} must be {_text(want)}, not {_text(have)}")
        for dimension, (a, b) in enumerate(zip(have, want, strict=True)):
            if not tensors.is_same_size(a, b):
                message = f"size {dimension} of {self.name} does not match the other sizes"
                check(equal(a, b), user, message)
        results = [
            ir.AffineExpr.get_floor_div(ir.AffineDimExpr.get(step[0]), step[1])
            if step
            else ir.AffineConstantExpr.get(0)
            for step in self.steps
        ]
        return self.tensor, ir.AffineMap.get(len(extents), 0, results)


def _text(shape: Sequence[Int]) -> str:
    return f"[{', '.join(str(size) if isinstance(size, int) else '?' for size in shape)}]"


def equal(first: Int, second: Int) -> Val:
    return as_val(first, "index").equals(as_val(second, "index"))


def may_equal(first: Int, second: Int) -> bool:
    return isinstance(first, Val) or isinstance(second, Val) or first == second


def may_have_shape(tensor: ir.Value, shape: Sequence[Int]) -> bool:
    return tensor.type.rank == len(shape) and all(map(may_equal, tensors.shape_of(tensor), shape))


def cast(tensor: ir.Value, type: ir.Type) -> ir.Value:
    """Cast `tensor` to a type in which other sizes are static."""
    return tensor if tensor.type == type else ops.create("tensor.cast", [tensor], [type]).result


def stretched(tensor: ir.Value, shape: Sequence[Int], block: int = 1) -> ir.Value:
    """A copy of `tensor` at a shape of its own rank, unless its sizes are sure to be those.

    A size that differs is either 1, or has an element for each `block` of the wanted size. A branch
    could save most calls the copy, but IREE frees a tensor that one passes on while it is in use.
    """
    sizes, element = tensors.shape_of(tensor), tensor.type.element_type
    if all(map(tensors.is_same_size, sizes, shape)):
        return tensor

    def gather(_: list[Val]) -> list[Val]:
        index = []
        for loop, (size, wanted) in enumerate(zip(sizes, shape, strict=True)):
            position = Val(linalg.IndexOp(loop).result)
            index.append(equal(size, wanted).select(position, minimum(position // block, size - 1)))
        return [apply("tensor.extract", Val(tensor), *index, type=element)]

    whole = tensors.empty(shape, element), ir.AffineMap.get_identity(len(shape))
    (copy,) = tensors.generic([], [whole], gather)
    copy.owner.attributes[STRETCHES] = ir.UnitAttr.get()
    return copy


def is_single(tensor: ir.Value) -> bool:
    return set(tensors.static_shape(tensor)) <= {1}


def elementwise(
    data: ir.Value,
    others: Sequence[Blocked],
    element: ir.Type,
    compute: Callable[[list[Val]], Val],
    user: ir.Operation,
) -> ir.Value:
    """Build a tensor of `data`'s shape. `compute` gets an element of it and of each of `others`."""
    whole = Blocked("the data", data, [(loop, 1) for loop in range(data.type.rank)])
    return tabulate(tensors.shape_of(data), [whole, *others], element, compute, user)


def tabulate(
    shape: Sequence[Int],
    operands: Sequence[Blocked],
    element: ir.Type,
    compute: Callable[[list[Val]], Val],
    user: ir.Operation,
) -> ir.Value:
    """Build a tensor of this shape. `compute` gets an element of each operand."""
    inputs = [operand.operand(shape, user) for operand in operands]
    outputs = [(tensors.empty(shape, element), ir.AffineMap.get_identity(len(shape)))]
    return tensors.generic(inputs, outputs, lambda elements: [compute(elements[:-1])])[0]


def scaled_product(
    factors: Sequence[Blocked], extents: Sequence[Int], user: ir.Operation
) -> ir.Value:
    """The f32 sum of the factors' product over the last loop, in a form that `raise` recognises."""

    def product(elements: list[Val]) -> Val:
        left, left_scale, right, right_scale, *rest = (value.to("f32") for value in elements)
        return math.prod(rest, start=(left * left_scale) * (right * right_scale))

    return sum_over_last_loop(factors, extents, ops.type_named("f32"), product, user)


def sum_over_last_loop(
    operands: Sequence[Blocked],
    extents: Sequence[Int],
    element: ir.Type,
    term: Callable[[list[Val]], Val],
    user: ir.Operation,
) -> ir.Value:
    """Sum `term`, which gets an element of each operand, over the last loop."""
    inputs = [operand.operand(extents, user) for operand in operands]
    loops = list(ir.AffineMap.get_identity(len(extents)).results)
    sums = tensors.zeros(extents[:-1], element), ir.AffineMap.get(len(loops), 0, loops[:-1])
    return tensors.generic(inputs, [sums], lambda e: [e[-1] + term(e[:-1])], reductions=1)[0]


def extents_of(operands: Sequence[Blocked], count: int) -> list[Int]:
    """The extents of `count` loops, from the sizes of operands that have no blocks."""
    extents: list[Int] = [1] * count
    for operand in reversed(operands):
        for step, size in zip(operand.steps, tensors.shape_of(operand.tensor), strict=True):
            if step is not None:
                extents[step[0]] = size
    return extents


def clamp(value: Val, low: float, high: float) -> Val:
    """Clamp a float to a range, and keep a NaN."""
    return apply(
        "arith.minimumf", apply("arith.maximumf", value, value.like(low)), value.like(high)
    )


def saturate(value: Val, format: str) -> Val:
    """Clamp `value` to the finite range of a narrow float format."""
    return clamp(value, -MINIFLOATS[format].largest, MINIFLOATS[format].largest)
