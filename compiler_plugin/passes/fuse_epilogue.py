"""`fuse-epilogue`: elementwise consumers move into the matmul's scalar region."""

from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin.dialects import decoding, scaled_matmul, scaling
from compiler_plugin.dialects.matmul_reader import read_matmul
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.dialects.scaling import Scaled
from compiler_plugin.ir import expressions, ops
from compiler_plugin.matching.epilogues import Fusion
from compiler_plugin.passes.base import Pass
from compiler_plugin.spec.tensors import block_along


@dataclass(frozen=True)
class FuseEpilogue(Pass):
    """Fuse scales that are constant along K, and every elementwise op on a matmul's result."""

    name = "fuse-epilogue"

    def run(self, module: ir.Operation) -> None:
        # Last first: an op that joins two matmuls goes to the one that runs later.
        for op in reversed(ops.walk(module, scaled_matmul.NAME)):
            if any(map(ops.users, op.results)):
                fuse(op)
            else:
                op.erase()
        ops.run_upstream(module, "canonicalize", "cse")


def fuse(op: ir.Operation) -> None:
    """Replace one matmul, and the ops that can be fused into it, by a single matmul."""
    fusion = Fusion(op, _sink_constant_scales(read_matmul(op)))
    fusion.scan()
    fusion.rebuild()


def _sink_constant_scales(matmul: ScaledMatmul) -> ScaledMatmul:
    """Move the operands' scales that are constant along K to the epilogue."""
    accumulator, factors, operands = scaled_matmul.accumulator(matmul.sum_type), [], []
    for operand in (matmul.lhs, matmul.rhs):
        if operand.scale and block_along(operand.scale.index, "k") is None:
            factors += decoding.scale_factors(operand.scale)
            operand = replace(operand, scale=None)
        operands.append(operand)
    scaled = Scaled(accumulator, tuple(factors)).build()
    epilogue = expressions.rewrite(
        matmul.epilogue, lambda node: scaled if node == accumulator else scaling.joined(node)
    )
    return replace(matmul, lhs=operands[0], rights=(operands[1],)).with_epilogue(epilogue)
