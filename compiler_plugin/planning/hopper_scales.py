"""The layout of the ring in shared memory through which a Hopper kernel gets its block scales."""

import math
from dataclasses import dataclass
from functools import cached_property

from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.rounding import round_up
from compiler_plugin.spec.problems import Problem
from compiler_plugin.spec.tensors import TensorSpec, block_along
from compiler_plugin.targets.layouts import Offset

#: The number of f32 scales in a 32-byte sector, which is the least that memory delivers.
_SECTOR_SCALES = 8


@dataclass(frozen=True)
class ScaleRun:
    """One operand's scales for a tile: `count` values, each for `span` rows or columns."""

    offset: int
    count: int
    span: int


@dataclass(frozen=True)
class ScaleRingPlan:
    """A slot of the ring holds both operands' scales, as f32, for one interval of K."""

    #: The problem as the main loop sees it, with only the scales that are applied to partial sums.
    problem: Problem
    config: KernelConfig
    #: The rows and columns of the accumulator's atom.
    atom: Offset
    #: The K between two promotions, over which no scale changes.
    interval: int

    @property
    def intervals(self) -> int:
        """The number of times that sums are promoted in one stage."""
        return self.config.tile_k // self.interval

    def batch(self, scale: TensorSpec) -> int:
        """The intervals whose scales are fetched at once: whole sectors, if scales run along K."""
        return max(_SECTOR_SCALES if scale.axes[-1] == "k" else 1, self.intervals)

    @property
    def warps(self) -> int:
        """The number of warps that copy scales beside TMA. One would fall behind on a batch."""
        return 2 if self.runs else 0

    @property
    def converts(self) -> bool:
        """Whether any scale is not stored as f32, and so must pass through registers."""
        return any(scale.element != "f32" for scale in self.problem.scales)

    @cached_property
    def runs(self) -> dict[str, ScaleRun]:
        """Where each axis's scales lie in a slot, in floats."""
        runs, offset = {}, 0
        for axis, scale, extent, atom in (
            ("m", self.problem.lhs_scale, self.config.tile_m, self.atom[0]),
            ("n", self.problem.rhs_scale, self.config.tile_n, self.atom[1]),
        ):
            if scale:
                block = block_along(scale.indexing, axis) or 0
                span = math.gcd(extent // self.problem.parts(axis), block)
                span = span if span % atom == 0 else 1
                runs[axis] = ScaleRun(offset, extent // span, span)
                offset += round_up(extent // span, 4)
        return runs

    @property
    def slot_bytes(self) -> int:
        """The size of a slot, padded so that the slots of a batch start in different banks."""
        floats = max((run.offset + run.count for run in self.runs.values()), default=0)
        return 4 * (round_up(floats, 8) + 4) if floats else 0

    @property
    def slots(self) -> int:
        """The number of slots: enough for every stage, and for a batch that runs ahead."""
        batch = max(map(self.batch, self.problem.scales), default=0)
        # A power of two, since a division would delay each promotion.
        return 1 << ((self.config.stages - 1) * self.intervals + batch - 1).bit_length()
