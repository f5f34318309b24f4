"""`normalise`: one spelling for each kind of op, so that the matchers have few to know."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from iree.compiler import ir
from iree.compiler.dialects import linalg

from compiler_plugin.dialects import (
    attention,
    evaluation,
    halves,
    kernel_ops,
    quantiser,
    reductions,
    routing,
    scaled_matmul,
    scaling,
    verbatim,
)
from compiler_plugin.dialects.indexed import SwizzledLoad
from compiler_plugin.dialects.matmul_reader import read_matmul
from compiler_plugin.flags import Flags
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.matching.tracing import Generic
from compiler_plugin.passes.base import Pass

_USER_OPS = (scaled_matmul.NAME, scaling.NAME, "fp8.index", "fp8.yield")
_OURS = (
    *_USER_OPS,
    *routing.NAMES,
    attention.NAME,
    quantiser.NAME,
    *reductions.NAMES,
    verbatim.NAME,
)


@dataclass(frozen=True)
class Normalise(Pass):
    """Inline calls, write elementwise and named ops as `linalg.generic`, and drop empty ones."""

    name = "normalise"
    iree_flags: Flags = field(default_factory=Flags)

    def run(self, module: ir.Operation) -> None:
        for op in ops.walk(module):
            if op.name == scaled_matmul.NAME:
                _refuse_internal_forms(op)
            elif op.name in _USER_OPS and op.parent.name not in kernel_ops.NAMES:
                raise ops.error_at(op, f"{op.name} belongs in the epilogue of {scaled_matmul.NAME}")
            elif op.name not in _OURS and not op.context.is_registered_operation(op.name):
                raise ops.error_at(op, f"unknown operation '{op.name}'")
        for op in ops.walk(module, "tensor.splat"):  # which IREE cannot compile
            with ops.before(op):
                element, *sizes = op.operands
                empty = ops.create("tensor.empty", sizes, [op.result.type]).result
                ops.replace(op, [linalg.fill(element, outs=[empty])])
        ops.run_upstream(
            module,
            "inline",
            "convert-elementwise-to-linalg",
            "linalg-generalize-named-ops",
            "resolve-shaped-type-result-dims",
            "canonicalize",
            "cse",
        )
        for op in ops.walk(module, "tensor.reshape"):
            # The number of elements settles a lone dynamic size.
            is_settled = tensors.static_shape(op.result).count(None) == 1
            if is_settled and op.operands[0].type == op.result.type:
                ops.replace(op, [op.operands[0]])
        if self.iree_flags.is_on("iree-input-demote-f64-to-f32", default=True):
            _demote_f64(module)
        for op in ops.walk(module, "linalg.generic", scaled_matmul.NAME):
            with ops.before(op):
                if results := _without_steps(op):
                    ops.replace(op, results)
        for generic in filter(None, map(Generic.of, ops.walk(module, "linalg.generic"))):
            _refuse_partial_writes(generic)


def _refuse_partial_writes(generic: Generic) -> None:
    """Refuse an op that skips some of its result's elements, since IREE would lose their values."""
    for number in range(generic.input_count, len(generic.maps)):
        start, map = generic.op.operands[number], generic.maps[number]
        sized = zip(map.results, tensors.static_shape(start), strict=True)
        indices = [index for index, size in sized if size != 1]
        has_gaps = any(isinstance(i, ir.AffineConstantExpr | ir.AffineMulExpr) for i in indices)
        is_diagonal = any(indices.count(index) > 1 for index in indices)
        if (has_gaps or is_diagonal) and not ops.producer(start, "tensor.empty"):
            remedy = "select by linalg.index, or use tensor.insert_slice"
            raise ops.error_at(generic.op, f"this op writes only part of its result; {remedy}")


def _refuse_internal_forms(op: ir.Operation) -> None:
    matmul = read_matmul(op)
    if len(matmul.rights) > 1:
        raise ops.error_at(op, "several right operands are internal; write a matmul for each")
    if any(isinstance(read, SwizzledLoad) for read in matmul.operands):
        raise ops.error_at(op, "scale_layout is internal; pass the scales as a plain matrix")
    if matmul.rows:
        raise ops.error_at(op, "gathered is internal; gather the rows before the matmul")
    if any(dim.period for read in matmul.inputs for dim in read.index):
        raise ops.error_at(op, "mod in an input map is internal; repeat the input instead")
    for inner in ops.walk(op, *reductions.NAMES, *halves.NAMES, scaling.NAME):
        if inner.name != scaling.NAME or "adds" in inner.attributes:
            raise ops.error_at(inner, f"this {inner.name} is internal; write it as linalg instead")


def _demote_f64(module: ir.Operation) -> None:
    """Refuse f64, which IREE would silently turn into f32.

    Only a constant that is narrowed at once is allowed, and is demoted here.
    """
    found = False
    for op in ops.walk(module):
        arguments = [
            value for region in op.regions for block in region for value in block.arguments
        ]
        for value in (*arguments, *op.results):
            if ops.element_name(value) == "f64":
                found = True
                is_narrowed = all(user.name == "arith.truncf" for user in ops.users(value))
                if op.name != "arith.constant" or not is_narrowed:
                    raise ops.error_at(op, "IREE does not compute in f64; use f32")
    if found:
        ops.run_upstream(module, "iree-input-conversion-demote-f64-to-f32", "canonicalize")


def _without_steps(op: ir.Operation) -> Sequence[ir.Value]:
    """The results of an op that has an empty loop. IREE divides by zero when it tiles one."""
    if op.name != scaled_matmul.NAME:
        generic = Generic.of(op)
        return (
            list(op.operands)[generic.input_count :] if generic and 0 in generic.extents() else ()
        )
    matmul = read_matmul(op)
    if 0 in map(matmul.static_size, "mn"):
        return [tensors.empty(matmul.shape(r.indexing), r.value.type) for r in matmul.results]
    if matmul.static_size("k") == 0:
        return evaluation.epilogue(matmul, expressions.literal(0, ops.type_named(matmul.sum_type)))
    return ()
