"""A Hopper kernel's resources, worked out once for both the planner and the kernel builder."""

import math
from dataclasses import dataclass
from functools import cached_property

from compiler_plugin.planning.blocks import Blocks
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.hopper_scales import ScaleRingPlan
from compiler_plugin.planning.hopper_stores import StorePlan
from compiler_plugin.planning.range_checks import RangeChecks
from compiler_plugin.planning.staging import Staged, stage
from compiler_plugin.planning.tma import (
    BARRIER_BYTES,
    ROW_BYTES,
    SWIZZLE_ALIGNMENT,
    TENSOR_MAP_BYTES,
)
from compiler_plugin.rounding import round_up
from compiler_plugin.spec.problems import Problem
from compiler_plugin.spec.tensors import TensorSpec, block_along
from compiler_plugin.targets import Gpu
from compiler_plugin.targets.instructions import Instruction

WARP = 32
WARPGROUP = 128
#: How many tiles the dynamic scheduler hands out ahead of the one being multiplied.
TICKETS = 2
#: The most products in a sum between two promotions. A sparse operand's zeros do not count.
_LONGEST_INTERVAL = 128
#: The registers that a consumer keeps besides its sums, and a converting producer besides its
#: blocks.
_BESIDE_CONVERTERS, _CONVERTER_BOOKKEEPING = 40, 28
#: The most instructions in a team's turn. Turns twice this long ran far slower, for no more work.
_LONGEST_TURN = 1500


