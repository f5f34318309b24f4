"""How block scales reach the threads that apply them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from compiler_plugin.planning.parts.mma import LARGEST_TILE
from compiler_plugin.planning.parts.part import Part, Region
from compiler_plugin.planning.parts.tensor_memory import LANES
from compiler_plugin.planning.staging import WORD_BYTES
from compiler_plugin.rounding import ceil_div, round_up
from compiler_plugin.spec.formats import CHUNK_BYTES
from compiler_plugin.spec.tensors import Dim, TensorSpec, block_along

#: The number of f32 scales in a 32-byte sector, which is the least that memory delivers.
_SECTOR_SCALES = 8
#: With more registers of sums and of columns' scales than this, ptxas spills in the main loop.
_MOST_SUMS_AND_SCALES = 208
#: The most pieces of words that a producer's thread has in flight together.
_MOST_PIECES = 12


class ScalesPlan(Part):
    """The plan of a kernel whose main loop applies no scales."""

    #: Whether the scales pass through shared memory, so that a loader must fetch them.
    is_fetched = False

    @property
    def uses_registers(self) -> bool:
        """Whether the scales pass through the loader's registers, and not through `cp.async`."""
        return False

    @property
    def stage_bytes(self) -> int:
        """The bytes that the scales take in each stage."""
        return 0

    @property
    def loads(self) -> int:
        """How many scales a consumer's thread reads from global memory for each interval."""
        return 0

    @property
    def fit_beside_sums(self) -> bool:
        """Whether there are registers for the scales of all the intervals that are in flight."""
        return True

    def loader_registers(self, threads: int) -> int:
        """About how many registers each of `threads` holds, if they fetch a step's scales."""
        return 0

    def span(self, axis: str) -> int:
        """How many neighbouring rows or columns of a consumer's sums share a scale."""
        return 1

    def _span_within(self, axis: str, extent: int) -> int:
        """The span of a scale in parts that are `extent` long: whole atoms, or else 1."""
        scale = self._of(axis)
        span = math.gcd(extent, block_along(scale.indexing, axis) or 0) if scale else 1
        atom = self.plan.mma.instruction.accumulator.shape["mn".index(axis)]
        return span if span % atom == 0 else 1

    def _of(self, axis: str) -> TensorSpec | None:
        """The scale that is applied to partial sums along an axis, if there is one."""
        tiles = self.plan.staged.problem
        return tiles.lhs_scale if axis == "m" else tiles.rhs_scale


