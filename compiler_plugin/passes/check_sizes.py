"""`check-sizes`: sizes that do not agree stop the program, before anything reads past a buffer."""

from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.dialects import indexed, kernel_ops, scaled_matmul
from compiler_plugin.dialects.computation import Computation
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.control import check
from compiler_plugin.ir.values import Int, Val, as_val
from compiler_plugin.matching.tracing import Generic
from compiler_plugin.passes.base import Pass
from compiler_plugin.spec.tensors import SPARSE_MULTIPLE

#: The bound on a matmul's sizes. Kernels count rows, columns and steps of K in 32 bits, and use 64
#: only for offsets.
_SIZE_LIMIT = 2**31


@dataclass(frozen=True)
class CheckSizes(Pass):
    """Assert of dynamic sizes, at run time, what MLIR's verifier can only check of static ones."""

    name = "check-sizes"

    def run(self, module: ir.Operation) -> None:
        for op in ops.walk_host(module, *kernel_ops.NAMES, "linalg.generic"):
            with ops.before(op):
                if op.name in kernel_ops.NAMES:
                    _check_kernel(op, kernel_ops.read(op))
                elif generic := Generic.of(op):
                    _check_generic(generic)


def _check_kernel(op: ir.Operation, work: Computation) -> None:
    for axis in work.axes:
        check(work.size(axis) < _SIZE_LIMIT, op, f"{axis.upper()} must be less than 2^31")
    for spec in (*map(indexed.spec, work.operands), *(result.spec for result in work.results)):
        if spec.stack and len(spec.indexing) == 2:
            rows = tensors.product(work.shape(spec.stored_indexing[:2]))
            check(rows < _SIZE_LIMIT, op, "a batch must have fewer than 2^31 rows in all")
    if "g" in work.axes and not work.results[0].spec.stack:
        check(work.size("g") > 0, op, "there must be one offset at least")
    if any(indexed.spec(read).is_sparse for read in work.operands):
        _check_equal(work.size("k") % SPARSE_MULTIPLE, 0, op, scaled_matmul.SPARSE_K_RULE)
    for read in work.operands:
        actual = tensors.shape_of(read.source)
        expected = work.shape(indexed.spec(read).stored_indexing)
        for dim, have, want in zip(read.index, actual, expected, strict=True):
            what = f"the size of {read.source.type} along {dim.axis.upper()}"
            _check_equal(have, want, op, f"{what} does not match the {work.noun}'s")


def _check_generic(generic: Generic) -> None:
    extents: dict[int, Int] = {}
    for operand, map in zip(generic.op.operands, generic.maps, strict=True):
        for dimension, expr in enumerate(map.results):
            if isinstance(expr, ir.AffineDimExpr):
                size = tensors.size_of(operand, dimension)
                message = f"size {dimension} of {operand.type} does not match the other operands'"
                _check_equal(size, extents.setdefault(expr.position, size), generic.op, message)
    # A dimension that is indexed by blocks need only reach the last block.
    for operand, map in zip(generic.op.operands, generic.maps, strict=True):
        for dimension, expr in enumerate(map.results):
            if isinstance(expr, ir.AffineFloorDivExpr) and isinstance(expr.lhs, ir.AffineDimExpr):
                size, extent = tensors.size_of(operand, dimension), extents[expr.lhs.position]
                message = f"size {dimension} of {operand.type} is too small for its blocks"
                if isinstance(size, Val) or isinstance(extent, Val):
                    check(as_val(extent, "index") <= size * expr.rhs.value, generic.op, message)


def _check_equal(have: Int, want: Int, op: ir.Operation, message: str) -> None:
    if have is not want and (isinstance(have, Val) or isinstance(want, Val)):
        check(as_val(have, "index").equals(as_val(want, "index")), op, message)
