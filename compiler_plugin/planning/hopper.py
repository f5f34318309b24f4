"""Which wgmma kernels are worth scoring. A family is one way to give wgmma its left operand."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar

from compiler_plugin.planning import hopper_cost
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.plan import GemmPlan
from compiler_plugin.planning.planner import Planner
from compiler_plugin.planning.staging import stage
from compiler_plugin.planning.tma import ROW_BYTES, TMA_ALIGNMENT
from compiler_plugin.spec.problems import Problem

_WIDTHS = (8, 16, 24, 32, 40, 48, 56, *range(64, 257, 16))
#: The most registers for sums. More would fit, but were measured to run a tenth slower.
_MOST_SUMS = 192


class HopperPlanner(Planner):
    def candidates(self) -> Iterator[KernelConfig]:
        for ragged in self.raggedness:
            yield from _family_for(self, ragged).candidates()

    def microseconds(self, config: KernelConfig, m: int, n: int, k: int, g: int = 1) -> float:
        plan, n = self.plan(config), n * self.problem.weights
        m, n = (n, m) if config.swap else (m, n)
        return hopper_cost.microseconds(plan, m, n, k, g=g)


@dataclass(frozen=True)
class Family(ABC):
    #: The most panels in flight. More would only delay the first.
    most_panels: ClassVar[int] = 16

    planner: Planner
    ragged: bool = False

    @abstractmethod
    def shapes(self) -> Iterator[KernelConfig]:
        """The family's tiles, and how warpgroups share them.

        There are none if it does not apply.
        """

    def stage_lengths(self, plan: GemmPlan) -> Sequence[int]:
        """The lengths of stage worth scoring, in panels.

        Only short steps gain from being joined.
        """
        lengths = (1, 2, 4) if plan.stage.panel_bytes <= 256 * ROW_BYTES else (1,)
        waits = plan.config.loader == "copy" or plan.mma.promotes
        # A fence, or a wait for the sums, would follow every few wgmmas.
        return lengths[1:] if waits and is_narrow(plan.config) else lengths

    def schedules(self, base: KernelConfig) -> Iterator[KernelConfig]:
        """`base` with each way to share out the tiles that may suit it."""
        yield base
        if base.unpack or (is_narrow(base) and base.groups_m == 1):
            yield from (replace(base, split_k=split) for split in (2, 4))
        if base.loader == "tma" and base.tile_m * base.tile_n >= 128 * 48:
            yield from (replace(base, cluster_m=2), replace(base, cluster_n=2))
        if base.loader == "tma" and not is_narrow(base):
            yield from (replace(base, scheduler="dynamic"), replace(base, scheduler="streamk"))

    def candidates(self) -> Iterator[KernelConfig]:
        has_rows = _has_rows(self.planner.problem)
        for shape in self.shapes():
            writers = ["tma", "direct"] if is_narrow(shape) or not has_rows else ["tma"]
            for loading, writer in product(self._loaders(shape), writers):
                for scheduled in self.schedules(replace(loading, writer=writer)):
                    yield from self._depths(scheduled)

    def _orientations(self) -> Iterator[tuple[bool, Problem]]:
        problem = self.planner.problem
        return zip((False, True), (problem, problem.transposed()), strict=True)

    def _shape(self, tile_m: int, tile_n: int, swap: bool) -> KernelConfig:
        problem, target = self.planner.problem, self.planner.target
        panel_k = 8 * ROW_BYTES // stage(problem, target).problem.lhs.bits
        # The tiles in flight together should cover about a square of the result.
        band = 1 << int(math.log2(max(1, target.processors * tile_n / tile_m)) / 2 + 0.25)
        groups = 2 if tile_m == 256 else tile_m // 64
        return KernelConfig(
            tile_m, tile_n, panel_k, 2, groups, swap=swap, band=band, ragged=self.ragged
        )

    def _loaders(self, shape: KernelConfig) -> Iterator[KernelConfig]:
        converted = len(self.planner.plan(shape).staged.converted)
        for producers in (1, 2) if converted else (1,):
            if converted < 2:
                yield replace(shape, loader="tma", producers=producers)
            if converted == 2 or (is_narrow(shape) and shape.schedule == "cooperative"):
                yield replace(shape, loader="copy", producers=producers)

    def _depths(self, config: KernelConfig) -> Iterator[KernelConfig]:
        """`config` with each length of stage, and as many stages as fit."""
        plan = self.planner.plan(config)
        most = min(self.most_panels, plan.target.shared_bytes // plan.stage.panel_bytes)
        for panels in self.stage_lengths(plan):
            counts = range(most // panels, 3 if panels == 1 else 2, -1)
            deep = (replace(config, tile_k=panels * config.tile_k, stages=n) for n in counts)
            if fitting := next((choice for choice in deep if self.planner.plan(choice).fits), None):
                yield fitting


class Dense(Family):
    """Both operands are read from shared memory, converted on their way there if they must be."""

    def shapes(self) -> Iterator[KernelConfig]:
        for (swap, problem), tile_m in product(self._orientations(), (64, 128, 192, 256)):
            if problem.m is not None and tile_m > 64 and tile_m >= 2 * problem.m:
                continue
            for tile_n in useful_widths(problem, _WIDTHS):
                if tile_m > 128 and tile_n < 48:
                    continue
                config = self._shape(tile_m, tile_n, swap)
                plan = self.planner.plan(config)
                # Strips gain nothing over slabs but room for a block of 128 columns.
                is_useful = plan.mma.strips == 1 or any(problem.maxima)
                if is_useful and plan.mma.accumulator_registers <= _MOST_SUMS:
                    yield config
                # A warpgroup of two slabs holds both halves of a head of 128.
                if tile_m == 128 and problem.halved and is_narrow(config):
                    yield replace(config, groups_m=1)
                # A warpgroup that has the tensor cores to itself leaves them idle to promote.
                if tile_m == 128 and tile_n >= 96 and not plan.mma.promotes:
                    yield replace(config, groups_m=1, schedule="pingpong")


class Unpacking(Family):
    """A narrow operand gives the tile's rows, and is widened in the consumers' registers."""

    most_panels = 64

    def shapes(self) -> Iterator[KernelConfig]:
        for swap, problem in self._orientations():
            needs_columns = problem.weights > 1 or any(problem.maxima)
            if stage(problem, self.planner.target).can_unpack and not needs_columns:
                for tile in product((64, 128, 256), useful_widths(problem, _WIDTHS)):
                    yield replace(self._shape(*tile, swap), unpack=True)

    def stage_lengths(self, plan: GemmPlan) -> Sequence[int]:
        if plan.config.tile_n <= 32:
            return 4, 8
        # Every such kernel then promotes alike, so that a row need not depend on M.
        return (2, 4) if plan.mma.promotes else super().stage_lengths(plan)


class Sparse(Family):
    """A 2:4 sparse operand gives the tile's rows, and the instruction skips its zeros."""

    def shapes(self) -> Iterator[KernelConfig]:
        for swap, problem in self._orientations():
            if stage(problem, self.planner.target).is_sparse:
                # Shared memory bounds it, so it gains from the widest tile that registers hold.
                for tile in product((64, 128, 256), useful_widths(problem, (*_WIDTHS, 200))):
                    yield self._shape(*tile, swap)

    def stage_lengths(self, plan: GemmPlan) -> Sequence[int]:
        """The lengths of stage worth scoring.

        They all promote at the same intervals, but a narrow tile would wait for the short rows of a
        single panel.
        """
        return (2,) if plan.mma.promotes or is_narrow(plan.config) else (1, 2)


def _family_for(planner: Planner, ragged: bool) -> Family:
    """The fastest family that applies. Only a converting loader takes ragged rows."""
    faster = () if ragged else (Sparse(planner), Unpacking(planner))
    return next((family for family in faster if any(family.shapes())), Dense(planner, ragged))


def useful_widths(problem: Problem, widths: Sequence[int]) -> list[int]:
    return [w for w in widths if problem.n is None or w < (problem.n + 16) * problem.weights]


def is_narrow(config: KernelConfig) -> bool:
    return config.tile_m * config.tile_n <= 128 * 64


def _has_rows(problem: Problem) -> bool:
    """Whether TMA is certain to be able to store the results."""
    return all(
        problem.has_whole_tiles(result.axes[-1], TMA_ALIGNMENT // result.element_bytes)
        for result in problem.results
    )
