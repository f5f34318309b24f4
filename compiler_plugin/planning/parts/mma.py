"""Which matrix instruction a GEMM uses, and how its consumers cut a tile for it.

A consumer is the set of threads that get one instruction's sums: a warpgroup for wgmma and tcgen05,
and otherwise a wave. `groups_m` by `groups_n` consumers share a tile.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

from compiler_plugin.planning.parts.part import Part
from compiler_plugin.planning.staging import SPARSE_CHUNK
from compiler_plugin.planning.tma import ROW_BYTES
from compiler_plugin.spec.formats import CHUNK_BYTES
from compiler_plugin.spec.tensors import Dim, Indexing, block_along
from compiler_plugin.targets.instructions import Instruction
from compiler_plugin.targets.layouts import Offset

WARP = 32
WARPGROUP = 128
#: The rows of a wgmma's result that one warp holds.
WARP_ROWS = 16
LARGEST_TILE = 256
#: The bytes in a row of a stage that a wave's own reads can swizzle.
WAVE_ROW_BYTES = (16, 32, 64, 128, 256, 512, 1024)
#: The most 8-bit products in a sum between two promotions. A sparse operand's zeros do not count.
_LONGEST_INTERVAL = 128
_MOST_WAVES = 16


class MmaPlan(Part, ABC):
    #: Whether an instruction runs on after it has been issued, until its consumer waits for it.
    is_async: bool
    #: Whether a warp of its own issues the instructions, and the consumers only read the sums.
    has_issuer = False

    @property
    def fields(self) -> tuple[str, ...]:
        return "tile_m", "tile_n", "tile_k", "groups_m", "groups_n", "swap", "ragged"

    @property
    @abstractmethod
    def instruction(self) -> Instruction: ...

    @property
    @abstractmethod
    def consumer_threads(self) -> int: ...

    @property
    @abstractmethod
    def panel_k(self) -> int:
        """The K of a panel, which is the deepest tile that the instruction can read."""

    @property
    @abstractmethod
    def interval(self) -> int:
        """The K between two promotions, over which no scale changes."""

    @property
    @abstractmethod
    def piece(self) -> Offset:
        """The rows and columns that a consumer multiplies, and promotes, at a time."""

    @property
    @abstractmethod
    def wave_block(self) -> Indexing:
        """The largest blocks of the result that each lie in one wave."""

    @property
    @abstractmethod
    def accumulator_registers(self) -> int: ...

    @cached_property
    def instructions(self) -> tuple[Instruction, ...]:
        """The target's instructions for the staged operands, best first."""
        staged = self.plan.staged
        lhs, rhs = (staging.element for staging in staged.operands.values())
        return self.target.instructions_for(lhs, rhs, staged.block_scale, staged.is_sparse)

    @property
    def instruction_name(self) -> str:
        return self.instruction.name(self.piece[1])

    @property
    def element_bits(self) -> int:
        """The bits of the wider operand. Only an instruction with block scales takes two widths."""
        tiles = self.plan.staged.problem
        return max(tiles.lhs.bits, tiles.rhs.bits)

    @property
    def threads(self) -> int:
        """The number of threads that hold one tile's sums."""
        return self.config.groups * self.consumer_threads

    def extent(self, axis: str) -> int:
        """The rows or columns of one consumer's part of the tile."""
        consumers = self.config.groups_m if axis == "m" else self.config.groups_n
        return self.plan.extent(axis) // consumers

    def spacing(self, axis: str) -> int:
        """How far one consumer's part of the tile starts from the next one's."""
        return self.extent(axis)

    @property
    def ctas(self) -> int:
        """The number of workgroups that one instruction multiplies for."""
        return 1

    def share(self, axis: str) -> int:
        """Each operand's part of a consumer's extent, which is also the extent of its results."""
        return self.extent(axis) // self.problem.parts(axis)

    @cached_property
    def slabs(self) -> int:
        """How many instructions high a consumer's rows are."""
        return self.extent("m") // self.instruction.m

    @cached_property
    def strips(self) -> int:
        """How many pieces wide a consumer's columns are."""
        return self.extent("n") // self.piece[1]

    @cached_property
    def promotes(self) -> bool:
        """Whether partial sums leave the matrix unit during the main loop."""
        is_narrow = self.instructions[0].narrow_sum
        return bool(self.plan.staged.scale_axes) or (self.problem.precise and is_narrow)

    @property
    def chains(self) -> bool:
        """Whether each step's instructions are issued before the last step's have finished."""
        return self.is_async and not (self.promotes or self.plan.stage.is_packed)

    @property
    def intervals(self) -> int:
        """The number of intervals in one stage."""
        return self.config.tile_k // self.interval

    @property
    def overlaps_intervals(self) -> bool:
        """Whether a stage's intervals are in flight together, each in registers of its own."""
        return False

    def broken_rules(self) -> Iterator[str]:
        if max(self.config.tile_m, self.config.tile_n) > LARGEST_TILE:
            yield f"a tile has at most {LARGEST_TILE} rows and columns"

    def holds_both_halves(self, run: Dim) -> bool:
        """Whether each thread has the same places of both halves of whole runs along an axis."""
        atom = self.instruction.accumulator.shape["mn".index(run.axis)]
        return self.share(run.axis) % run.block == 0 and run.block // 2 % atom == 0


