"""`repack`: rewrites an operand before its matmul, where that beats reading it as it is stored."""

from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin.dialects import evaluation, scaled_matmul, zero_points
from compiler_plugin.dialects.scaled_matmul import Operand, ScaledMatmul
from compiler_plugin.errors import CompileError
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Val
from compiler_plugin.matching.tracing import BITCASTS, RESHAPES
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning.pipelined_plan import LONGEST_BUFFER_ROW
from compiler_plugin.planning.problem import Dim
from compiler_plugin.planning.staging import stage
from compiler_plugin.targets import Gpu, Target


@dataclass(frozen=True)
class Repack(Pass):
    """Make constant operands K-major, which IREE does at compile time."""

    name = "repack"
    target: Target
    repack: bool = True

    def run(self, module: ir.Operation) -> None:
        if not isinstance(self.target, Gpu):
            return
        for op in ops.walk(module, scaled_matmul.NAME):
            matmul = ScaledMatmul.read(op)
            if matmul.sum_type == "i32" and matmul.problem.zeros:
                with ops.before(op):
                    ops.replace(op, zero_points.moved_to_epilogue(matmul).build().results)
        for op in ops.walk(module, scaled_matmul.NAME):
            matmul = ScaledMatmul.read(op)
            try:
                stage(matmul.problem, self.target)
            except CompileError as error:
                raise ops.error_at(op, str(error)) from None
            with ops.before(op):
                lhs, rhs = map(self._k_major, (matmul.lhs, matmul.rhs))
                if self.target.driver == "hip":
                    _check_row_length(matmul, self.target, op)
                if (lhs, rhs) != (matmul.lhs, matmul.rhs):
                    ops.replace(op, replace(matmul, lhs=lhs, rhs=rhs).build().results)

    def _k_major(self, operand: Operand) -> Operand:
        data, source = operand.data, operand.data.source
        if data.index[-1] == Dim("k") or scaled_matmul.spec(data).packing > 1:
            return operand
        wanted, shape = data.index[::-1], tensors.shape_of(source)[::-1]
        if 1 in tensors.static_shape(source):
            source = tensors.reshape(source, shape)
        elif self.repack and _is_constant(source):
            stored = scaled_matmul.load(source, data.index)
            (source,) = evaluation.evaluate([(stored, wanted)], wanted, shape)
        else:
            return operand
        return replace(operand, data=replace(data, source=source, index=wanted))


def _is_constant(value: ir.Value) -> bool:
    while view := ops.producer(value, *BITCASTS, *RESHAPES):
        value = view.operands[0]
    if read := ops.producer(value, "util.global.load"):
        module = read
        while module.name != "builtin.module":
            module = module.parent
        return (
            "is_mutable" not in ir.SymbolTable(module)[read.attributes["global"].value].attributes
        )
    return bool(ops.producer(value, "arith.constant", "flow.tensor.constant"))


def _check_row_length(matmul: ScaledMatmul, target: Gpu, op: ir.Operation) -> None:
    """Buffer loads have 32-bit offsets, which must reach every row of a tile."""
    widest = max(matmul.problem.lhs.bits, matmul.problem.rhs.bits)
    k, limit = matmul.size("k"), LONGEST_BUFFER_ROW * 8 // widest
    message = f"on {target.name}, K can be at most {limit}"
    if isinstance(k, Val):
        where = ops.describe_location(op.location) or "a matmul"
        ops.create("cf.assert", [(k <= limit).raw], msg=f"{where}: {message}")
    elif k > limit:
        raise ops.error_at(op, message)
