"""Which tcgen05 kernels are worth scoring, and their times from round figures for the chip.

The figures rank kernels; they have not been fitted to measurements.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from compiler_plugin.planning import converting_cost, wave_cost
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.families import Family, is_narrow, useful_widths
from compiler_plugin.planning.parts.tensor_memory import LANES, TensorMemoryMma
from compiler_plugin.planning.plan import GemmPlan
from compiler_plugin.planning.planner import Planner
from compiler_plugin.planning.staging import stage
from compiler_plugin.planning.tma import ROW_BYTES
from compiler_plugin.planning.wave_cost import overlapped
from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.problems import Problem
from compiler_plugin.spec.tensors import MN
from compiler_plugin.targets import Gpu

_WIDTHS = (16, 32, 64, 96, 128, 192, 224, 256)

# In cycles.
_LAUNCH, _TENSOR_MAPS, _CLUSTER, _SECOND_DISPATCH = 3500, 1400, 300, 8000
_MEMORY_LATENCY = 1200
#: The issuer's waits and commits for one stage.
_EACH_STAGE = 60
#: The instructions that an SM issues in a cycle, counted for each of a warp's threads.
_THREAD_INSTRUCTIONS = 128


class BlackwellPlanner(Planner):
    @staticmethod
    def suits(problem: Problem, target: Gpu) -> bool:
        """Whether tcgen05 multiplies the operands, and no `mma.sp` would skip their zeros."""
        staged = stage(problem.transposed() if problem.rhs.is_sparse else problem, target)
        lhs, rhs = (staging.element for staging in staged.operands.values())
        known = target.instructions_for(lhs, rhs, staged.block_scale, staged.is_sparse)
        return known[0].family == "tcgen05"

    @property
    def max_variants(self) -> int:
        return 4

    def candidates(self) -> Iterator[KernelConfig]:
        for ragged in self.raggedness:
            yield from _TensorMemory(self, ragged).candidates()

    def microseconds(self, config: KernelConfig, m: int, n: int, k: int, g: int = 1) -> float:
        sizes = (n, m) if config.swap else (m, n * self.problem.weights)
        cost = _microseconds if config.accumulator == "tensor" else wave_cost.microseconds
        return cost(self.plan(config), *sizes, k, g)


class _TensorMemory(Family):
    def shapes(self) -> Iterator[KernelConfig]:
        is_column_major = all(result.indexing != MN for result in self.planner.problem.results)
        heights = (
            (LANES,)
            if stage(self.planner.problem, self.planner.target).block_scale
            else (64, LANES)
        )
        for (swap, problem), tile_m in product(self._orientations(), heights):
            for tile_n in useful_widths(problem, _WIDTHS) or _WIDTHS[:1]:
                # A swap serves a few rows, which then need not fill the instruction's 64 or 128.
                if swap == is_column_major or tile_n <= 64:
                    yield replace(self._shape(tile_m, tile_n, swap), accumulator="tensor")

    def stage_lengths(self, plan: GemmPlan) -> Sequence[int]:
        return (1, 2) if is_narrow(plan.config) and not plan.staged.block_scale else (1,)

    def schedules(self, base: KernelConfig) -> Iterator[KernelConfig]:
        yield base
        if is_narrow(base):
            yield from (replace(base, split_k=split) for split in (2, 4))
        elif base.loader == "tma":
            yield from (replace(base, cluster_m=2), replace(base, scheduler="streamk"))


def _microseconds(plan: GemmPlan, m: int, n: int, k: int, g: int) -> float:
    config, target, mma = plan.config, plan.target, plan.mma
    assert isinstance(mma, TensorMemoryMma)
    rows = ceil_div(m, config.tile_m * mma.ctas) * mma.ctas
    tiles = g * rows * ceil_div(n, config.tile_n) * config.split_k
    rounds: float = ceil_div(tiles, max(1, target.processors // plan.cluster) * plan.cluster)
    start: float = _LAUNCH + _MEMORY_LATENCY + _TENSOR_MAPS * (config.loader == "tma")
    start += _CLUSTER * (plan.cluster > 1) + _SECOND_DISPATCH * (plan.dispatches > 1)
    if config.scheduler == "streamk":
        rounds = max(tiles / target.processors, rounds - 0.75)

    results = config.tile_m * plan.tiling.tile_n
    written = plan.problem.result_bytes
    storing = written * (1 if config.writer == "tma" else 4)
    epilogue = results * (plan.problem.epilogue_cost + storing) / _THREAD_INSTRUCTIONS
    main_loop = ceil_div(k, config.tile_k * config.split_k) * _step(plan, mma)
    # Consumers that promote cannot store the last tile meanwhile.
    is_hidden = mma.accumulators > 1 and not mma.promotes
    each = overlapped(main_loop, epilogue) if is_hidden else main_loop + epilogue
    if config.split_k > 1:
        # These workgroups are not persistent, so each round of them starts afresh.
        start = rounds * (start + plan.split.received_bytes / target.rates.cache_bytes)
    computing = ((rounds - 1) * each + main_loop) / target.rates.megahertz
    moved = plan.staged.stored_bytes(m, n, k) + m * n / plan.problem.weights * written
    streaming = g * moved / target.rates.memory_bytes
    return (start + epilogue) / target.rates.megahertz + overlapped(computing, streaming)


def _step(plan: GemmPlan, mma: TensorMemoryMma) -> float:
    """The cycles in which a workgroup advances by one stage."""
    config, target = plan.config, plan.target
    rate = target.rates.products * mma.instruction.rate * 8 / mma.element_bits
    matrix = config.tile_m * config.tile_n * config.tile_k / rate + _EACH_STAGE
    # The loader writes a stage, and the tensor core reads it once.
    shared = 2 * plan.stage.operand_bytes / (2 * ROW_BYTES)
    # Filling in zeros past an edge is no faster than loading.
    loaded = plan.staged.stored_bytes(plan.loaded("m"), plan.loaded("n"), config.tile_k)
    cache = loaded / target.rates.cache_bytes
    promoting = mma.promotes * mma.intervals * config.tile_m * config.tile_n / _THREAD_INSTRUCTIONS
    busy = overlapped(matrix, shared, cache, promoting)
    if plan.staged.converted:
        nanoseconds = 1000 / target.rates.megahertz
        panel = converting_cost.panel_nanoseconds(plan, busy / plan.stage.panels * nanoseconds)
        busy = panel * plan.stage.panels / nanoseconds
    return max(busy, wave_cost.producer_latency(plan))
