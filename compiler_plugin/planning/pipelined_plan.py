"""A pipelined kernel's resources, worked out once for both the planner and the kernel builder."""

import math
from dataclasses import dataclass
from functools import cached_property

from compiler_plugin.planning.blocks import Blocks
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.range_checks import RangeChecks
from compiler_plugin.planning.scale_words import ScaleWords
from compiler_plugin.planning.staging import SPARSE_CHUNK, Staged, stage
from compiler_plugin.planning.tma import BARRIER_BYTES, SWIZZLE_ALIGNMENT, TENSOR_MAP_BYTES
from compiler_plugin.rounding import ceil_div, round_up
from compiler_plugin.spec.formats import CHUNK_BYTES, ELEMENT_BITS
from compiler_plugin.spec.problems import Problem
from compiler_plugin.spec.tensors import block_along
from compiler_plugin.targets import Gpu
from compiler_plugin.targets.instructions import Instruction

#: Partial sums are promoted at least once in this many bytes of K.
_LONGEST_INTERVAL = 128
LARGEST_TILE = 256
#: The rows of a tile must fit in the 2 GiB of an AMD buffer resource.
LONGEST_BUFFER_ROW = (1 << 31) // LARGEST_TILE
#: A processor has four of these, each with its own matrix unit and 512 registers for each lane.
SIMDS = 4
_SIMD_REGISTERS, _NAMED_REGISTERS = 512, 256
#: The registers for addresses, indices and the compiler's own temporaries.
_BOOKKEEPING_REGISTERS = 24


