"""`select`: the cost model chooses each matmul's kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from iree.compiler import ir

from compiler_plugin.dialects.matmul_reader import matmuls_in
from compiler_plugin.errors import CompileError
from compiler_plugin.ir import ops
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning import selection
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.targets import Gpu, Target


@dataclass(frozen=True)
class Select(Pass):
    """Record tile, stages and schedule in the op's `kernels` attribute."""

    name = "select"
    target: Target
    batch_invariant: bool = False
    config: KernelConfig | None = None
    tuned: Mapping[str, KernelConfig] = field(default_factory=dict)
    reentrant: bool = False

    def run(self, module: ir.Operation) -> None:
        if not isinstance(self.target, Gpu):
            return
        choose = cache(lambda problem: selection.select(problem, self.options))
        for op, matmul in matmuls_in(module):
            try:
                kernels = choose(matmul.problem)
            except CompileError as error:
                raise ops.error_at(op, str(error)) from None
            with ops.before(op):
                ops.replace(op, replace(matmul, kernels=kernels).build().results)
