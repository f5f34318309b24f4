"""Recognises padding with zeros to whole blocks, and the slice that takes it off again."""

from __future__ import annotations

import math
from collections.abc import Sequence

from iree.compiler import ir

from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.values import Val
from compiler_plugin.matching.digits import Digit, Index, Loop
from compiler_plugin.matching.extremes import Counters
from compiler_plugin.matching.tracing import any_element


def resized(index: Index, shape: Sequence[int | None]) -> Index | None:
    """The index of the same element in a tensor with more or fewer trailing rows and columns."""
    entries = []
    for entry, size in zip(index, shape, strict=True):
        if size is not None and math.prod(digit.extent or 0 for digit in entry) != size:
            if len(entry) != 1 or entry[0].step != 1 or size < (entry[0].loop.extent or math.inf):
                return None
            entry = (Digit(entry[0].loop, 1, size),)
        entries.append(entry)
    return tuple(entries)


def is_corner(op: ir.Operation, part: ir.Value, whole: ir.Value) -> bool:
    """Whether a slice starts at the origin, and takes all of each dynamic dimension."""
    if set(op.attributes["static_offsets"]) - {0} or set(op.attributes["static_strides"]) - {1}:
        return False
    if part.type.rank != whole.type.rank:
        return False
    given = iter(op.opview.sizes)
    for dimension, size in enumerate(op.attributes["static_sizes"]):
        if (size < 0) != (tensors.static_shape(whole)[dimension] is None):
            return False
        if size < 0:
            with ops.before(op):
                full = tensors.size_of(whole, dimension)
            if not tensors.is_same_size(Val(next(given)), full):
                return False
    return True


def unpadded(value: ir.Value) -> ir.Value | None:
    """The tensor that `value` holds in its leading corner, if the rest is zeros."""
    op = ops.producer(value, "tensor.pad", "tensor.insert_slice")
    if op is None:
        return None
    if op.name == "tensor.pad":
        filler = ops.children(ops.body(op))[-1].operands[0]
        sizes = zip(op.attributes["static_high"], tensors.static_shape(value), strict=True)
        is_known = all(high == 0 or (high > 0 and size) for high, size in sizes)
        fits = is_known and not any(op.attributes["static_low"])
    else:
        filler = op.operands[1]
        fits = is_corner(op, op.operands[0], filler)
    is_zero = expressions.literal_value(any_element(filler)) == 0
    return op.operands[0] if fits and is_zero else None


def is_padded(counters: Counters) -> bool:
    """Whether the loops run past the end of the matrix."""
    covered: dict[Loop, int] = {}
    for digit in (digit for entry in counters.values() for digit in entry):
        covered[digit.loop] = covered.get(digit.loop, 1) * (digit.extent or 0)
    return any(loop.extent and count != loop.extent for loop, count in covered.items())
