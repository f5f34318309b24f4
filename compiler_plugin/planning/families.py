"""Lists the kernels that are worth scoring on Hopper and on Blackwell, a family at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar

from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.plan import GemmPlan
from compiler_plugin.planning.planner import Planner
from compiler_plugin.planning.staging import stage
from compiler_plugin.planning.tma import ROW_BYTES, TMA_ALIGNMENT
from compiler_plugin.spec.problems import Problem


@dataclass(frozen=True)
class Family(ABC):
    """The kernels that give the matrix instruction its left operand in one way."""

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
