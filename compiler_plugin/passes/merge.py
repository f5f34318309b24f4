"""`merge`: ops that could each be a kernel become one, where the target's tiles allow it."""

from dataclasses import dataclass, replace
from functools import cache

from iree.compiler import ir

from compiler_plugin.dialects import kernel_ops, maxima, quantiser
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.ir import ops
from compiler_plugin.matching import neighbours
from compiler_plugin.matching.merging import Candidate
from compiler_plugin.options import Options
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning import selection
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.targets import Gpu, Target


@dataclass(frozen=True)
class Merge(Pass):
    """Move a quantiser into the epilogue of the matmul before it."""

    name = "merge"
    target: Target
    batch_invariant: bool = False
    config: KernelConfig | None = None

    def run(self, module: ir.Operation) -> None:
        if not isinstance(self.target, Gpu):
            return
        found = list(kernel_ops.walk(module))
        if len(found) < 2:
            return
        for op, work in found:
            kernel_ops.resolve_sizes(op, work)
        options = Options(self.target, batch_invariant=self.batch_invariant, config=self.config)
        pays = cache(lambda plain, merged: selection.quantising_pays(plain, merged, options))
        for op in ops.walk(module, quantiser.NAME):
            for candidate in Candidate.into(op):
                merged = _with_quantiser(candidate)
                if merged and pays(candidate.first.problem, merged.problem):
                    candidate.replace_with(merged)
                    break


def _with_quantiser(candidate: Candidate) -> ScaledMatmul | None:
    merged = replace(candidate.first, results=candidate.results(candidate.second.epilogue))
    matrices = [each.value for each in merged.results if each.is_matrix]
    # No tile sees the whole tensor, so its maximum can only be a result.
    waits_for_all = not all(map(maxima.block_of, maxima.within(matrices)))
    fits = matrices and not waits_for_all and neighbours.fits_one_kernel(merged.epilogue)
    return merged if fits else None
