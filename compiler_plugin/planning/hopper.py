"""Which Hopper kernels are legal."""

from collections.abc import Iterator
from dataclasses import dataclass

from compiler_plugin.planning import hopper_cost, hopper_families
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.hopper_plan import WARPGROUP, HopperPlan
from compiler_plugin.planning.hopper_stores import WARP_ROWS
from compiler_plugin.planning.planner import Planner, Requirement
from compiler_plugin.planning.tma import ROW_BYTES, TMA_ALIGNMENT
from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.tensors import MN, Dim, Indexing

#: Registers that a consumer needs besides its accumulators and what it holds for the epilogue.
_BOOKKEEPING_REGISTERS = 26
#: The registers that keep track of the group that a tile is in.
_CURSOR_REGISTERS = 4
#: An estimate of the microseconds to launch one more kernel, and to fill its pipeline.
_SECOND_DISPATCH = 5.0
_MAX_CLUSTER = 8


def _broken_converting_rules(plan: HopperPlan) -> Iterator[str]:
    config = plan.config
    if config.producers > 2:
        yield "up to two warpgroups convert"
    if config.cluster_m * config.cluster_n > 1 or config.scheduler == "dynamic":
        yield "producers that convert an operand neither multicast nor schedule dynamically"
    if config.loader == "tma" and len(plan.staged.converted) == 2:
        yield "both operands are converted, so TMA has nothing to load"
    if config.tile_n // 2 + _BOOKKEEPING_REGISTERS > plan.registers_at_launch:
        yield f"ptxas wants one wgmma to fit in the {plan.registers_at_launch} registers at launch"
    if not plan.teams:
        yield f"a stage does not fit in the producers' {plan.producer_registers} registers a thread"


@dataclass(frozen=True)
class HopperPlanner(Planner[HopperPlan]):
    def _new_plan(self, config: KernelConfig) -> HopperPlan:
        return HopperPlan(self.oriented(config), config, self.target)

    def instruction_name(self, config: KernelConfig) -> str:
        plan = self.plan(config)
        return plan.instruction.name(config.tile_n // plan.strips)

    def wave_block(self, config: KernelConfig) -> Indexing:
        return Dim("m", WARP_ROWS), Dim("n", self.plan(config).tiling.tile_n)

    def microseconds(self, config: KernelConfig, m: int, n: int, k: int, g: int = 1) -> float:
        n *= self.problem.weights
        m, n = (n, m) if config.swap else (m, n)
        second = _SECOND_DISPATCH * (self.dispatches(config) - 1)
        return hopper_cost.microseconds(self.plan(config), m, n, k, g=g) + second

    def dispatches(self, config: KernelConfig) -> int:
        return 1 + (config.scheduler != "static")

    def requirements(self, config: KernelConfig) -> tuple[Requirement, ...]:
        needs = list(super().requirements(config))
        if config.loader == "tma" and not needs:
            needs.append(Requirement("k", 1))
        if config.writer == "tma":
            for result in self.problem.results:
                needs.append(Requirement(result.axes[-1], TMA_ALIGNMENT // result.element_bytes))
        return tuple(dict.fromkeys(needs))

    def candidates(self) -> Iterator[KernelConfig]:
        for ragged in self.raggedness:
            yield from hopper_families.family_for(self, ragged).candidates()

    def broken_rules(self, config: KernelConfig) -> Iterator[str]:
        plan, problem = self.plan(config), self.oriented(config)
        if config.tile_k not in [plan.panel_k << doublings for doublings in range(4)]:
            yield f"tile_k must be 1, 2, 4 or 8 times {plan.panel_k}"
        if config.unpack and not plan.staged.can_unpack:
            yield "only a narrow, K-major left operand is unpacked, beside one that is copied"
        if config.groups_n != 1 or config.groups_m > 3:
            yield "up to three warpgroups share a tile, by rows"
        if config.tile_m % (64 * config.groups_m) or config.tile_n % (8 * problem.weights):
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
        if plan.tiling.tile_n % (8 * config.cluster_m) or config.tile_m % (8 * config.cluster_n):
            yield "each workgroup of a cluster loads a multiple of 8 rows of the common operand"
        if config.scheduler != "static" and config.cluster > 1:
            yield "only the static scheduler works in clusters"
        if config.scheduler == "dynamic" and config.loader != "tma":
            yield "the dynamic scheduler needs a warp that only the TMA loader leaves free"
        if config.scheduler == "streamk" and plan.takes_turns:
            yield "stream-K needs cooperative warpgroups"
        if problem.grouping and (config.scheduler != "static" or config.split_k > 1):
            yield "groups of rows are scheduled statically, each tile with all of K"
        if plan.staged.converted:
            yield from _broken_converting_rules(plan)
        elif config.producers > 1:
            yield "only an operand that is converted has use for more producers"
        elif config.loader == "copy" and plan.panel_bytes > 256 * ROW_BYTES:
            yield "the copy loader takes tiles of at most 256 rows and columns together"
        if problem.sum_type == "i32" and config.tile_n > 24 and config.tile_n % 16:
            yield "beyond 24 columns, integers are multiplied 16 at a time"

        if config.writer == "tma":
            if any(problem.is_grouped(result.axes[-1]) for result in problem.results):
                yield "TMA cannot keep to a group's part of a column-major result"
            by_rows = [result for result in problem.results if result.indexing == MN]
            if any(plan.tiling.tile_n * result.element_bytes % TMA_ALIGNMENT for result in by_rows):
                yield f"TMA stores only rows of whole {TMA_ALIGNMENT}-byte units"

        held = sum(ceil_div(plan.vector_length(spec), WARPGROUP) for spec in problem.inputs)
        held += sum(not spec.indexing for spec in problem.inputs)
        held += plan.unpacking_registers + _CURSOR_REGISTERS * bool(problem.grouping)
        if plan.scales.interval < plan.panel_k and "n" in plan.scales.runs:
            # Short intervals leave no time to read the columns' scales one by one.
            held += plan.scales.runs["n"].count // 4
        needed = (
            plan.accumulator_registers + held + _BOOKKEEPING_REGISTERS + 6 * bool(plan.scales.runs)
        )
        if needed > plan.consumer_registers:
            yield f"it needs about {needed} registers a thread, and has {plan.consumer_registers}"
        if not plan.fits:
            yield f"it needs {plan.shared_bytes} bytes of shared memory"
