"""`specialise`: what is left to IREE gets back the forms that IREE compiles well."""

import math
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import linalg

from compiler_plugin.ir import ops, resources, tensors
from compiler_plugin.matching import neighbours
from compiler_plugin.matching.tracing import Generic
from compiler_plugin.passes.base import Pass

#: The most bytes of a constant that IREE copies into a dispatch.
_LARGEST_INLINED = 256


@dataclass(frozen=True)
class Specialise(Pass):
    """Undo what `normalise` and the importers did to fills, weights, reductions and calls."""

    name = "specialise"

    def run(self, module: ir.Operation) -> None:
        # PyTorch's maxima come with positions, which would keep them from being parallel.
        ops.run_upstream(module, "iree-global-opt-erase-unused-linalg-operands")
        for generic in filter(None, map(Generic.of, ops.walk(module, "linalg.generic"))):
            if generic.is_elementwise:
                _restore_fill(generic)
            else:
                _read_weights_in_place(generic)
                _separate_shared_starts(generic)
        for op in ops.walk(module, "arith.constant", "util.global"):
            _inline_small_resource(op, "value" if op.name == "arith.constant" else "initial_value")
        for op in ops.walk(module, "tensor.collapse_shape", "tensor.expand_shape"):
            _reshape_weight_in_place(op)
        for function in ops.children(ops.body(module)):
            # Once its layers are inlined, a whole model is one command buffer.
            if ops.SHARED_LAYER in function.attributes:
                del function.attributes["inlining_policy"]
        ops.run_upstream(module, "canonicalize")


def _restore_fill(generic: Generic) -> None:
    """Name a fill as one. IREE cannot bufferize a generic that several reductions start from."""
    op, body = generic.op, ops.body(generic.op)
    if len(body.operations) > 1 or len(op.results) > 1 or not generic.maps[-1].is_permutation:
        return
    (value,) = ops.children(body)[0].operands
    value = dict(zip(body.arguments, op.operands, strict=True)).get(value, value)
    if not isinstance(value.type, ir.ShapedType):
        with ops.before(op):
            ops.replace(op, [linalg.fill(value, outs=[list(op.operands)[-1]])])


def _separate_shared_starts(reduction: Generic) -> None:
    """Keep a reduction's first values out of its dispatch, if other ops use them too.

    A GPU dispatch that stores both has a race, in which threads without the sum store it.
    """
    op = reduction.op
    for number in range(reduction.input_count, len(op.operands)):
        start = op.operands[number]
        if Generic.of(ops.producer(start)) and len(ops.uses(start)) > 1:
            with ops.before(op):
                op.operands[number] = tensors.unfused(start)


def _read_weights_in_place(reduction: Generic) -> None:
    """Fold a weight's transpose into its matmul. IREE would store a second copy of the weight."""
    maps = list(reduction.maps)
    for number in range(reduction.input_count):
        copy = Generic.of(ops.producer(reduction.op.operands[number]))
        if copy and _is_transpose(copy) and neighbours.is_constant(copy.op.operands[0]):
            read, written = (list(map.results) for map in copy.maps)
            results = [maps[number].results[written.index(loop)] for loop in read]
            maps[number] = ir.AffineMap.get(maps[number].n_dims, 0, results)
            reduction.op.operands[number] = copy.op.operands[0]
    reduction.op.attributes["indexing_maps"] = ops.attribute(maps)


def _reshape_weight_in_place(op: ir.Operation) -> None:
    """Give a kernel's weight its shape by an op that IREE takes for a view.

    For a reshape of the tensor dialect, it would compile and run an initialiser for each weight.
    """
    is_for_kernels = all(user.name.startswith("fp8.") for user in ops.users(op.result))
    if (
        is_for_kernels
        and op.result.type.has_static_shape
        and neighbours.is_constant(op.operands[0])
    ):
        with ops.before(op):
            ops.replace(op, [tensors.reshape(op.operands[0], op.result.type.shape)])


def _is_transpose(generic: Generic) -> bool:
    body = ops.body(generic.op)
    is_copy = list(ops.children(body)[0].operands) == [body.arguments[0]]
    is_plain = len(generic.maps) == 2 and all(map.is_permutation for map in generic.maps)
    return len(body.operations) == 1 and is_copy and is_plain


def _inline_small_resource(op: ir.Operation, name: str) -> None:
    """Make a small resource a `dense` constant. In a dispatch, IREE cannot retype a resource."""
    data = ops.attributes_of(op).get(name)
    if data is None or not isinstance(type := getattr(data, "type", None), ir.RankedTensorType):
        return
    bits = getattr(type.element_type, "width", 0)
    is_small = bits >= 8 and math.prod(type.shape) * bits <= 8 * _LARGEST_INLINED
    if is_small and str(data).startswith("dense_resource") and (blob := resources.data_of(data)):
        op.attributes[name] = ir.DenseElementsAttr.get(np.frombuffer(blob, np.uint8), type=type)