@dataclass(frozen=True)
class PipelinedPlan:
    """The layout and resources of one pipelined kernel, for `problem` after any swap."""

    problem: Problem
    config: KernelConfig
    target: Gpu

    def extent(self, axis: str) -> int:
        return self.config.tile_m if axis == "m" else self.config.tile_n

    def wave_extent(self, axis: str) -> int:
        return self.extent(axis) // (self.config.groups_m if axis == "m" else self.config.groups_n)

    def share(self, axis: str) -> int:
        """Each operand's part of the tile's extent, which is also the extent of the results."""
        return self.extent(axis) // self.problem.parts(axis)

    def wave_share(self, axis: str) -> int:
        return self.wave_extent(axis) // self.problem.parts(axis)

    def has_whole_tiles(self, axis: str) -> bool:
        return self.problem.has_whole_tiles(axis, self.share(axis))

    @property
    def has_whole_steps(self) -> bool:
        """Whether K is known to fill one stage at least, and no stage in part."""
        k = self.problem.k
        return k is not None and k > 0 and k % self.config.tile_k == 0

    @cached_property
    def tiling(self) -> KernelConfig:
        return self.config.of_results(self.problem.weights)

    @cached_property
    def staged(self) -> Staged:
        return stage(self.problem, self.target, self.config.ragged)

    @cached_property
    def checks(self) -> RangeChecks:
        return RangeChecks.of(self.problem, self.staged, self.config.swap)

    @property
    def elements(self) -> dict[str, str]:
        """Each operand's type in shared memory, by the axis that its rows lie along."""
        return {axis: staging.element for axis, staging in self.staged.operands.items()}

    @property
    def element_bits(self) -> int:
        """The bits of the wider operand. Only an instruction with block scales takes two widths."""
        return max(self.staged.problem.lhs.bits, self.staged.problem.rhs.bits)

    @cached_property
    def scale_words(self) -> dict[str, ScaleWords]:
        """How the scales are cut into words, for each operand that the instruction scales."""
        scale, problem = self.staged.block_scale, self.problem
        return {
            axis: ScaleWords(
                stored,
                problem.k,
                self.share(axis),
                self.config.tile_k,
                scale.block,
                problem.parts(axis),
            )
            for axis, stored in (("m", problem.lhs_scale), ("n", problem.rhs_scale))
            if scale and stored
        }

    @cached_property
    def blocks(self) -> dict[str, Blocks]:
        """How threads divide each operand that passes through registers. On some chips, all do."""
        staged, threads = self.staged, 1 << self.threads.bit_length() - 1
        operands = staged.operands if self.target.copies == "buffer" else staged.converted
        return {
            axis: Blocks(
                staging, self.share(axis), self.config.tile_k, threads, self.problem.parts(axis)
            )
            for axis, staging in operands.items()
        }

    @cached_property
    def _instructions(self) -> tuple[Instruction, ...]:
        return self.target.instructions_for(
            self.elements["m"], self.elements["n"], self.staged.block_scale, self.staged.is_sparse
        )

    @cached_property
    def promotes(self) -> bool:
        """Whether partial sums leave the matrix units during the main loop."""
        is_narrow = self._instructions[0].narrow_sum
        return bool(self.staged.problem.scales) or (self.problem.precise and is_narrow)

    @cached_property
    def interval(self) -> int:
        """How much of K one tile contraction takes."""
        if not self.promotes:
            return self.config.tile_k
        longest = _LONGEST_INTERVAL * 8 // self.element_bits
        return self.staged.problem.scale_interval(math.gcd(longest, self.config.tile_k))

    @cached_property
    def suitable_instructions(self) -> list[Instruction]:
        """The instructions that divide the interval, best first, for a wave's tile of any size."""

        def reads_half_chunks(instruction: Instruction) -> bool:
            """Whether a lane reads half chunks of a longer row, which conflict in the banks."""
            per_lane = (
                self.interval * self.element_bits // 8 * instruction.m // self.target.wave_size
            )
            return per_lane < CHUNK_BYTES and self.interval < self.config.tile_k

        if self.staged.is_sparse and self.config.tile_k % SPARSE_CHUNK:
            return []
        dividing = [option for option in self._instructions if self.interval % option.k == 0]
        return sorted(dividing, key=reads_half_chunks)

    @cached_property
    def fitting_instructions(self) -> list[Instruction]:
        return [
            option
            for option in self.suitable_instructions
            if self.config.tile_m % (option.m * self.config.groups_m) == 0
            and self.share("n") % (option.n * self.config.groups_n) == 0
        ]

    @property
    def instruction(self) -> Instruction:
        return self.fitting_instructions[0]

    def scale_span(self, axis: str) -> int:
        """How many of a wave's rows or columns share a scale: whole atoms, or else 1."""
        scale = self.problem.lhs_scale if axis == "m" else self.problem.rhs_scale
        assert scale is not None
        span = math.gcd(self.wave_share(axis), block_along(scale.indexing, axis) or 0)
        return span if span % self.instruction.accumulator.shape["mn".index(axis)] == 0 else 1

    @cached_property
    def scale_loads(self) -> int:
        """How many scales a thread reads for each interval."""
        layout, count = self.instruction.accumulator, 0
        for dimension, scale in enumerate((self.problem.lhs_scale, self.problem.rhs_scale)):
            if scale and (axis := "mn"[dimension]) in self.staged.scale_axes:
                per_atom = len({offset[dimension] for offset in layout.registers})
                atoms = self.wave_extent(axis) // layout.shape[dimension]
                span = self.scale_span(axis)
                count += atoms * per_atom if span == 1 else self.wave_extent(axis) // span
        return count

    @property
    def threads(self) -> int:
        """The number of threads that multiply."""
        return self.config.groups * self.target.wave_size

    @property
    def uses_tma(self) -> bool:
        return self.config.loader == "tma"

    @property
    def waves(self) -> int:
        """All of a workgroup's waves. With TMA, the last is the producer."""
        return self.config.groups + self.uses_tma

    @property
    def partial_sums(self) -> int:
        """How many sums the splits of one tile store between them, with split-K."""
        return self.config.split_k * self.config.tile_m * self.config.tile_n

    @property
    def row_bytes(self) -> int:
        return self.config.tile_k * self.element_bits // 8

    def tile_bytes(self, axis: str) -> int:
        staging = self.staged.operands[axis]
        bits = (
            staging.stored.operand_bits if staging.stays_sparse else ELEMENT_BITS[staging.element]
        )
        return self.extent(axis) * self.config.tile_k * bits // 8

    @cached_property
    def stage_bytes(self) -> int:
        scales = sum(words.bytes for words in self.scale_words.values())
        size = sum(map(self.tile_bytes, "mn")) + round_up(scales, self.target.bank_bytes)
        return round_up(size, SWIZZLE_ALIGNMENT) if self.uses_tma else size

    @property
    def maps_offset(self) -> int:
        """Where the drafts of the tensor maps lie in shared memory, which is after the stages."""
        return self.config.stages * self.stage_bytes

    @property
    def barriers_offset(self) -> int:
        return self.maps_offset + (1 + self.problem.weights) * TENSOR_MAP_BYTES

    @property
    def shared_alignment(self) -> int:
        return SWIZZLE_ALIGNMENT if self.uses_tma else CHUNK_BYTES

    @property
    def shared_bytes(self) -> int:
        """The kernel's shared memory.

        With TMA it is over half of an SM's, so that the SM's own slot of tensor maps is free.
        """
        if not self.uses_tma:
            return self.config.stages * self.stage_bytes
        end = self.barriers_offset + 2 * self.config.stages * BARRIER_BYTES
        return max(end, self.target.shared_bytes // 2)

    @property
    def fits(self) -> bool:
        """Whether the shared memory fits, together with what its alignment costs."""
        return self.shared_bytes + self.uses_tma * SWIZZLE_ALIGNMENT <= self.target.shared_bytes

    @property
    def chunks(self) -> int:
        """The number of 16-byte chunks that a thread writes for each stage."""
        a_pass = self.threads * CHUNK_BYTES
        parts = self.problem.parts
        return sum(
            parts(axis) * ceil_div(ceil_div(self.tile_bytes(axis), parts(axis)), a_pass)
            for axis in "mn"
        )

    @cached_property
    def registers(self) -> int:
        """About how many registers a thread needs."""
        rows, columns = map(self.wave_extent, "mn")
        lanes, instruction = self.target.wave_size, self.instruction
        sums = (rows + instruction.m * self.promotes) * columns // lanes
        # All of B's rows stay in registers while those of A pass by.
        depth_bytes = instruction.k * self.element_bits // 8
        if self.promotes:
            depth_bytes = min(self.row_bytes, _LONGEST_INTERVAL)
        operands = (columns + instruction.m) * max(depth_bytes, 32) // (4 * lanes)
        if instruction.is_sparse:
            operands += rows // instruction.m * self.config.tile_k // instruction.k
        if instruction.is_emulated:
            # No product waits for another, so ptxas starts on all of a stage's at once.
            sums += rows * columns // lanes
            operands = 2 * (rows + columns) * self.row_bytes // (4 * lanes)
        loading = self.chunks + sum(blocks.registers for blocks in self.blocks.values())
        loading += sum(self.blocks[axis].temporaries for axis in self.staged.converted)
        # A scale has an address, a value for each interval, and its product with the other side's.
        scales = self.scale_loads * (3 + self.config.tile_k // self.interval)
        for axis, words in self.scale_words.items():
            # Each piece on its way has a value, a place along K and an address, in two steps.
            scales += words.parts * ceil_div(words.count, self.threads) * 8 * words.pieces
            scales += ceil_div(self.wave_extent(axis), 16) * words.count // words.rows
        return sums + operands + loading + scales + _BOOKKEEPING_REGISTERS

    @property
    def owned_registers(self) -> int:
        """The registers that a thread may have. On AMD this can be twice `register_limit`."""
        share = _SIMD_REGISTERS // ceil_div(self.waves, SIMDS)
        return share if self.target.driver == "hip" else min(_NAMED_REGISTERS, share)

    @property
    def register_limit(self) -> int:
        """The registers that arithmetic can name. A value in any other costs a move each way."""
        return min(_NAMED_REGISTERS, self.owned_registers)

    @cached_property
    def resident(self) -> int:
        """How many workgroups one processor holds at once."""
        by_registers = _SIMD_REGISTERS // self.registers * SIMDS // self.waves
        return max(1, min(by_registers, self.target.shared_bytes // self.shared_bytes))
