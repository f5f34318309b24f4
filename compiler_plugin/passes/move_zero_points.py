"""`move-zero-points`: a zero point that a kernel cannot subtract exactly goes to its epilogue."""

from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.analysis.problems import problem_of
from compiler_plugin.dialects import zero_points
from compiler_plugin.dialects.matmul_reader import matmuls_in
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.errors import CompileError
from compiler_plugin.ir import ops
from compiler_plugin.matching import neighbours
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning.staging import stage
from compiler_plugin.targets import Gpu


@dataclass(frozen=True)
class MoveZeroPoints(Pass):
    """Take out the zero points of integer sums, and any fraction that a kernel would round."""

    name = "move-zero-points"
    target: Gpu

    def run(self, module: ir.Operation) -> None:
        for op, matmul in matmuls_in(module):
            if matmul.sum_type == "i32" and problem_of(matmul).zeros:
                with ops.before(op):
                    moved = zero_points.moved_to_epilogue(matmul, neighbours.is_constant)
                    ops.replace(op, moved.build().results)
        for axis in "nm":
            for op, matmul in matmuls_in(module):
                if _would_round(matmul, axis, self.target, op):
                    with ops.before(op):
                        ops.replace(op, zero_points.without_fraction(matmul, axis).build().results)


def _would_round(matmul: ScaledMatmul, axis: str, target: Gpu, op: ir.Operation) -> bool:
    """Whether a kernel would round the `code - zero` along `axis` where the program does not."""
    try:
        staging = stage(problem_of(matmul), target).operands[axis]
    except CompileError as error:
        raise ops.error_at(op, str(error)) from None
    operand = matmul.lhs if axis == "m" else matmul.rhs
    return not staging.centres_exactly and staging.element not in operand.rounds_to
