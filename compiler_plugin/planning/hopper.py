"""Which Hopper kernels are legal, and which are worth considering."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, product

from compiler_plugin.planning import hopper_cost
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.hopper_plan import ROW_BYTES, WARP_ROWS, WARPGROUP, HopperPlan
from compiler_plugin.planning.planner import Planner, Requirement
from compiler_plugin.planning.problem import MN, Dim, Indexing
from compiler_plugin.planning.staging import stage
from compiler_plugin.rounding import ceil_div
from compiler_plugin.targets.instructions import Instruction

#: Registers that a consumer needs besides its accumulators and what it holds for the epilogue.
_BOOKKEEPING_REGISTERS = 26
#: For the group that a tile is in.
_CURSOR_REGISTERS = 4
#: More than this in flight only delays the first.
_MAX_PANELS = 16
_WIDTHS = (8, 16, 24, 32, 40, 48, 56, *range(64, 257, 16))
#: Shared memory bounds a sparse kernel, so it gains from the widest tile that its registers hold.
_SPARSE_WIDTHS = (*_WIDTHS, 200)
#: Registers for sums. More than this fit, but were measured to run a tenth slower.
_MOST_SUMS = 192
_MAX_CLUSTER = 8
_TMA_ALIGNMENT = 16


def _is_narrow(config: KernelConfig) -> bool:
    return config.tile_m * config.tile_n <= 128 * 64


def _schedules(base: KernelConfig) -> Iterator[KernelConfig]:
    yield base
    if base.unpack or (_is_narrow(base) and base.groups_m == 1):
        yield from (replace(base, split_k=split) for split in (2, 4))
    if base.loader == "tma" and base.tile_m * base.tile_n >= 128 * 48:
        yield from (replace(base, cluster_m=2), replace(base, cluster_n=2))
    if base.loader == "tma" and not _is_narrow(base):
        yield from (replace(base, scheduler="dynamic"), replace(base, scheduler="streamk"))


def _objections_to_converting(plan: HopperPlan) -> Iterator[str]:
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
class HopperPlanner(Planner):
    _plans: dict[KernelConfig, HopperPlan] = field(default_factory=dict, compare=False)

    def plan(self, config: KernelConfig) -> HopperPlan:
        if config not in self._plans:
            self._plans[config] = HopperPlan(self.oriented(config), config, self.target)
        return self._plans[config]

    def instruction(self, config: KernelConfig) -> Instruction:
        return self.plan(config).instruction

    def instruction_name(self, config: KernelConfig) -> str:
        return self.instruction(config).name(config.tile_n // self.plan(config).strips)

    def wave_block(self, config: KernelConfig) -> Indexing:
        return Dim("m", WARP_ROWS), Dim("n", self.plan(config).tiling.tile_n)

    def microseconds(self, config: KernelConfig, m: int, n: int, k: int, g: int = 1) -> float:
        n *= self.problem.weights
        m, n = (n, m) if config.swap else (m, n)
        return hopper_cost.microseconds(self.plan(config), m, n, k, g=g)

    def requirements(self, config: KernelConfig) -> tuple[Requirement, ...]:
        needs = list(super().requirements(config))
        if config.loader == "tma" and not needs:
            needs.append(Requirement("k", 1))
        if config.writer == "tma":
            for result in self.problem.results:
                needs.append(Requirement(result.axes[-1], _TMA_ALIGNMENT // result.element_bytes))
        return tuple(dict.fromkeys(needs))

    def candidates(self) -> Iterator[KernelConfig]:
        for shape in chain(self._shapes(), self._unpacking_shapes, self._sparse_shapes):
            stores = ["tma", "direct"] if _is_narrow(shape) or not self._has_rows() else ["tma"]
            for loading, writer in product(self._loaders(shape), stores):
                for scheduled in _schedules(replace(loading, writer=writer)):
                    yield from self._depths(scheduled)

    def _loaders(self, shape: KernelConfig) -> Iterator[KernelConfig]:
        for ragged in self.raggedness[: 1 if shape.unpack else None]:
            base = replace(shape, ragged=ragged)
            converted = len(self.plan(base).staged.converted)
            if converted and self._unpacking_shapes and not ragged:
                continue  # unpacking is faster
            if self._sparse_shapes and not ragged and shape not in self._sparse_shapes:
                continue
            for producers in (1, 2) if converted else (1,):
                if converted < 2:
                    yield replace(base, loader="tma", producers=producers)
                if converted == 2 or (_is_narrow(shape) and shape.schedule == "cooperative"):
                    yield replace(base, loader="copy", producers=producers)

    def _has_rows(self) -> bool:
        """Whether TMA is certain to be able to store the results."""
        lengths = [
            (getattr(self.problem, r.axes[-1]), r.element_bytes) for r in self.problem.results
        ]
        if any(self.problem.is_grouped(each.axes[-1]) for each in self.problem.results):
            return False
        return all(n is not None and n * size % _TMA_ALIGNMENT == 0 for n, size in lengths)

    def _shapes(self) -> Iterator[KernelConfig]:
        """Tiles, and how warpgroups share them."""
        is_column_major = all(each.indexing != MN for each in self.problem.results)
        for swap, tile_m, tile_n in product((False, True), (64, 128, 192, 256), _WIDTHS):
            problem = self.problem.transposed() if swap else self.problem
            too_wide = problem.n is not None and tile_n >= (problem.n + 16) * problem.weights
            too_high = problem.m is not None and tile_m > 64 and tile_m >= 2 * problem.m
            # Wide tiles gain from a swap only what TMA's stores gain.
            if (
                too_wide
                or too_high
                or (tile_m > 128 and tile_n < 96)
                or (swap != is_column_major and tile_n > 64)
            ):
                continue
            config = self._shape(tile_m, tile_n, swap)
            # Strips gain nothing over slabs but room for a block of 128 columns.
            is_useful = self.plan(config).strips == 1 or any(problem.maxima)
            if is_useful and self.plan(config).accumulator_registers <= _MOST_SUMS:
                yield config
            # A warpgroup that has the tensor cores to itself leaves them idle while it promotes.
            if tile_m == 128 and tile_n >= 96 and not self.plan(config).promotes:
                yield replace(config, groups_m=1, schedule="pingpong")

    @cached_property
    def _unpacking_shapes(self) -> list[KernelConfig]:
        """A narrow operand gives the tile's rows. Gated pairs and blocks' maxima need columns."""
        if self.problem.weights > 1 or any(self.problem.maxima):
            return []
        problems = {False: self.problem, True: self.problem.transposed()}
        return [
            replace(self._shape(tile_m, tile_n, swap), unpack=True)
            for swap, problem in problems.items()
            if stage(problem, self.target).can_unpack
            for tile_m, tile_n in product((64, 128, 256), _WIDTHS)
            if problem.n is None or tile_n < problem.n + 16
        ]

    @cached_property
    def _sparse_shapes(self) -> list[KernelConfig]:
        """The sparse operand gives the tile's rows, if the instruction can take it."""
        swap = self.problem.rhs.is_sparse
        problem = self.problem.transposed() if swap else self.problem
        if not (problem.is_sparse and stage(problem, self.target).is_sparse):
            return []
        return [
            self._shape(tile_m, tile_n, swap)
            for tile_m, tile_n in product((64, 128, 256), _SPARSE_WIDTHS)
            if problem.n is None or tile_n < (problem.n + 16) * problem.weights
        ]

    def _shape(self, tile_m: int, tile_n: int, swap: bool) -> KernelConfig:
        panel_k = ROW_BYTES // stage(self.problem, self.target).problem.lhs.element_bytes
        # The tiles in flight together should cover about a square of the result.
        band = 1 << int(math.log2(max(1, self.target.processors * tile_n / tile_m)) / 2 + 0.25)
        groups = 2 if tile_m == 256 else tile_m // 64
        return KernelConfig(tile_m, tile_n, panel_k, 2, groups, swap=swap, band=band)

    def _depths(self, config: KernelConfig) -> Iterator[KernelConfig]:
        """`config` with as many stages as fit, and for short steps also with longer ones."""
        panel_bytes = self.plan(config).panel_bytes
        lengths = [1, 2, 4] if panel_bytes <= 256 * ROW_BYTES else [1]
        if config.unpack and config.tile_n <= 32:
            lengths = [4, 8]
        elif config.unpack and self.plan(config).promotes:
            # Every such kernel then promotes alike, so that a row need not depend on M.
            lengths = [2, 4]
        elif self.plan(config).staged.is_sparse:
            # Likewise. A narrow tile would wait for the short rows of a single panel.
            lengths = [2] if self.plan(config).promotes or _is_narrow(config) else [1, 2]
        elif _is_narrow(config) and (config.loader == "copy" or self.plan(config).promotes):
            lengths = lengths[1:]  # a fence, or a wait for the sums, would follow every few wgmmas
        for panels in lengths:
            in_flight = _MAX_PANELS * (4 if config.unpack else 1)
            most = min(in_flight, self.target.shared_bytes // panel_bytes) // panels
            counts = range(most, 3 if panels == 1 else 2, -1)
            deep = (replace(config, tile_k=panels * config.tile_k, stages=n) for n in counts)
            fitting = next((each for each in deep if self.plan(each).fits), None)
            if fitting:
                yield fitting

    def objection(self, config: KernelConfig) -> str | None:
        return next(self._objections(self.plan(config)), None)

    def _objections(self, plan: HopperPlan) -> Iterator[str]:
        config, problem = plan.config, plan.problem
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
            yield from _objections_to_converting(plan)
        elif config.producers > 1:
            yield "only an operand that is converted has use for more producers"
        elif config.loader == "copy" and plan.panel_bytes > 256 * ROW_BYTES:
            yield "the copy loader takes tiles of at most 256 rows and columns together"
        if problem.sum_type == "i32" and config.tile_n > 24 and config.tile_n % 16:
            yield "beyond 24 columns, integers are multiplied 16 at a time"

        if config.writer == "tma":
            if any(problem.is_grouped(each.axes[-1]) for each in problem.results):
                yield "TMA cannot keep to a group's part of a column-major result"
            by_rows = [each for each in problem.results if each.indexing == MN]
            if any(plan.tiling.tile_n * each.element_bytes % _TMA_ALIGNMENT for each in by_rows):
                yield f"TMA stores only rows of whole {_TMA_ALIGNMENT}-byte units"

        held = sum(ceil_div(plan.vector_length(each), WARPGROUP) for each in problem.inputs)
        held += sum(not each.indexing for each in problem.inputs)
        held += plan.unpacking_registers + _CURSOR_REGISTERS * bool(problem.grouping)
        if plan.scale_interval < plan.panel_k and "n" in plan.scale_runs:
            # Short intervals leave no time to read the columns' scales one by one.
            held += plan.scale_runs["n"].count // 4
        needed = (
            plan.accumulator_registers + held + _BOOKKEEPING_REGISTERS + 6 * bool(plan.scale_runs)
        )
        if needed > plan.consumer_registers:
            yield f"it needs about {needed} registers a thread, and has {plan.consumer_registers}"
        if not plan.fits:
            yield f"it needs {plan.shared_bytes} bytes of shared memory"
