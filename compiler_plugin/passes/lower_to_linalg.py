"""`lower-to-linalg`: on a CPU, the matmul goes back to IREE in a form that it runs well."""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import linalg

from compiler_plugin.dialects import decoding, evaluation, scaled_matmul
from compiler_plugin.dialects.scaled_matmul import Operand, ScaledMatmul
from compiler_plugin.ir import ops, tensors
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning.problem import MN, Dim
from compiler_plugin.targets import Cpu, Target


@dataclass(frozen=True)
class LowerToLinalg(Pass):
    """Widen and scale each operand once, multiply in f32 or i32, and apply the epilogue."""

    name = "lower-to-linalg"
    target: Target

    def run(self, module: ir.Operation) -> None:
        if isinstance(self.target, Cpu):
            for op in ops.walk(module, scaled_matmul.NAME):
                with ops.before(op):
                    ops.replace(op, _expand(ScaledMatmul.read(op)))


def _expand(matmul: ScaledMatmul) -> list[ir.Value]:
    def widened(operand: Operand, axes: str) -> ir.Value:
        value = decoding.dequantised(operand, matmul.sum_type)
        layout = tuple(map(Dim, axes))
        (matrix,) = evaluation.evaluate([(value, layout)], layout, matmul.shape(layout))
        # Or IREE would fuse the conversion into the matmul, and repeat it for every tile.
        return tensors.barrier(matrix)

    operands = widened(matmul.lhs, "mk"), widened(matmul.rhs, "kn")
    zeros = tensors.zeros(matmul.shape(MN), ops.type_named(matmul.sum_type))
    sums = linalg.matmul(*operands, outs=[zeros])
    return evaluation.epilogue(matmul, scaled_matmul.load(tensors.barrier(sums), MN))
