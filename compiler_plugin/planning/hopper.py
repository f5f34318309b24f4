"""Which Hopper kernels are legal, and which are worth considering."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from compiler_plugin.planning import hopper_cost
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.hopper_plan import ROW_BYTES, WARPGROUP, HopperPlan, round_up
from compiler_plugin.planning.planner import Planner, Requirement
from compiler_plugin.planning.problem import MN
from compiler_plugin.targets.instructions import Instruction

#: Registers that a consumer needs besides its accumulators and what it holds for the epilogue.
_BOOKKEEPING_REGISTERS = 26
_MAX_STAGES = 16
_MAX_CLUSTER = 8
_TMA_ALIGNMENT = 16

_plan = lru_cache(maxsize=4096)(HopperPlan)


@dataclass(frozen=True)
class HopperPlanner(Planner):
    def plan(self, config: KernelConfig) -> HopperPlan:
        return _plan(self.oriented(config), config, self.target)

    def instruction(self, config: KernelConfig) -> Instruction:
        return self.plan(config).instruction

    def microseconds(self, config: KernelConfig, m: int, n: int, k: int) -> float:
        return hopper_cost.microseconds(self.plan(config), *((n, m) if config.swap else (m, n)), k)

    def requirements(self, config: KernelConfig) -> tuple[Requirement, ...]:
        needs = [Requirement("k", 1)] if config.loader == "tma" else []
        if config.writer == "tma":
            narrowest = min(each.element_bytes for each in self.problem.results)
            needs.append(Requirement("m" if config.swap else "n", _TMA_ALIGNMENT // narrowest))
        return tuple(needs)

    def candidates(self) -> Iterator[KernelConfig]:
        for shape in self._shapes():
            for loader, writer in (("tma", "tma"), ("tma", "direct"), ("copy", "direct")):
                base = replace(shape, loader=loader, writer=writer)
                for scheduled in self._schedules(base):
                    yield self._deepest(scheduled)

    def _shapes(self) -> Iterator[KernelConfig]:
        """Tiles, and how warpgroups share them."""
        tile_k = ROW_BYTES // self.problem.lhs.element_bytes
        for swap in (False, True):
            rows, columns = self.problem.m, self.problem.n
            rows, columns = (columns, rows) if swap else (rows, columns)
            widths = [8, 16, 24, *range(32, 257, 16)]
            widths = [each for each in widths if columns is None or each < columns + 16]
            for tile_m, tile_n in product((64, 128, 256), widths):
                if rows is None or tile_m <= max(64, round_up(rows, 128)):
                    config = KernelConfig(tile_m, tile_n, tile_k, stages=2, swap=swap)
                    yield replace(config, groups_m=min(2, tile_m // 64))
                    if tile_m <= 128 and tile_m * tile_n >= 64 * 128:
                        yield replace(config, schedule="pingpong")

    def _schedules(self, base: KernelConfig) -> Iterator[KernelConfig]:
        yield base
        if base.schedule == "cooperative" and base.tile_m * base.tile_n <= 128 * 128:
            for split in (2, 3, 4):
                yield replace(base, split_k=split)
        if base.writer == "tma" and base.tile_m * base.tile_n >= 64 * 128:
            yield replace(base, cluster_m=2)
            yield replace(base, cluster_n=2)
            yield replace(base, scheduler="dynamic")
            yield replace(base, scheduler="streamk")

    def _deepest(self, config: KernelConfig) -> KernelConfig:
        """`config` with as many stages as shared memory holds."""
        stage_bytes = (config.tile_m + config.tile_n) * ROW_BYTES
        most = min(_MAX_STAGES, self.target.shared_bytes // stage_bytes)
        options = (replace(config, stages=stages) for stages in range(most, 2, -1))
        return next((each for each in options if self.plan(each).fits), config)

    def objection(self, config: KernelConfig) -> str | None:
        return next(self._objections(self.plan(config)), None)

    def _objections(self, plan: HopperPlan) -> Iterator[str]:
        config, problem = plan.config, plan.problem
        if config.tile_k * problem.lhs.element_bytes != ROW_BYTES:
            yield f"tile_k must be {ROW_BYTES // problem.lhs.element_bytes}"
        if config.groups_n != 1 or config.groups_m > 3:
            yield "up to three warpgroups share a tile, by rows"
        if config.tile_m % (64 * config.groups_m) or config.tile_n % 8:
            yield "each warpgroup takes a multiple of 64 rows and of 8 columns"
        if max(config.tile_m, config.tile_n) > 256:
            yield "a tile has at most 256 rows and columns"
        if config.stages < 2:
            yield "it needs two stages at least"
        if plan.takes_turns and (config.groups_m > 1 or config.split_k > 1):
            yield "ping-pong warpgroups each take a whole tile"

        multicast = config.cluster_m * config.cluster_n > 1
        if config.cluster > _MAX_CLUSTER or config.cluster not in (
            config.cluster_m,
            config.cluster_n,
            config.split_k,
        ):
            yield f"a cluster has at most {_MAX_CLUSTER} workgroups, along one of M, N and K"
        if multicast and config.loader != "tma":
            yield "multicast needs the TMA loader"
        if config.tile_n % (8 * config.cluster_m) or config.tile_m % (8 * config.cluster_n):
            yield "each workgroup of a cluster loads a multiple of 8 rows of the common operand"
        if config.scheduler != "static" and config.cluster > 1:
            yield "only the static scheduler works in clusters"
        if config.scheduler == "dynamic" and config.loader != "tma":
            yield "the dynamic scheduler needs a warp that only the TMA loader leaves free"
        if config.scheduler == "streamk" and plan.takes_turns:
            yield "stream-K needs cooperative warpgroups"
        if config.loader == "copy" and config.tile_m + config.tile_n > 256:
            yield "the copy loader takes tiles of at most 256 rows and columns together"

        if config.writer == "tma":
            if any(result.indexing != MN for result in problem.results):
                yield "TMA stores only results whose rows are the kernel's rows"
            if any(plan.store_columns * r.element_bytes < _TMA_ALIGNMENT for r in problem.results):
                yield "the tile's rows do not divide into pieces that TMA can store"

        held = sum(-(-plan.vector_length(each) // WARPGROUP) for each in problem.inputs)
        held += sum(not each.indexing for each in problem.inputs)
        needed = (
            plan.accumulator_registers + held + _BOOKKEEPING_REGISTERS + 6 * bool(problem.scales)
        )
        if needed > plan.consumer_registers:
            yield f"it needs about {needed} registers a thread, and has {plan.consumer_registers}"
        if not plan.fits:
            yield f"it needs {plan.shared_bytes} bytes of shared memory"