class DirectScalesPlan(ScalesPlan):
    """Each thread reads the scales of its partial sums straight from global memory."""

    @property
    def reads_ahead(self) -> bool:
        """Whether a thread holds the next step's scales while it applies this step's.

        AMD's loads return in order, so a wait for a scale is one for all the loads before it.
        """
        return self.target.driver == "hip"

    def span(self, axis: str) -> int:
        return self._span_within(axis, self.plan.mma.share(axis))

    @cached_property
    def offsets(self) -> dict[str, dict[int, int]]:
        """Along each axis, each of a thread's rows or columns, and the first that has its scale."""
        layout, offsets = self.plan.mma.instruction.accumulator, {}
        for axis in self.plan.staged.scale_axes:
            dimension, extent, span = "mn".index(axis), self.plan.mma.extent(axis), self.span(axis)
            within = sorted({offset[dimension] for offset in layout.registers})
            own = (atom + at for atom in range(0, extent, layout.shape[dimension]) for at in within)
            offsets[axis] = {at: at // span * span for at in own}
        return offsets

    @cached_property
    def loads(self) -> int:
        return sum(len({*offsets.values()}) for offsets in self.offsets.values())

    @property
    def registers(self) -> int:
        # A scale has an address, a value for each interval, and its product with the other side's.
        return self.loads * (3 + self.plan.mma.intervals)


@dataclass(frozen=True)
class ScaleRun:
    """One operand's scales for a tile: `count` values, each for `span` rows or columns."""

    offset: int
    count: int
    span: int


class ScaleRingPlan(ScalesPlan):
    """A ring in shared memory. A slot holds both operands' scales, as f32, for one interval."""

    is_fetched = True

    @property
    def uses_registers(self) -> bool:
        return any(scale.element != "f32" for scale in self.plan.staged.problem.scales)

    def span(self, axis: str) -> int:
        return self._span_within(axis, self.plan.share(axis))

    def batch(self, scale: TensorSpec) -> int:
        """The intervals whose scales are fetched at once: whole sectors, if scales run along K."""
        return max(_SECTOR_SCALES if scale.axes[-1] == "k" else 1, self.plan.mma.intervals)

    @cached_property
    def runs(self) -> dict[str, ScaleRun]:
        """Where each axis's scales lie in a slot, in floats."""
        runs, offset = {}, 0
        for axis in self.plan.staged.scale_axes:
            span = self.span(axis)
            runs[axis] = run = ScaleRun(offset, self.plan.extent(axis) // span, span)
            offset += round_up(run.count, 4)
        return runs

    @property
    def slot_bytes(self) -> int:
        """The size of a slot, padded so that the slots of a batch start in different banks."""
        floats = max(run.offset + run.count for run in self.runs.values())
        return 4 * (round_up(floats, 8) + 4)

    @property
    def slots(self) -> int:
        """The number of slots: enough for every stage, and for a batch that runs ahead."""
        batch = max(map(self.batch, self.plan.staged.problem.scales))
        # A power of two, since a division would delay each promotion.
        return 1 << ((self.config.stages - 1) * self.plan.mma.intervals + batch - 1).bit_length()

    def regions(self) -> Iterator[Region]:
        yield Region("scales", self.slots * self.slot_bytes, CHUNK_BYTES)

    @property
    def registers(self) -> int:
        # Short intervals leave no time to read the columns' scales one by one.
        is_short = self.plan.mma.interval < self.plan.mma.panel_k and "n" in self.runs
        return 6 + (self.runs["n"].count // 4 if is_short else 0)

    @property
    def fit_beside_sums(self) -> bool:
        mma, columns = self.plan.mma, self.runs["n"].count if "n" in self.runs else 0
        return mma.accumulator_registers + mma.intervals * columns // 4 <= _MOST_SUMS_AND_SCALES


@dataclass(frozen=True)
class ScaleWords:
    """One operand's scales for `rows` by `depth` of a tile: a byte for each row and `block`."""

    stored: TensorSpec
    #: The problem's K, if that is static.
    k: int | None
    rows: int
    depth: int
    block: int
    #: The number of operands that each have `rows` rows of the tile, one below the other.
    parts: int = 1
    #: There is room for a multiple of so many words, so that every thread can store one.
    room: int = 1

    @property
    def count(self) -> int:
        return self.rows * ceil_div(ceil_div(self.depth, self.block), WORD_BYTES)

    @property
    def bytes(self) -> int:
        return self.parts * round_up(round_up(self.count, self.room), self.rows) * WORD_BYTES

    @property
    def _word_length(self) -> int:
        return min(WORD_BYTES, self.depth // self.block)

    @property
    def piece_bytes(self) -> int:
        """How many of a word's scales are known to be aligned neighbours in memory."""
        if self.k is None or self.stored.indexing[-1] != Dim("k", self.block):
            return 1
        return math.gcd(self._word_length, ceil_div(self.k, self.block))

    @property
    def is_repeated(self) -> bool:
        """Whether a stored block is so long that all of a word's scales are one."""
        length = block_along(self.stored.indexing, "k") or 1
        return length % (self._word_length * self.block) == 0 and self._word_length > 1

    @property
    def pieces(self) -> int:
        return 1 if self.is_repeated else self._word_length // self.piece_bytes


class InstructionScalesPlan(ScalesPlan):
    """The matrix instruction applies the scales, so they are copied into the stage as stored."""

    is_fetched = True

    @property
    def uses_registers(self) -> bool:
        is_whole = all(words.piece_bytes == WORD_BYTES for words in self.words.values())
        return not (self.plan.is_specialised and is_whole)

    def rows(self, axis: str) -> int:
        """The rows that each word has in a stage. tcgen05 copies them in blocks."""
        return round_up(self.plan.extent(axis), LANES if self.plan.mma.has_issuer else 1)

    def regions(self) -> Iterator[Region]:
        if self.plan.mma.has_issuer and len(self.words) == 1:
            yield Region("ones", LARGEST_TILE * WORD_BYTES, self.target.bank_bytes)

    @cached_property
    def words(self) -> dict[str, ScaleWords]:
        """How the scales are cut into words, for each operand that has any."""
        scale, problem, depth = self.plan.staged.block_scale, self.problem, self.config.tile_k
        assert scale
        # A branch around a store would make AMD's compiler wait for every load in flight.
        room = self.plan.mma.threads if self.target.driver == "hip" else 1
        return {
            axis: ScaleWords(
                stored,
                problem.k,
                self.rows(axis) // problem.parts(axis),
                depth,
                scale.block,
                problem.parts(axis),
                room,
            )
            for axis, stored in (("m", problem.lhs_scale), ("n", problem.rhs_scale))
            if stored
        }

    @property
    def stage_bytes(self) -> int:
        return sum(words.bytes for words in self.words.values())

    def _pieces(self, threads: int) -> int:
        return sum(w.parts * ceil_div(w.count, threads) * w.pieces for w in self.words.values())

    def rounds(self, threads: int) -> int:
        """How many trips a producer's `threads` make for one step's words."""
        trips = (1, 2, 4, 8) if self.plan.is_specialised else (1,)
        return next((n for n in trips if self._pieces(n * threads) <= _MOST_PIECES), trips[-1])

    def loader_registers(self, threads: int) -> int:
        # Each piece on its way has a value, a place along K and an address.
        return 4 * self._pieces(self.rounds(threads) * threads)

    @property
    def registers(self) -> int:
        return (not self.plan.mma.has_issuer) * sum(
            ceil_div(self.plan.mma.extent(axis), 16) * words.count // words.rows
            for axis, words in self.words.items()
        )
