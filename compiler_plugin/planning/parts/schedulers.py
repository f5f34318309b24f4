"""How a GEMM's tiles, and the ranges of their K, are dealt to workgroups."""

import math
from collections.abc import Iterator
from functools import cached_property

from compiler_plugin.planning.parts.part import Part, Region
from compiler_plugin.planning.tma import BARRIER_BYTES
from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.formats import CHUNK_BYTES
from compiler_plugin.spec.tensors import block_along

SUM_BYTES = 4
MOST_SPLITS = 32
#: The most workgroups that stream-K gives one tile to. One workgroup then adds all their sums, and
#: reading each takes it as long as several steps do.
MOST_SHARES = 4
#: How many tiles the dynamic scheduler hands out ahead of the one being multiplied.
TICKETS = 2
_LARGEST_CLUSTER = 8
#: The registers that keep track of the group that a tile is in, from one tile to the next.
_CURSOR_REGISTERS = 4
#: Up to this many groups, walking all their bounds takes less time than indexing them.
_FEW_GROUPS = 16


class SchedulerPlan(Part):
    @property
    def fields(self) -> tuple[str, ...]:
        return "scheduler", "band"

    @property
    def is_persistent(self) -> bool:
        """Whether a workgroup takes tile after tile. A producer then starts on the next early."""
        has_producer = self.plan.is_specialised and self.config.split_k == 1
        return has_producer or self.config.scheduler != "static"

    @property
    def divides_k(self) -> bool:
        """Whether a workgroup's range of K may begin or end inside the operands."""
        return self.config.split_k > 1 or self.config.scheduler == "streamk"

    @property
    def indexes_groups(self) -> bool:
        """Whether each lane keeps the first tile and row of a share of the groups."""
        return bool(self.problem.grouping) and (self.problem.g or math.inf) > _FEW_GROUPS

    @cached_property
    def overlapping_axes(self) -> str:
        """The axes along which the last tile moves back to the edge, as TMA is slow beyond it.

        Some results are then stored twice, so both must be alike, and must not replace an input.
        """
        problem = self.problem
        if self.config.loader != "tma" or self.config.scheduler == "streamk":
            return ""
        if any(len(spec.indexing) == 2 for spec in problem.inputs):
            return ""
        tensors = (*problem.scales, *problem.zeros, *problem.results)
        blocked = {dim.axis for spec in tensors for dim in spec.indexing if dim.block > 1}
        blocked |= {a for a in "mn" for block in problem.maxima if block_along(block, a) != 1}
        blocked |= set(filter(problem.is_grouped, "mn"))
        operands = {"m": problem.lhs, "n": problem.rhs}
        return "".join(a for a in "mn" if a not in blocked and operands[a].axes == (a, "k"))

    @property
    def registers(self) -> int:
        if self.config.scheduler == "streamk" and self.plan.mma.has_issuer:
            return self.config.tile_n // 4  # for the shares' sums that are in flight together
        return (_CURSOR_REGISTERS + 2 * self.indexes_groups) * bool(
            self.problem.grouping and self.is_persistent
        )

    def regions(self) -> Iterator[Region]:
        if self.config.scheduler == "dynamic":
            yield Region("ticket_barriers", 2 * TICKETS * BARRIER_BYTES, BARRIER_BYTES)
            yield Region("tickets", TICKETS * 4, 4)

    def broken_rules(self) -> Iterator[str]:
        config = self.config
        if self.problem.grouping and (config.scheduler != "static" or config.split_k > 1):
            yield "groups of rows are scheduled statically, each tile with all of K"
        if config.scheduler != "static" and max(self.plan.cluster, config.split_k) > 1:
            yield "only the static scheduler works in clusters, or with split_k"
        if config.scheduler == "dynamic" and config.loader != "tma":
            yield "the dynamic scheduler needs a warp that only the TMA loader leaves free"
        has_tile_each = self.plan.is_specialised and self.plan.specialised.takes_turns
        if config.scheduler == "streamk" and has_tile_each:
            yield "stream-K needs cooperative warpgroups"


class SplitPlan(Part):
    """Split-K through a workspace: a second dispatch adds the splits, and applies the epilogue."""

    @property
    def fields(self) -> tuple[str, ...]:
        return ("split_k",)

    @property
    def cluster(self) -> int:
        """How many workgroups of one cluster share a tile's K."""
        return 1

    @property
    def uses_workspace(self) -> bool:
        return self.config.split_k > self.cluster

    @property
    def partial_sums(self) -> int:
        """How many sums the splits of one tile have between them."""
        return self.config.split_k * self.config.tile_m * self.config.tile_n

    @property
    def received_bytes(self) -> int:
        """The bytes of sums that a cluster's first workgroup gets from the others."""
        return (self.cluster - 1) * self.config.tile_m * self.config.tile_n * SUM_BYTES

    def broken_rules(self) -> Iterator[str]:
        problem, config = self.problem, self.config
        if config.split_k > MOST_SPLITS:
            yield f"K is split at most {MOST_SPLITS} ways"
        if config.split_k > max(1, ceil_div(problem.k or 0, config.tile_k)):
            yield "split_k needs a static K with a stage for each split"
        if config.split_k > 1 and problem.maxima:
            yield "split_k cannot be used with an epilogue that takes maxima"


class ClusterSplitPlan(SplitPlan):
    """Split-K within a cluster, whose first workgroup's shared memory gets the others' sums."""

    @property
    def cluster(self) -> int:
        return self.config.split_k

    def regions(self) -> Iterator[Region]:
        yield Region("partial_sums", self.received_bytes, CHUNK_BYTES)
        yield Region("sums_barrier", BARRIER_BYTES, BARRIER_BYTES)

    def broken_rules(self) -> Iterator[str]:
        config, size = self.config, self.plan.cluster
        if size > min(_LARGEST_CLUSTER, max(config.cluster_m, config.cluster_n, config.split_k)):
            yield f"a cluster has at most {_LARGEST_CLUSTER} workgroups, along one of M, N and K"
