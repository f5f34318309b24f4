"""Whether to rewrite operands once, in passes of their own, or in each tile that reads them."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from compiler_plugin.options import Options
from compiler_plugin.planning import selection
from compiler_plugin.rounding import round_up
from compiler_plugin.spec.formats import CHUNK_BYTES
from compiler_plugin.spec.problems import Problem
from compiler_plugin.spec.tensors import Dim, TensorSpec
from compiler_plugin.targets import Gpu

#: The time to launch a repacking pass, and for its first loads to arrive.
_LAUNCH_MICROSECONDS = 2.5
#: How many times a pass moves its operand to or from memory. Its writes go to the cache, where the
#: matmul then finds them.
_TRIPS_TO_MEMORY = 1.3


@dataclass(frozen=True)
class Repacked:
    """The operands, by their axes, that become K-major with a K of `k`."""

    axes: tuple[str, ...]
    k: int | None

    def problem(self, stored: Problem) -> Problem:
        lhs, rhs = (
            replace(data, indexing=(Dim(axis), Dim("k"))) if axis in self.axes else data
            for axis, data in _operands(stored).items()
        )
        return replace(stored, lhs=lhs, rhs=rhs, k=self.k)


def _operands(problem: Problem) -> dict[str, TensorSpec]:
    return {"m": problem.lhs, "n": problem.rhs}


def choose(problem: Problem, constants: Collection[str], options: Options) -> Repacked:
    """Choose what to repack. The operands along the axes `constants` cost nothing to rewrite."""
    assert isinstance(options.target, Gpu)
    problem = selection.as_judged(problem, options)
    target, ways = options.target, list(_ways(problem, constants))
    if len(ways) == 1:
        return ways[0]

    def cost(way: Repacked) -> float:
        planner = selection.planner_for(way.problem(problem), target)
        configs = selection.available(planner, options)

        def time(rows: int) -> float:
            sizes = {"m": rows, "n": problem.n or selection.TYPICAL_SIZE}
            passes = sum(
                _LAUNCH_MICROSECONDS
                + sizes[axis]
                * (way.k or 0)
                * _operands(problem)[axis].element_bytes
                * _TRIPS_TO_MEMORY
                / target.rates.memory_bytes
                for axis in set(way.axes) - set(constants)
            )
            times = (selection.predicted_time(planner, config, rows) for config in configs)
            return passes + min(times, default=math.inf)

        return math.prod(map(time, selection.TYPICAL_ROWS if problem.m is None else [problem.m]))

    return min(ways, key=cost)


def _ways(problem: Problem, constants: Collection[str]) -> Iterator[Repacked]:
    """The ways to repack. Constants always become K-major, and others can if codes are bytes.

    A pass writes whole chunks, so it pads a K that has none, and then must pad both operands.
    """
    operands, k = _operands(problem), problem.k
    if k is None:
        yield Repacked((), k)
        return
    transposed = [axis for axis, data in operands.items() if data.axes[-1] != "k"]
    free = [axis for axis in transposed if axis in constants and k % operands[axis].packing == 0]
    whole = [axis for axis, data in operands.items() if data.packing == 1]
    multiple = max((CHUNK_BYTES // operands[axis].element_bytes for axis in whole), default=1)
    others = [axis for axis in transposed if axis in whole and axis not in free]
    for count in range(1 if k % multiple else len(others) + 1):
        yield from (Repacked((*free, *axes), k) for axes in combinations(others, count))
    if k % multiple and len(whole) == 2 and not problem.zeros:
        yield Repacked(("m", "n"), round_up(k, multiple))
