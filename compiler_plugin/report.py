"""What became of each matmul and quantiser, for `fp8-iree explain` and for warnings."""

from collections.abc import Iterator, Sequence
from typing import Any

from iree.compiler import ir

from compiler_plugin.analysis import selected
from compiler_plugin.analysis.problems import attention_problem_of, plan_of, problem_of
from compiler_plugin.dialects import attention, indexed, marks, quantiser, scaled_matmul, verbatim
from compiler_plugin.dialects.attention import Attention
from compiler_plugin.dialects.computation import Computation
from compiler_plugin.dialects.matmul_reader import read_matmul
from compiler_plugin.dialects.quantiser import Quantiser
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.dialects.scaling import Scaled
from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.expressions import Apply
from compiler_plugin.options import Options
from compiler_plugin.planning import selection
from compiler_plugin.planning.attention import plans
from compiler_plugin.planning.config import KernelConfig, Variant
from compiler_plugin.planning.planner import Planner
from compiler_plugin.planning.staging import chunk_multiple, stage, why_not_sparse
from compiler_plugin.spec.formats import E8M0
from compiler_plugin.spec.problems import Problem
from compiler_plugin.targets import Gpu, Target

_SHARED_LAUNCH = "it shares a launch with other matmuls of its left operand"


def _reached(function: ir.Operation, *names: str) -> Iterator[ir.Operation]:
    """The generics and the ops called `names` in a function, and once in each that it calls."""
    called = set()
    for op in ops.walk(function, *names, "linalg.generic", "func.call", "util.call"):
        if "callee" not in op.attributes:
            yield op
        elif (callee := op.attributes["callee"].value) not in called:
            called.add(callee)
            if function.name in ops.FUNCTIONS:  # a whole module is walked anyway
                yield from _reached(ir.SymbolTable(function.parent)[callee].operation, *names)


def quantisers(function: ir.Operation) -> list[dict[str, Any]]:
    """An entry for each quantisation that is not part of a matmul, in program order."""
    entries = []
    for op in _reached(function, quantiser.NAME):
        entry: dict[str, Any] = {"location": ops.describe_location(op.location)}
        if op.name == quantiser.NAME:
            entries.append(entry | _describe_quantiser(Quantiser.read(op)))
        elif marks.QUANTISER_LEFT_TO_IREE in op.attributes:
            reason = op.attributes[marks.QUANTISER_LEFT_TO_IREE].value
            warning = f"left to IREE, so quantising takes several passes: {reason}"
            entries.append(entry | {"left_to_iree": reason, "warnings": [warning]})
    return entries


def attentions(function: ir.Operation, options: Options) -> list[dict[str, Any]]:
    """An entry for each attention on FP8 operands, in program order."""
    entries = []
    for op in _reached(function, attention.NAME, "iree_linalg_ext.attention"):
        entry: dict[str, Any] = {"location": ops.describe_location(op.location)}
        if op.name == attention.NAME:
            copies = "its heads are padded or transposed first, which takes a pass over memory"
            warnings = [copies] * (marks.COPIES in op.attributes)
            entries.append(
                entry | _describe_attention(Attention.read(op), options) | {"warnings": warnings}
            )
        elif marks.ATTENTION_LEFT_TO_IREE in op.attributes:
            reason = op.attributes[marks.ATTENTION_LEFT_TO_IREE].value
            warnings = [f"this attention gets no fused kernel: {reason}"]
            is_gpu = isinstance(options.target, Gpu)
            entries.append(entry | {"left_to_iree": reason, "warnings": warnings * is_gpu})
    return entries


def _describe_attention(work: Attention, options: Options) -> dict[str, Any]:
    problem, target = attention_problem_of(work), options.target
    kernels = plans(problem, target, options.batch_invariant) if isinstance(target, Gpu) else []
    unbounded = map(expressions.literal_value, attention.all_keys())
    bounds = zip(("first", "end"), work.bounds, unbounded, strict=True)
    return {
        "sizes": dict(zip(work.axes, problem.sizes, strict=True)),
        "operands": [str(indexed.spec(data)) for data in work.data],
        "bounds": [name for name, own, none in bounds if expressions.literal_value(own) != none],
        **_describe_epilogue(work),
        "kernels": [
            {
                "instruction": plan.instruction.name(plan.strip),
                "tile": [plan.rows, plan.keys],
                "splits_keys": plan.splits_keys,
            }
            for plan in kernels
        ],
    }


def _describe_quantiser(work: Quantiser) -> dict[str, Any]:
    plan, remarks = plan_of(work), []
    if plan.parts:
        remarks.append("a second, small kernel combines the workgroups' maxima")
    elif plan.loops and any(result.is_matrix for result in work.results):
        remarks.append("a block may not fit in registers, so it is read again from the cache")
    if plan.n is None or plan.n % 2:
        remarks.append("N is odd or dynamic, so each access is of one element")
    return {
        "shape": "x".join("?" if size is None else str(size) for size in (plan.m, plan.n)),
        **_describe_epilogue(work),
        "remarks": remarks,
        "warnings": [],
    }


def _describe_epilogue(work: Computation) -> dict[str, Any]:
    applied = []
    for node in expressions.nodes(work.epilogue):
        if scaled := Scaled.read(node):
            applied += scaled.op_names
        elif isinstance(node, Apply):
            applied.append(node.name)
    return {
        "inputs": [str(indexed.spec(read)) for read in work.inputs],
        "fused": [name for name in applied if name != "arith.constant"],
        "results": [str(result.spec) for result in work.results],
    }


