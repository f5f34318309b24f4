"""`select`: the cost model chooses each matmul's kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from iree.compiler import ir

from compiler_plugin.analysis import selected
from compiler_plugin.analysis.problems import problem_of
from compiler_plugin.dialects.matmul_reader import matmuls_in
from compiler_plugin.errors import CompileError
from compiler_plugin.ir import ops
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning import selection
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.targets import Gpu


@dataclass(frozen=True)
class Select(Pass):
    """Attach the chosen kernels to each matmul, as the attribute `fp8.kernels`."""

    name = "select"
    target: Gpu
    batch_invariant: bool = False
    config: KernelConfig | None = None
    tuned: Mapping[str, KernelConfig] = field(default_factory=dict)
    single_dispatch: bool = False
    repack: bool = True

    def run(self, module: ir.Operation) -> None:
        choose = cache(lambda problem: selection.select(problem, self.options))
        for op, matmul in matmuls_in(module):
            try:
                selected.attach(op, choose(problem_of(matmul)))
            except CompileError as error:
                raise ops.error_at(op, str(error)) from None
