"""`tile`: each matmul becomes a kernel, built around a tile-sized `linalg.matmul`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import count

from iree.compiler import ir

from compiler_plugin.abi import GROUPED_KERNEL, MAX_BINDINGS, STREAM_K_KERNEL
from compiler_plugin.analysis import selected
from compiler_plugin.analysis.problems import attention_problem_of, plan_of, problem_of
from compiler_plugin.dialects import attention, indexed, quantiser, repacking, routing
from compiler_plugin.dialects.attention import Attention
from compiler_plugin.dialects.computation import Computation
from compiler_plugin.dialects.matmul_reader import read_matmul
from compiler_plugin.dialects.quantiser import Quantiser
from compiler_plugin.dialects.repacking import Repacking
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.dialects.tensor_maxima import C, InParts
from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.control import all_of, branch
from compiler_plugin.ir.expressions import Apply, Load
from compiler_plugin.ir.values import Val, as_val
from compiler_plugin.kernels import attention as attention_kernels
from compiler_plugin.kernels import executable, gemm
from compiler_plugin.kernels.kernel import Kernel
from compiler_plugin.kernels.quantiser import QuantiserKernel
from compiler_plugin.kernels.repacking import RepackingKernel
from compiler_plugin.kernels.routing import kernel_for
from compiler_plugin.kernels.side_by_side import SideBySide
from compiler_plugin.matching import neighbours
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning import selection
from compiler_plugin.planning.attention import AttentionPlan, plans
from compiler_plugin.planning.config import KernelConfig, Variant
from compiler_plugin.planning.plan import GemmPlan
from compiler_plugin.targets import Gpu


@dataclass(frozen=True)
class Tile(Pass):
    """Build the selected kernels as executables, and replace each op with their dispatch."""

    name = "tile"
    target: Gpu
    batch_invariant: bool = False

    def run(self, module: ir.Operation) -> None:
        library = _Library(module, self.target, self.batch_invariant)
        for members in selected.launches(module):
            matmuls, variants = list(map(read_matmul, members)), selected.variants(members[-1])
            for op, matmul in zip(members, matmuls, strict=True):
                _check_kernels(matmul, variants, self.target, op)
            _check_sharing(members, matmuls)
            with ops.before(members[-1]):
                results = iter(library.call(matmuls, variants))
            for op in members:
                ops.replace(op, [next(results).raw for _ in op.results])
        for op in ops.walk_host(module, quantiser.NAME):
            with ops.before(op):
                ops.replace(op, library.quantise(Quantiser.read(op)))
        for op in ops.walk_host(module, repacking.NAME):
            with ops.before(op):
                ops.replace(op, library.repack(Repacking.read(op)))
        for op in ops.walk_host(module, attention.NAME):
            with ops.before(op):
                work = Attention.read(op)
                kernels = plans(attention_problem_of(work), self.target, self.batch_invariant)
                ops.replace(op, [library.attend(work, kernels).raw])
        for op in ops.walk_host(module, *routing.NAMES):
            with ops.before(op):
                ops.replace(op, library.route(routing.read(op)))


def _check_kernels(
    matmul: ScaledMatmul, variants: Sequence[Variant], target: Gpu, op: ir.Operation
) -> None:
    bindings = sum(isinstance(value.type, ir.ShapedType) for value in (*op.operands, *op.results))
    if bindings > MAX_BINDINGS:
        raise ops.error_at(op, f"a kernel takes at most {MAX_BINDINGS} tensors, not {bindings}")
    if not variants:
        raise ops.error_at(op, "no kernel has been selected for this matmul; run 'select' first")
    planner = selection.planner_for(problem_of(matmul), target)
    for variant in variants:
        if reason := selection.why_illegal(planner, variant.config):
            raise ops.error_at(op, f"the kernel {variant.config} cannot be built: {reason}")


def _check_sharing(members: Sequence[ir.Operation], matmuls: Sequence[ScaledMatmul]) -> None:
    """Check what `share-launches` ensures, since the matmuls are launched where the last stands."""
    *earlier, last = members
    for op, matmul in zip(earlier, matmuls, strict=False):
        is_movable = neighbours.dependents(op, until=last) == []
        if not is_movable or set(op.results) & set(last.operands) or matmul.lhs != matmuls[-1].lhs:
            raise ops.error_at(op, "only independent matmuls of one left operand share a launch")


@dataclass
class _Library:
    """The module's kernels. Ops that compute the same thing share them."""

    module: ir.Operation
    target: Gpu
    batch_invariant: bool
    names: dict[Hashable, str] = field(default_factory=dict)

    def call(self, matmuls: Sequence[ScaledMatmul], variants: Sequence[Variant]) -> tuple[Val, ...]:
        """Launch the matmuls with the first of `variants` that applies to the run-time sizes."""
        first, *rest = variants
        condition = self._applies(matmuls, first) if rest else None
        dispatch = partial(self._dispatch, matmuls, first.config)
        if condition is None:
            return dispatch()
        return branch(condition, dispatch, partial(self.call, matmuls, rest))

    def _applies(self, matmuls: Sequence[ScaledMatmul], variant: Variant) -> Val | None:
        conditions = []
        if variant.rows:
            m = as_val(matmuls[0].size("m"), "index")
            conditions.append(
                reduce(Val.__or__, [(m >= low) & (m <= high) for low, high in variant.rows])
            )
        for matmul in matmuls:
            planner = selection.planner_for(problem_of(matmul), self.target)
            for requirement in selection.run_time_requirements(planner, variant.config):
                size = as_val(matmul.size(requirement.axis), "index")
                conditions.append((size > 0) & (size % requirement.multiple).equals(0))
        return all_of(*conditions)

    def _dispatch(self, matmuls: Sequence[ScaledMatmul], config: KernelConfig) -> tuple[Val, ...]:
        oriented = [matmul.transposed() if config.swap else matmul for matmul in matmuls]
        plan, *_ = plans = [GemmPlan.of(problem_of(one), config, self.target) for one in oriented]
        kind = GROUPED_KERNEL if plan.problem.grouping else "fp8_matmul"
        tile = f"{config.tile_m}x{config.tile_n}x{config.tile_k}"

        def launch(work: ScaledMatmul) -> list[ir.Value]:
            results: list[ir.Value] = []
            for dispatched in gemm.dispatches(plan):
                has_gaps = config.scheduler == "streamk" and dispatched.workspace_access == "write"
                stem = f"{STREAM_K_KERNEL if has_gaps else kind}_{tile}"
                results = self._launch(stem, [work], dispatched, results)
            return results

        if len(plans) > 1:
            results = self._launch(f"fp8_matmuls_{tile}", oriented, SideBySide.of(plans))
        elif () in plan.problem.maxima:
            results = self._in_parts(InParts(oriented[0], plan.mma.wave_block), launch)
        else:
            results = launch(oriented[0])
        return tuple(map(Val, results))

    def quantise(self, work: Quantiser) -> list[ir.Value]:
        if block := plan_of(work).parts:
            return self._in_parts(InParts(work, block), self._launch_quantiser)
        return self._launch_quantiser(work)

    def repack(self, work: Repacking) -> list[ir.Value]:
        stored, (m, k) = indexed.spec(*work.inputs), map(work.static_size, "mk")
        kernel = RepackingKernel(stored, m, k or 0, work.padded_k, self.target)
        return self._launch("fp8_repack", [work], kernel)

    def attend(self, work: Attention, kernels: Sequence[AttentionPlan]) -> Val:
        """Launch the first of `kernels` in whose tile the rows fit, or else the last."""
        first, *rest = kernels

        def launch() -> Val:
            results: list[ir.Value] = []
            for dispatched in attention_kernels.dispatches(first):
                stem = f"fp8_attention_{first.rows}x{first.keys}"
                results = self._launch(stem, [work], dispatched, results)
            return Val(*results)

        if not rest:
            return launch()
        fits = as_val(work.size("q") * work.size("m"), "index") <= first.rows
        return branch(fits, launch, partial(self.attend, work, rest))

    def route(self, work: routing.Routing) -> list[ir.Value]:
        return self._launch(work.name.replace(".", "_"), [work], kernel_for(work, self.target))

    def _in_parts(self, parts: InParts[C], launch: Callable[[C], list[ir.Value]]) -> list[ir.Value]:
        first = launch(parts.first)
        return parts.results(first, self._launch_quantiser(parts.second(first)))

    def _launch_quantiser(self, work: Quantiser) -> list[ir.Value]:
        rows = None if self.batch_invariant or "g" in work.axes else work.static_size("m")
        plan = replace(plan_of(work), has_few_rows=bool(rows and rows <= self.target.processors))
        return self._launch("fp8_quantise", [work], QuantiserKernel(plan, self.target))

    def _launch(
        self,
        stem: str,
        works: Sequence[Computation],
        kernel: Kernel,
        previous: Sequence[ir.Value] = (),
    ) -> list[ir.Value]:
        key = (_signature(works), kernel)
        if key not in self.names:
            self.names[key] = name = self._fresh_name(stem)
            with ir.InsertionPoint.at_block_begin(ops.body(self.module)):
                executable.define(name, works, kernel)
        return executable.dispatch(self.names[key], works, kernel, previous)

    def _fresh_name(self, stem: str) -> str:
        symbols = ir.SymbolTable(self.module)
        names = (f"{stem}_{number}" for number in count(len(self.names)))
        return next(name for name in names if name not in symbols)


def _signature(works: Sequence[Computation]) -> Hashable:
    """A key that is equal for two lists of ops exactly when one kernel can serve both."""
    results = [result for work in works for result in work.results]
    roots = [root for work in works for root in work.epilogue]
    nodes = expressions.nodes(roots)
    numbers = {node: number for number, node in enumerate(nodes)}

    def describe(node: expressions.Expr) -> Hashable:
        if isinstance(node, Apply):
            operands = tuple(numbers[operand] for operand in node.operands)
            return node.name, node.type, operands, tuple(node.attributes.items())
        return indexed.spec(node) if isinstance(node, Load) else node

    operands = [read for work in works for read in work.operands]
    return (
        tuple((operands.index(e), isinstance(e.source.type, ir.ShapedType)) for e in operands),
        tuple(map(describe, numbers)),
        tuple(map(numbers.get, roots)),
        tuple(result.indexing for result in results),
        tuple(map(indexed.spec, operands)),
        tuple(tuple(map(work.static_size, work.axes)) for work in works),
    )
