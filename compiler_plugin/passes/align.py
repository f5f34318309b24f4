"""`align`: makes a kernel's tensors start at a multiple of 16 bytes, for its vector accesses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.dialects import kernel_ops
from compiler_plugin.ir import ops, tensors
from compiler_plugin.matching.tracing import BITCASTS, RESHAPES
from compiler_plugin.passes.base import Pass
from compiler_plugin.spec.formats import CHUNK_BYTES, ELEMENT_BYTES

_VIEWS = (*RESHAPES, *BITCASTS, "tensor.reshape")
_SLICES = ("tensor.extract_slice", "flow.tensor.slice")
_JOINS = ("tensor.insert_slice", "tensor.concat", "tensor.pad", "flow.tensor.update")


@dataclass(frozen=True)
class Align(Pass):
    """Have IREE copy the slices that it would otherwise pass in place, at an unaligned offset."""

    name = "align"

    def run(self, module: ir.Operation) -> None:
        for op in ops.walk(module, *kernel_ops.NAMES):
            for number, operand in enumerate(op.operands):
                if _is_cut_unevenly(operand):
                    with ops.before(op):
                        op.operands[number] = tensors.barrier(operand)
            for result in filter(_is_joined_unevenly, op.results):
                uses = ops.uses(result)
                with ir.InsertionPoint.after(op), op.location:
                    ops.redirect(uses, tensors.barrier(result))


def _is_cut_unevenly(value: ir.Value) -> bool:
    while op := ops.producer(value, *_VIEWS, *_SLICES):
        value = op.operands[0]
        if op.name in _SLICES and not _is_aligned(op, value):
            return True
    return False


def _is_joined_unevenly(value: ir.Value) -> bool:
    return any(
        (op.name in _JOINS and not _is_aligned(op, op.result)) or _is_joined_unevenly(op.result)
        for op in ops.users(value)
        if op.name in (*_VIEWS, *_JOINS)
    )


def _is_aligned(op: ir.Operation, whole: ir.Value) -> bool:
    """Whether the parts that `op` cuts from `whole`, or joins into it, are sure to be aligned."""
    shape, attributes = tensors.static_shape(whole), ops.attributes_of(op)
    offsets: Sequence[tuple[int, int | None]]
    if op.name == "tensor.concat":
        along = attributes["dim"].value
        offsets = [(along, tensors.static_shape(part)[along]) for part in op.operands]
    elif static := attributes.get("static_offsets", attributes.get("static_low")):
        offsets = [(along, None if start < 0 else start) for along, start in enumerate(static)]
    else:
        offsets = [(along, None) for along in range(len(shape))]
    width = ELEMENT_BYTES.get(ops.element_name(whole), 1)
    # A dynamic factor may be odd, so it counts as 1.
    factors = [[width, offset, *shape[along + 1 :]] for along, offset in offsets]
    return all(math.prod(n for n in sizes if n is not None) % CHUNK_BYTES == 0 for sizes in factors)