class WarpgroupMma(MmaPlan):
    """wgmma, which reads its operands from shared memory by itself, in the background."""

    is_async = True
    #: The registers for addresses, indices and the compiler's own temporaries.
    BOOKKEEPING = 26

    @property
    def fields(self) -> tuple[str, ...]:
        return (*super().fields, "unpack")

    @property
    def instruction(self) -> Instruction:
        return self.instructions[0]

    @property
    def consumer_threads(self) -> int:
        return WARPGROUP

    @cached_property
    def panel_k(self) -> int:
        return 8 * ROW_BYTES // self.element_bits

    @cached_property
    def interval(self) -> int:
        staged = self.plan.staged
        most = min(self.config.tile_k, _LONGEST_INTERVAL * (1 + staged.is_sparse))
        return staged.problem.scale_interval(most if self.plan.stage.is_packed else self.panel_k)

    @cached_property
    def piece(self) -> Offset:
        """One instruction's sums. The widest pair has room to promote only half of its columns."""
        tile_n = self.config.tile_n
        is_widest_pair = self.problem.weights == 2 and tile_n == LARGEST_TILE
        strips = 2 if is_widest_pair and self.promotes and self.slabs == 1 else 1
        return self.instruction.m, tile_n // strips

    @property
    def wave_block(self) -> Indexing:
        return Dim("m", WARP_ROWS), Dim("n", self.share("n"))

    @cached_property
    def overlaps_intervals(self) -> bool:
        sums = self.config.tile_n // 2
        per_interval = sums + self._unpacked_registers(self.interval)
        return self.slabs == 1 and self.intervals * per_interval + sums <= 192

    @cached_property
    def accumulator_registers(self) -> int:
        partials = (self.intervals if self.overlaps_intervals else 1) if self.promotes else 0
        return (self.slabs * self.strips + partials) * self.piece[1] // 2

    @property
    def registers(self) -> int:
        return self.accumulator_registers + self._left_operand_registers + self.BOOKKEEPING

    def _unpacked_registers(self, depth: int) -> int:
        """The registers that one slab of the unpacked left operand takes, over `depth` of K."""
        return 4 * depth // self.instruction.k if self.config.unpack else 0

    @property
    def _left_operand_registers(self) -> int:
        """The registers for widened rows in flight, and for two stages' scales and zero points.

        A sparse operand needs them for a stage's metadata.
        """
        tile_k, staging = self.config.tile_k, self.plan.staged.operands["m"]
        if staging.stays_sparse:
            return self.slabs * tile_k // self.instruction.k
        if not self.config.unpack:
            return 0
        one_at_a_time = self.promotes and not self.overlaps_intervals
        depth = self.interval if one_at_a_time else tile_k * self.slabs
        blocks = [block_along(part.indexing, "k") for part in (staging.scale, staging.zero) if part]
        codes = sum(2 * self.slabs * tile_k // math.gcd(tile_k, block or 0) for block in blocks)
        return self._unpacked_registers(depth) + 2 * codes

    def broken_rules(self) -> Iterator[str]:
        config = self.config
        if config.tile_k not in [self.panel_k << doublings for doublings in range(4)]:
            yield f"tile_k must be 1, 2, 4 or 8 times {self.panel_k}"
        if config.unpack and not self.plan.staged.can_unpack:
            yield "only a narrow, K-major left operand is unpacked, beside one that is copied"
        if config.groups_n != 1 or config.groups_m > 3:
            yield "up to three warpgroups share a tile, by rows"
        if config.tile_m % (64 * config.groups_m) or config.tile_n % (8 * self.problem.weights):
            yield "each warpgroup takes a multiple of 64 rows and of 8 columns"
        yield from super().broken_rules()
        if self.problem.sum_type == "i32" and config.tile_n > 24 and config.tile_n % 16:
            yield "beyond 24 columns, integers are multiplied 16 at a time"


class WaveMma(MmaPlan):
    """MFMA and mma.sync, whose operands a wave reads into its registers."""

    is_async = False
    #: The registers for addresses, indices and the compiler's own temporaries.
    BOOKKEEPING = 24

    @property
    def instruction(self) -> Instruction:
        return self._fitting_instructions[0]

    @property
    def consumer_threads(self) -> int:
        return self.target.wave_size

    @property
    def panel_k(self) -> int:
        return self.config.tile_k

    @cached_property
    def interval(self) -> int:
        if not self.promotes:
            return self.config.tile_k
        longest = _LONGEST_INTERVAL * 8 // self.element_bits
        return self.plan.staged.problem.scale_interval(math.gcd(longest, self.config.tile_k))

    @property
    def piece(self) -> Offset:
        """One turn's sums, or one row of atoms, whose partial sums take few registers."""
        rows = self.instruction.m if self.promotes else self.extent("m") // self.plan.pipeline.turns
        return rows, self.extent("n")

    @property
    def wave_block(self) -> Indexing:
        return tuple(Dim(axis, self.share(axis)) for axis in "mn")

    @property
    def overlaps_intervals(self) -> bool:
        return self.plan.pipeline.promotes_late

    @cached_property
    def suitable_instructions(self) -> list[Instruction]:
        """The instructions that divide the interval, best first, for a wave's tile of any size."""

        def reads_half_chunks(instruction: Instruction) -> bool:
            """Whether a lane reads half chunks of a longer row, which conflict in the banks."""
            row_bytes = self.interval * self.element_bits // 8
            per_lane = row_bytes * instruction.m // self.target.wave_size
            return per_lane < CHUNK_BYTES and self.interval < self.config.tile_k

        if self.plan.staged.is_sparse and self.config.tile_k % SPARSE_CHUNK:
            return []
        dividing = [option for option in self.instructions if self.interval % option.k == 0]
        return sorted(dividing, key=reads_half_chunks)

    @cached_property
    def _fitting_instructions(self) -> list[Instruction]:
        return [
            option
            for option in self.suitable_instructions
            if self.config.tile_m % (option.m * self.config.groups_m) == 0
            and self.plan.share("n") % (option.n * self.config.groups_n) == 0
        ]

    @cached_property
    def accumulator_registers(self) -> int:
        """The registers for the sums, and for the operands on their way to the instruction."""
        rows, columns = map(self.extent, "mn")
        lanes, instruction = self.target.wave_size, self.instruction
        row_bytes = self.plan.stage.row_bytes
        turn = rows // self.plan.pipeline.turns * self.intervals
        partial = turn if self.overlaps_intervals else instruction.m
        sums = (rows + partial * self.promotes) * columns // lanes
        if instruction.is_emulated:
            # No product waits for another, so ptxas starts on all of a stage's at once.
            operands = 2 * (rows + columns) * row_bytes // (4 * lanes)
            return sums + rows * columns // lanes + operands
        if operands := self.plan.pipeline.operand_registers:
            return sums + operands
        # All of B's rows stay in registers while those of A pass by.
        depth_bytes = instruction.k * self.element_bits // 8
        if self.promotes:
            depth_bytes = min(row_bytes, _LONGEST_INTERVAL)
        operands = (columns + instruction.m) * max(depth_bytes, 32) // (4 * lanes)
        metadata = self.slabs * self.config.tile_k // instruction.k * instruction.is_sparse
        return sums + operands + metadata

    @property
    def registers(self) -> int:
        return self.accumulator_registers + self.BOOKKEEPING

    def broken_rules(self) -> Iterator[str]:
        config = self.config
        if self.plan.stage.row_bytes not in WAVE_ROW_BYTES:
            depths = (str(8 * row_bytes // self.element_bits) for row_bytes in WAVE_ROW_BYTES)
            yield f"tile_k must be one of {', '.join(depths)}"
        yield from super().broken_rules()
        if config.groups > _MOST_WAVES:
            yield f"a workgroup has at most {_MOST_WAVES} waves"
        if self.plan.staged.is_sparse and config.tile_k % SPARSE_CHUNK:
            yield f"with a sparse left operand, tile_k must be a multiple of {SPARSE_CHUNK}"
        if not self._fitting_instructions:
            shape = f"{self.extent('m')}x{self.extent('n')}x{self.interval}"
            yield f"no matrix instruction of {self.target.name} divides each wave's {shape}"
