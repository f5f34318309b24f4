"""What became of each matmul, for `fp8-iree explain` and for warnings about slow paths."""

from typing import Any

from iree.compiler import ir

from compiler_plugin.dialects import scaled_matmul
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.expressions import Apply
from compiler_plugin.planning import selection
from compiler_plugin.planning.config import Variant
from compiler_plugin.planning.planner import Planner
from compiler_plugin.targets import Gpu, Target

_LEFT_TO_IREE = "fp8.left_to_iree"
_SLOW = "fp8.slow"


def leave_to_iree(op: ir.Operation, reason: str, slow: bool) -> None:
    """Mark a matmul that gets no kernel. It is `slow` if the user could have expected one."""
    op.attributes[_LEFT_TO_IREE] = ops.attribute(reason)
    if slow:
        op.attributes[_SLOW] = ir.UnitAttr.get()


def matmuls(function: ir.Operation, target: Target) -> list[dict[str, Any]]:
    """An entry for each matmul, in program order. docs/formats.md lists the fields."""
    entries = []
    for op in ops.walk(function, scaled_matmul.NAME, "linalg.generic"):
        entry: dict[str, Any] = {"location": ops.describe_location(op.location)}
        if op.name == scaled_matmul.NAME:
            entries.append(entry | _describe(ScaledMatmul.read(op), target))
        elif _LEFT_TO_IREE in op.attributes:
            reason = op.attributes[_LEFT_TO_IREE].value
            slow = _SLOW in op.attributes and isinstance(target, Gpu)
            warnings = [f"left to IREE, without FP8 matrix instructions: {reason}"] * slow
            entries.append(entry | {"left_to_iree": reason, "warnings": warnings})
    return entries


def _describe(matmul: ScaledMatmul, target: Target) -> dict[str, Any]:
    problem = matmul.problem
    applied = [each.name for each in expressions.nodes(matmul.epilogue) if isinstance(each, Apply)]
    kernels, remarks = [], []
    if isinstance(target, Gpu):
        planner = selection.planner_for(problem, target)
        kernels = [_describe_kernel(planner, each) for each in matmul.kernels]
        if problem.k is None:
            remarks.append(
                "when K does not fill whole 16-byte rows, both operands are padded first"
            )
    return {
        "shape": problem.shape_text,
        "key": problem.key,
        "operands": [str(problem.lhs), str(problem.rhs)],
        "block_scales": list(map(str, problem.scales)),
        "zero_points": list(map(str, problem.zeros)),
        "accumulate": matmul.accumulate,
        "inputs": list(map(str, problem.inputs)),
        "fused": [name for name in applied if name != "arith.constant"],
        "results": list(map(str, problem.results)),
        "kernels": kernels,
        "remarks": remarks,
        "warnings": list(matmul.notes),
    }


def _describe_kernel(planner: Planner, variant: Variant) -> dict[str, Any]:
    config = variant.config
    ranges = " or ".join(f"{first}..{last}" for first, last in variant.rows)
    conditions = [f"M is in {ranges}"] * bool(ranges)
    conditions += map(str, selection.run_time_requirements(planner, config))
    return {
        "instruction": planner.instruction(config).name(config.tile_n // config.groups_n),
        "tile": [config.tile_m, config.tile_n, config.tile_k],
        "config": str(config),
        "when": " and ".join(conditions),
    }
