"""Which wgmma kernels are worth scoring. A family is one way to give wgmma its left operand."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from compiler_plugin.planning import hopper_cost
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.families import Family, is_narrow, useful_widths
from compiler_plugin.planning.plan import GemmPlan
from compiler_plugin.planning.planner import Planner
from compiler_plugin.planning.staging import stage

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