@dataclass(frozen=True)
class HopperPlan:
    """The layout and resources of one Hopper kernel. `problem` is as it sees it, after any swap."""

    problem: Problem
    config: KernelConfig
    target: Gpu

    @cached_property
    def tiling(self) -> KernelConfig:
        return self.config.of_results(self.problem.weights)

    @cached_property
    def staged(self) -> Staged:
        return stage(self.problem, self.target, self.config.ragged, self.config.unpack)

    @cached_property
    def checks(self) -> RangeChecks:
        return RangeChecks.of(self.problem, self.staged, self.config.swap)

    @cached_property
    def instruction(self) -> Instruction:
        lhs, rhs = (staging.element for staging in self.staged.operands.values())
        return self.target.instructions_for(lhs, rhs, is_sparse=self.staged.is_sparse)[0]

    @property
    def is_packed(self) -> bool:
        """Whether stages hold the left operand as it is stored, after the right one's panels."""
        return self.config.unpack or self.staged.is_sparse

    @property
    def promotes(self) -> bool:
        """Whether partial sums leave the tensor cores during the main loop."""
        return bool(self.staged.scale_axes) or (
            self.problem.precise and self.instruction.narrow_sum
        )

    @property
    def takes_turns(self) -> bool:
        return self.config.schedule == "pingpong"

    @property
    def consumers(self) -> int:
        """The number of warpgroups that multiply."""
        return 2 if self.takes_turns else self.config.groups_m

    @property
    def warpgroup_rows(self) -> int:
        return self.config.tile_m // self.config.groups_m

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.consumers + self.config.producers)

    @property
    def registers_at_launch(self) -> int:
        return 65536 // self.threads // 8 * 8

    @cached_property
    def producer_registers(self) -> int:
        if self.staged.converted:
            # They get what the consumers can spare. A lone consumer does not trade with them.
            wanted = round_up(self.accumulator_registers + _BESIDE_CONVERTERS, 8)
            lacking = max(0, wanted - self.registers_at_launch)
            taken = lacking * self.consumers if self.consumers > 1 else 0
            return self.registers_at_launch - round_up(taken // self.config.producers, 8)
        if self.config.loader == "copy" or self.scales.converts:
            return 56
        is_busy = self.scales.runs or self.problem.grouping
        return 40 if is_busy and self.consumers < 3 else 24

    @property
    def consumer_registers(self) -> int:
        spare = (self.registers_at_launch - self.producer_registers) * self.config.producers
        return min(255, (self.registers_at_launch + spare // self.consumers) // 8 * 8)

    def blocks(self, threads: int) -> dict[str, Blocks]:
        """How a team of so many threads would take a stage of each converted operand."""
        rows = {"m": self.config.tile_m, "n": self.tiling.tile_n}
        converted = self.staged.converted.items()
        return {
            axis: Blocks(staging, rows[axis], self.config.tile_k, threads, self.problem.parts(axis))
            for axis, staging in converted
        }

    @cached_property
    def teams(self) -> int:
        """The number of teams in which converting producers take turns: as many as registers allow.

        While one team converts, the others' reads are in flight. It is 0 if not even one fits.
        """

        def fits(teams: int) -> bool:
            blocks = self.blocks(self.config.producers * WARPGROUP // teams).values()
            held = sum(operand.registers + operand.temporaries for operand in blocks)
            is_short = (
                teams == 1 or sum(operand.instructions for operand in blocks) <= _LONGEST_TURN
            )
            return is_short and held + _CONVERTER_BOOKKEEPING <= self.producer_registers

        most = min(self.config.stages, self.config.producers * WARPGROUP // WARP)
        return next((teams for teams in (8, 4, 2, 1) if teams <= most and fits(teams)), 0)

    @property
    def consumers_fence(self) -> bool:
        """Whether `cp.async` writes some of a stage, after which its issuer cannot fence."""
        return self.config.loader == "copy" and len(self.staged.converted) < 2

    @property
    def team_threads(self) -> int:
        return self.config.producers * WARPGROUP // self.teams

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
    def slabs(self) -> int:
        """How many instructions high a warpgroup's rows are."""
        return self.warpgroup_rows // self.instruction.m

    @property
    def strips(self) -> int:
        """How many instructions wide a tile is. The widest pair has room to promote only a half."""
        is_widest_pair = self.problem.weights == 2 and self.config.tile_n == 256
        return 2 if is_widest_pair and self.promotes and self.slabs == 1 else 1

    @property
    def overlaps_intervals(self) -> bool:
        """Whether a stage's intervals are in flight together, each in registers of its own."""
        per_interval = self.config.tile_n // 2 + self._unpacked_registers(self.scales.interval)
        return (
            self.slabs == 1
            and self.scales.intervals * per_interval + self.config.tile_n // 2 <= 192
        )

    def _unpacked_registers(self, depth: int) -> int:
        """The registers that one slab of the unpacked left operand takes, over `depth` of K."""
        return 4 * depth // self.instruction.k if self.config.unpack else 0

    @property
    def unpacking_registers(self) -> int:
        """The registers for widened rows in flight, and for two stages' scales and zero points.

        A sparse operand needs them for a stage's metadata.
        """
        if self.staged.is_sparse:
            return self.slabs * self.config.tile_k // self.instruction.k
        if not self.config.unpack:
            return 0
        tile_k, staging = self.config.tile_k, self.staged.operands["m"]
        depth = tile_k * self.slabs
        if self.promotes and not self.overlaps_intervals:
            depth = self.scales.interval
        blocks = [block_along(part.indexing, "k") for part in (staging.scale, staging.zero) if part]
        codes = sum(2 * self.slabs * tile_k // math.gcd(tile_k, block or 0) for block in blocks)
        return self._unpacked_registers(depth) + 2 * codes

    @property
    def accumulator_registers(self) -> int:
        partials = (self.scales.intervals if self.overlaps_intervals else 1) if self.promotes else 0
        return (self.slabs * self.strips + partials) * self.config.tile_n // self.strips // 2

    @property
    def panel_k(self) -> int:
        """The K of a panel. A stage is a few panels: tiles of both operands, `ROW_BYTES` deep."""
        return ROW_BYTES // self.staged.problem.lhs.element_bytes

    @property
    def panels(self) -> int:
        return self.config.tile_k // self.panel_k

    @property
    def lhs_panel_bytes(self) -> int:
        """The bytes that each row of the left operand has in one panel."""
        return self.panel_k * self.problem.lhs.operand_bits // 8 if self.is_packed else ROW_BYTES

    @property
    def panel_bytes(self) -> int:
        return self.config.tile_m * self.lhs_panel_bytes + self.config.tile_n * ROW_BYTES

    @property
    def packed_k(self) -> int:
        """The K of one of the left operand's tiles, where that operand `is_packed`."""
        lhs = self.problem.lhs
        return min(self.config.tile_k, ROW_BYTES * 8 * lhs.indexing[-1].block // lhs.bits)

    @property
    def stage_bytes(self) -> int:
        return self.panels * self.panel_bytes

    @cached_property
    def scales(self) -> ScaleRingPlan:
        most = _LONGEST_INTERVAL * (1 + self.staged.is_sparse)
        longest = min(self.config.tile_k, most) if self.is_packed else self.panel_k
        problem, atom = self.staged.problem, self.instruction.accumulator.shape
        return ScaleRingPlan(problem, self.config, atom, problem.scale_interval(longest))

    def vector_length(self, spec: TensorSpec) -> int:
        """How many values of an epilogue input a warpgroup keeps in shared memory, if any."""
        lengths: dict[tuple[str, ...], int] = {
            ("m",): self.warpgroup_rows,
            ("n",): self.tiling.tile_n,
        }
        return lengths.get(spec.axes, 0)

    @cached_property
    def vector_bytes(self) -> int:
        """The bytes of shared memory that one warpgroup needs for the epilogue's input vectors."""
        return sum(
            round_up(self.vector_length(s) * s.element_bytes, 16) for s in self.problem.inputs
        )

    @cached_property
    def stores(self) -> StorePlan:
        results, is_sparse = self.problem.results, self.staged.is_sparse
        return StorePlan(results, self.tiling.tile_n, self.slabs, is_sparse)

    @cached_property
    def _fixed_regions(self) -> dict[str, int]:
        config = self.config
        maps = (1 + self.staged.is_sparse + self.problem.weights) * (config.loader == "tma")
        maps += len(self.problem.results) * (config.writer == "tma")
        return {
            "tensor_maps": maps * TENSOR_MAP_BYTES,
            "partial_sums": (config.split_k - 1) * config.tile_m * config.tile_n * 4,
            "vectors": self.consumers * self.vector_bytes,
            "scales": self.scales.slots * self.scales.slot_bytes,
            "stage_barriers": 2 * config.stages * BARRIER_BYTES,
            "turn_barriers": 2 * BARRIER_BYTES,
            "sums_barrier": BARRIER_BYTES,
            "maps_barrier": BARRIER_BYTES,
            "ticket_barriers": 2 * TICKETS * BARRIER_BYTES,
            "tickets": TICKETS * 4,
        }

    @property
    def _buffer_set_bytes(self) -> int:
        """The size of one store buffer for each of the consumers' warps."""
        return self.consumers * 4 * self.stores.buffer_bytes

    @cached_property
    def store_buffers(self) -> int:
        """The store buffers of each warp: as many as are of use and fit, and one at least."""
        if self.config.writer != "tma":
            return 0
        taken = self.config.stages * self.stage_bytes + sum(self._fixed_regions.values())
        spare = self.target.shared_bytes - SWIZZLE_ALIGNMENT - taken
        return max(1, min(self.stores.pieces, spare // self._buffer_set_bytes))

    @cached_property
    def shared_regions(self) -> dict[str, int]:
        """The bytes of each region of shared memory, in order.

        Each keeps the next one's alignment.
        """
        return {
            "stages": self.config.stages * self.stage_bytes,
            "stores": self.store_buffers and self.store_buffers * self._buffer_set_bytes,
            **self._fixed_regions,
        }

    def shared_offset(self, region: str) -> int:
        sizes = list(self.shared_regions.values())
        return sum(sizes[: list(self.shared_regions).index(region)])

    @property
    def shared_bytes(self) -> int:
        """The kernel's shared memory.

        With tensor maps it is over half of an SM's, so that the SM's own slot is free.
        """
        floor = self.target.shared_bytes // 2 if self.shared_regions["tensor_maps"] else 0
        return max(floor, sum(self.shared_regions.values()))

    @property
    def fits(self) -> bool:
        return self.shared_bytes + SWIZZLE_ALIGNMENT <= self.target.shared_bytes
