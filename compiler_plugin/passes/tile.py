"""`tile`: each matmul becomes a kernel, built around a tile-sized `linalg.matmul`."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import count

from iree.compiler import ir

from compiler_plugin.dialects import scaled_matmul
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.control import all_of, branch
from compiler_plugin.ir.expressions import Apply, Load
from compiler_plugin.ir.values import Val, as_val
from compiler_plugin.kernels import executable
from compiler_plugin.kernels.hopper.kernel import HopperKernel
from compiler_plugin.kernels.kernel import Kernel
from compiler_plugin.kernels.pipelined.kernel import PipelinedKernel
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning import selection
from compiler_plugin.planning.config import KernelConfig, Variant
from compiler_plugin.targets import Gpu, Target

_KERNELS: dict[str, type[Kernel]] = {"hopper": HopperKernel, "pipelined": PipelinedKernel}


@dataclass(frozen=True)
class Tile(Pass):
    """Build the selected kernels as executables, and replace each matmul with their dispatch."""

    name = "tile"
    target: Target

    def run(self, module: ir.Operation) -> None:
        if isinstance(self.target, Gpu):
            library = _Library(module, self.target)
            for op in ops.walk(module, scaled_matmul.NAME):
                matmul = ScaledMatmul.read(op)
                _check_kernels(matmul, self.target, op)
                with ops.before(op):
                    results = library.call(matmul, matmul.kernels)
                ops.replace(op, [each.raw for each in results])


def _check_kernels(matmul: ScaledMatmul, target: Gpu, op: ir.Operation) -> None:
    if not matmul.kernels:
        raise ops.error_at(op, "no kernel has been selected for this matmul; run 'select' first")
    planner = selection.planner_for(matmul.problem, target)
    for variant in matmul.kernels:
        if reason := selection.objection(planner, variant.config):
            raise ops.error_at(op, f"the kernel {variant.config} cannot be built: {reason}")


@dataclass
class _Library:
    """The module's kernels. Matmuls that compute the same thing share them."""

    module: ir.Operation
    target: Gpu
    names: dict[Hashable, str] = field(default_factory=dict)

    def call(self, matmul: ScaledMatmul, variants: Sequence[Variant]) -> tuple[Val, ...]:
        """Dispatch the first of `variants` that applies to the run-time sizes."""
        first, *rest = variants
        condition = self._applies(matmul, first) if rest else None
        if condition is None:
            return self._dispatch(matmul, first.config)
        return branch(
            condition, lambda: self._dispatch(matmul, first.config), lambda: self.call(matmul, rest)
        )

    def _applies(self, matmul: ScaledMatmul, variant: Variant) -> Val | None:
        conditions = []
        if variant.rows:
            m = as_val(matmul.size("m"), "index")
            conditions.append(
                reduce(Val.__or__, [(m >= low) & (m <= high) for low, high in variant.rows])
            )
        planner = selection.planner_for(matmul.problem, self.target)
        for requirement in selection.run_time_requirements(planner, variant.config):
            size = as_val(matmul.size(requirement.axis), "index")
            conditions.append((size > 0) & (size % requirement.multiple).equals(0))
        return all_of(*conditions)

    def _dispatch(self, matmul: ScaledMatmul, config: KernelConfig) -> tuple[Val, ...]:
        oriented = matmul.transposed() if config.swap else matmul
        # These schedulers keep state in the kernel's own memory, and IREE may overlap dispatches.
        owner = None if config.scheduler == "static" else object()
        key = (_signature(oriented), config, owner)
        if key not in self.names:
            self.names[key] = name = self._fresh_name(config)
            with ir.InsertionPoint.at_block_begin(ops.body(self.module)):
                kernel = _KERNELS[self.target.kernel](oriented.problem, config, self.target)
                executable.define(name, oriented, kernel)
        return executable.dispatch(self.names[key], oriented)

    def _fresh_name(self, config: KernelConfig) -> str:
        symbols = ir.SymbolTable(self.module)
        stem = f"fp8_matmul_{config.tile_m}x{config.tile_n}x{config.tile_k}"
        names = (f"{stem}_{number}" for number in count(len(self.names)))
        return next(name for name in names if name not in symbols)


def _signature(matmul: ScaledMatmul) -> Hashable:
    """Equal for two matmuls exactly when one kernel serves both."""
    numbers = {node: number for number, node in enumerate(expressions.nodes(matmul.epilogue))}

    def describe(node: expressions.Expr) -> Hashable:
        if isinstance(node, Apply):
            operands = tuple(numbers[each] for each in node.operands)
            return node.name, node.type, operands, tuple(node.attributes.items())
        return isinstance(node.source.type, ir.ShapedType) if isinstance(node, Load) else node

    operands = matmul.operands
    aliases = tuple(operands.index(each) for each in operands)
    return (
        matmul.problem,
        aliases,
        tuple(map(describe, numbers)),
        tuple(map(numbers.get, matmul.epilogue)),
    )
