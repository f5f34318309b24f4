"""Linalg ops that read a tensor's scales, which cover it in blocks of any shape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.formats import MINIFLOATS
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.control import check
from compiler_plugin.ir.values import Int, Val, apply, as_val, ceil_div

#: What one dimension of a tensor follows: a loop and its steps to an element, or nothing at size 1.
Step = tuple[int, int] | None


@dataclass(frozen=True)
class Blocked:
    """A tensor that a loop nest reads. `name` is what errors call it."""

    name: str
    tensor: ir.Value
    steps: Sequence[Step]

    @staticmethod
    def scalar(name: str, tensor: ir.Value) -> "Blocked":
        return Blocked(name, tensor, [None] * tensor.type.rank)

    def shape_for(self, extents: Sequence[Int]) -> list[Int]:
        return [ceil_div(extents[step[0]], step[1]) if step else 1 for step in self.steps]

    def operand(self, extents: Sequence[Int], user: ir.Operation) -> tuple[ir.Value, ir.AffineMap]:
        """The tensor with its indexing map, once it is checked to cover loops of these extents."""
        have, want = tensors.shape_of(self.tensor), self.shape_for(extents)
        pairs = list(zip(have, want, strict=False))
        known = [(a, b) for a, b in pairs if isinstance(a, int) and isinstance(b, int)]
        if len(have) != len(want) or any(a != b for a, b in known):
            raise ops.error_at(user, f"{self.name} must be {_text(want)}, not {_text(have)}")
        for dimension, (a, b) in enumerate(pairs):
            if isinstance(a, Val) or isinstance(b, Val):
                message = f"size {dimension} of {self.name} does not match the other sizes"
                check(as_val(a, "index").equals(as_val(b, "index")), user, message)
        results = [
            ir.AffineExpr.get_floor_div(ir.AffineDimExpr.get(step[0]), step[1])
            if step
            else ir.AffineConstantExpr.get(0)
            for step in self.steps
        ]
        return self.tensor, ir.AffineMap.get(len(extents), 0, results)


def _text(shape: Sequence[Int]) -> str:
    return f"[{', '.join(str(size) if isinstance(size, int) else '?' for size in shape)}]"


def is_single(tensor: ir.Value) -> bool:
    return set(tensors.static_shape(tensor)) <= {1}


def elementwise(
    data: ir.Value,
    others: Sequence[Blocked],
    element: ir.Type,
    compute: Callable[[list[Val]], Val],
    user: ir.Operation,
) -> ir.Value:
    """A tensor of `data`'s shape. `compute` gets an element of it, and one of each of `others`."""
    shape = tensors.shape_of(data)
    identity = ir.AffineMap.get_identity(len(shape))
    inputs = [(data, identity), *(each.operand(shape, user) for each in others)]
    outputs = [(tensors.empty(shape, element), identity)]
    return tensors.generic(inputs, outputs, lambda elements: [compute(elements[:-1])])[0]


def scaled_product(
    factors: Sequence[Blocked], extents: Sequence[Int], user: ir.Operation
) -> ir.Value:
    """The f32 sum of the factors' product over the last loop, in a form that `raise` recognises."""
    inputs = [each.operand(extents, user) for each in factors]
    start = tensors.zeros(extents[:-1], ops.type_named("f32"))

    def step(elements: list[Val]) -> list[Val]:
        left, left_scale, right, right_scale, *rest, total = (each.to("f32") for each in elements)
        return [total + math.prod(rest, start=(left * left_scale) * (right * right_scale))]

    result_map = ir.AffineMap.get_identity(len(extents)).get_major_submap(len(extents) - 1)
    return tensors.generic(inputs, [(start, result_map)], step, reductions=1)[0]


def clamp(value: Val, low: float, high: float) -> Val:
    """A NaN stays one."""
    return apply(
        "arith.minimumf", apply("arith.maximumf", value, value.like(low)), value.like(high)
    )


def saturate(value: Val, format: str) -> Val:
    """`value`, within the finite range of a narrow float format."""
    return clamp(value, -MINIFLOATS[format].largest, MINIFLOATS[format].largest)