def matmuls(function: ir.Operation, target: Target) -> list[dict[str, Any]]:
    """An entry for each matmul, in program order. docs/formats.md lists the fields."""
    entries, is_joined = [], False
    for op in _reached(function, scaled_matmul.NAME, verbatim.NAME):
        entry: dict[str, Any] = {"location": ops.describe_location(op.location)}
        if op.name == scaled_matmul.NAME:
            entries.append(entry | _describe(read_matmul(op), selected.variants(op), target))
            if is_joined or selected.shares_next_launch(op):
                entries[-1]["remarks"].append(_SHARED_LAUNCH)
            is_joined = selected.shares_next_launch(op)
        elif marks.LEFT_TO_IREE in op.attributes:
            reason = op.attributes[marks.LEFT_TO_IREE].value
            slow = marks.SLOW in op.attributes and isinstance(target, Gpu)
            warnings = [f"left to IREE, without FP8 matrix instructions: {reason}"] * slow
            entries.append(entry | {"left_to_iree": reason, "warnings": warnings})
    return entries


def _describe(matmul: ScaledMatmul, variants: Sequence[Variant], target: Target) -> dict[str, Any]:
    problem = problem_of(matmul)
    kernels, remarks, warnings = [], [], list(matmul.notes)
    if isinstance(target, Gpu):
        planner = selection.planner_for(problem, target)
        kernels = [_describe_kernel(planner, variant) for variant in variants]
        is_sparse = any(planner.plan(v.config).mma.instruction.is_sparse for v in variants)
        used = planner.plan(variants[0].config).target if variants else target
        remarks = list(_routes(problem, used, is_sparse))
        if problem.is_sparse and not is_sparse:
            warnings += _unused_sparsity(problem, target)
        if any(_adds_splits_later(planner, variant.config) for variant in variants):
            remarks.append("K is split among workgroups, and a second kernel adds their sums")
        if problem.gathered_axis:
            remarks.append("lhs's rows are gathered as the kernel loads them")
        if () in problem.maxima:
            remarks.append("a second, small kernel combines the waves' maxima")
    return {
        "shape": problem.shape_text,
        **(_describe_batch(problem) if "g" in matmul.axes else {}),
        "key": problem.key,
        "operands": [str(problem.lhs), str(problem.rhs)],
        "paired": len(matmul.rights) > 1,
        "block_scales": list(map(str, problem.scales)),
        "zero_points": list(map(str, problem.zeros)),
        "accumulate": matmul.accumulate,
        **_describe_epilogue(matmul),
        "kernels": kernels,
        "remarks": remarks,
        "warnings": warnings,
    }


def _describe_batch(problem: Problem) -> dict[str, Any]:
    return {"batch": problem.g, "groups": problem.grouping and problem.grouping.kind}


def _routes(problem: Problem, target: Gpu, is_sparse: bool) -> Iterator[str]:
    """Remarks on how the kernel handles operands that its instruction cannot take as stored."""
    staged, names = stage(problem, target), {"m": "lhs", "n": "rhs"}
    if is_sparse and problem.rhs.is_sparse:
        staged, names = stage(problem.transposed(), target), {"m": "rhs", "n": "lhs"}
    if is_sparse:
        yield f"{names['m']} is 2:4 sparse, and the matrix instruction skips its zeros"
    for axis, staging in staged.converted.items():
        yield f"{names[axis]} is {staging} as the kernel loads it"
    if staged.block_scale:
        yield "the matrix instruction applies the block scales"
    elif any(scale.element == E8M0 for scale in problem.scales) or problem.scale_interval(32) < 32:
        yield f"{target.name} has no instruction that applies these block scales"
    if staged.converted or any(scale.element != "f32" for scale in staged.problem.scales):
        for axis in staged.scale_axes:
            yield f"{names[axis]}'s scales are applied to partial sums"
    if problem.k is None and (multiple := chunk_multiple(problem)) > 1:
        remedy = "expands the sparse operand" if problem.is_sparse else "realigns the rows"
        yield f"when K is no multiple of {multiple}, a slower kernel {remedy}"


def _unused_sparsity(problem: Problem, target: Gpu) -> Iterator[str]:
    """Warn that a sparse operand is multiplied densely, if the chip has sparse instructions."""
    if any(instruction.is_sparse for instruction in target.instructions):
        staged = stage(problem.transposed() if problem.rhs.is_sparse else problem, target)
        reason = why_not_sparse(staged.problem, target, problem.k or 0)
        otherwise = "it is the kernel's right operand" if staged.is_sparse else "it is converted"
        yield f"the sparse operand is multiplied with its zeros: {reason or otherwise}"


def _adds_splits_later(planner: Planner, config: KernelConfig) -> bool:
    return planner.plan(config).dispatches > 1 and config.scheduler != "dynamic"


def _describe_kernel(planner: Planner, variant: Variant) -> dict[str, Any]:
    config = variant.config
    ranges = " or ".join(f"{first}..{last}" for first, last in variant.rows)
    conditions = [f"M is in {ranges}"] * bool(ranges)
    conditions += map(str, selection.run_time_requirements(planner, config))
    tiles = planner.plan(config).staged.problem
    return {
        "instruction": planner.plan(config).mma.instruction_name,
        "types": [tiles.lhs.element, tiles.rhs.element],
        "tile": [config.tile_m, config.tile_n, config.tile_k],
        "config": str(config),
        "when": " and ".join(conditions),
    }
