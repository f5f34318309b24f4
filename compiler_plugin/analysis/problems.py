"""Reads from an op the plain data by which its kernel is chosen."""

import math

from compiler_plugin.analysis import epilogue_cost
from compiler_plugin.dialects import halves, reductions
from compiler_plugin.dialects.attention import Attention, steps_along
from compiler_plugin.dialects.indexed import spec
from compiler_plugin.dialects.quantiser import Quantiser
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.planning.attention import LEAST_KEYS
from compiler_plugin.planning.quantiser_plan import QuantiserPlan
from compiler_plugin.spec.attention import AttentionProblem
from compiler_plugin.spec.problems import Problem


def problem_of(matmul: ScaledMatmul) -> Problem:
    return Problem(
        m=matmul.static_size("m"),
        n=matmul.static_size("n"),
        k=matmul.static_size("k"),
        lhs=spec(matmul.lhs.data),
        rhs=spec(matmul.rhs.data),
        lhs_scale=spec(matmul.lhs.scale) if matmul.lhs.scale else None,
        rhs_scale=spec(matmul.rhs.scale) if matmul.rhs.scale else None,
        inputs=tuple(map(spec, matmul.inputs)),
        results=tuple(result.spec for result in matmul.results if result.is_matrix),
        precise=matmul.accumulate == "precise",
        epilogue_cost=epilogue_cost.instructions(matmul.epilogue),
        lhs_zero=spec(matmul.lhs.zero) if matmul.lhs.zero else None,
        rhs_zero=spec(matmul.rhs.zero) if matmul.rhs.zero else None,
        sum_type=matmul.sum_type,
        weights=matmul.weights,
        maxima=tuple(dict.fromkeys(map(reductions.block_of, reductions.within(matmul.epilogue)))),
        g=matmul.static_size("g") if "g" in matmul.axes else 1,
        grouping=matmul.groups.grouping if matmul.groups else None,
        halved=tuple(dict.fromkeys(map(halves.run_of, halves.within(matmul.epilogue)))),
    )


def attention_problem_of(work: Attention) -> AttentionProblem:
    blocks = [block for expr in (work.score, work.value_scale) for block in steps_along(expr, "n")]
    queries, keys, values = (str(data.type) for data in work.data)
    first, end = (bool(steps_along(bound, "m")) for bound in work.bounds)
    return AttentionProblem(
        sizes=tuple(map(work.static_size, work.axes)),
        elements=(queries, keys, values),
        scale_block=math.gcd(*(block for block in blocks if block % LEAST_KEYS == 0)),
        is_triangular=end and not first,
        loads_by_key=any(block % LEAST_KEYS for block in blocks),
    )


def plan_of(quantiser: Quantiser) -> QuantiserPlan:
    blocks = list(map(reductions.block_of, reductions.within(quantiser.epilogue)))
    block = min(blocks, key=len, default=None)  # a row, if it also has blocks within rows
    return QuantiserPlan(quantiser.static_size("m"), quantiser.static_size("n"), block)
