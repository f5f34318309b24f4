"""`fuse-gathers`: a matmul's loader takes each row from its token, and no copy is made."""

from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.analysis.problems import problem_of
from compiler_plugin.dialects import indexed, kernel_ops, routing
from compiler_plugin.dialects.matmul_reader import matmuls_in
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.ir import ops
from compiler_plugin.matching import neighbours
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning import selection
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.staging import stage
from compiler_plugin.spec.tensors import Dim
from compiler_plugin.targets import Gpu


@dataclass(frozen=True)
class FuseGathers(Pass):
    """Fuse the gathers of a left operand and its scales, where `cp.async` can load them.

    Any other gather stays a kernel of its own.
    """

    name = "fuse-gathers"
    target: Gpu
    batch_invariant: bool = False
    config: KernelConfig | None = None

    def run(self, module: ir.Operation) -> None:
        gathers = ops.walk(module, routing.GATHER)
        if not gathers or self.target.copies != "cp.async" or self.target.has_tensor_memory:
            return
        for gather in gathers:
            kernel_ops.resolve_sizes(gather, routing.read(gather))
        for op, matmul in matmuls_in(module):
            if (gather := ops.producer(matmul.lhs.data.source, routing.GATHER)) is None:
                continue
            tokens = gather.operands[1]
            sources = {one.result: one.operands[0] for one in gathers if one.operands[1] == tokens}
            fused = matmul.gathering(indexed.load(tokens, (Dim("m"),)), sources)
            if self._gains(matmul, fused):
                kernel_ops.rebuild(op, fused)
        neighbours.erase_unused(gathers)

    def _gains(self, matmul: ScaledMatmul, fused: ScaledMatmul) -> bool:
        staged = stage(problem_of(matmul), self.target)
        if "m" in staged.converted or staged.block_scale:
            return False
        return selection.merging_pays([problem_of(matmul)], problem_of(fused), self.options)
