"""Block scales that the matrix instruction applies, which are copied into the stage as stored."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

from compiler_plugin.dialects.tiles import ScaleTile
from compiler_plugin.gpu.copy.copying import RegisterCopy
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.scales.scales import Scales
from compiler_plugin.gpu.schedule.scheduler import Work
from compiler_plugin.gpu.stage import Stage
from compiler_plugin.ir.control import branch, keep_rolled, loop, unlikely, when
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val, as_val, minimum, vector_type
from compiler_plugin.planning.parts.mma import LARGEST_TILE, WARP
from compiler_plugin.planning.parts.scales import InstructionScalesPlan
from compiler_plugin.planning.parts.tensor_memory import LANES
from compiler_plugin.planning.staging import WORD_BYTES
from compiler_plugin.rounding import round_up
from compiler_plugin.spec.formats import CHUNK_BYTES
from compiler_plugin.targets.instructions import NVFP4

#: The pieces of each word that a thread has on its way.
Held = tuple[tuple[Val, ...], ...]

_ONES, _SIGNS = 0x01010101, 0x80808080


@dataclass(frozen=True)
class InstructionScales(Scales):
    plan: InstructionScalesPlan

    def copies(self, work: Work, step: Int, thread: Val, threads: int) -> list[RegisterCopy]:
        return [_WordCopy(self, work, step, thread, threads)]

    def fetch(self, work: Work, step: Val, thread: Val, threads: int) -> None:
        # The words are cut into `shares` parts. A thread copies one part a round, which limits the
        # loads in flight.
        shares = self.plan.rounds(threads) * threads
        with loop(0, shares, threads) as trip:
            keep_rolled()
            copy = _WordCopy(self, work, step, thread + trip.index, shares)
            if self.plan.uses_registers:
                copy.write(copy.read())
            else:
                copy.start_async()

    def tiles(self, stage: Stage) -> dict[str, ScaleTile]:
        offset, tiles = self.workgroup.plan.stage.operand_bytes, {}
        for axis, words in self.plan.words.items():
            stride = WORD_BYTES * self.plan.rows(axis)
            tiles[axis] = ScaleTile(stage.at(offset), words.stored.element, words.block, stride)
            offset += words.bytes
        return tiles

    def row_at(self, slot: Val) -> Val:
        """The row of the tile whose word lies in this place of a `ScaleTile`."""
        return slot


class TensorMemoryScales(InstructionScales):
    """Scales for tcgen05, which takes them for both operands, without a sign, and interleaved."""

    def row_at(self, slot: Val) -> Val:
        """A block of 128 rows holds rows 0, 32, 64 and 96, then 1, 33, 65 and 97, and so on."""
        return slot // LANES * LANES + slot % 4 * WARP + slot % LANES // 4

    def tiles(self, stage: Stage) -> dict[str, ScaleTile]:
        tiles = super().tiles(stage)
        if len(tiles) == 2:
            return tiles
        (given,) = tiles.values()
        ones = replace(given, start=self.workgroup.region("ones"), word_bytes=0)
        return dict.fromkeys("mn", ones) | tiles

    def prepare(self) -> None:
        scale = self.workgroup.plan.staged.block_scale
        if scale and len(self.plan.words) == 1:
            with loop(self.workgroup.lane, LARGEST_TILE, WARP) as row:
                (self.workgroup.region("ones") + row.index * WORD_BYTES).store(as_val(scale.ones))

    def mend(self, stage: Stage) -> None:
        """Make a NaN of each negative E4M3 scale, so that the epilogue computes its sums again."""
        if self.workgroup.plan.staged.block_scale != NVFP4:
            return
        start, type = stage.at(self.workgroup.plan.stage.operand_bytes), vector_type(4, "i32")
        chunks = range(0, self.plan.stage_bytes, WARP * CHUNK_BYTES)
        own = start + self.workgroup.lane * CHUNK_BYTES
        words = reduce(Val.__or__, ((own + chunk).load(type) for chunk in chunks))
        has_sign = reduce(Val.__or__, words.elements()) & _SIGNS > 0
        with when(unlikely(has_sign)), loop(0, chunks.stop, chunks.step) as chunk:
            keep_rolled()
            codes = (own + chunk.index).load(type)
            (own + chunk.index).store((codes | (codes >> 7 & _ONES) * 0xFF) & _ONES * 0x7F)


@dataclass(frozen=True)
class _Word:
    """One of a thread's words of a stage: the `number`-th of a row of one operand's scales."""

    axis: str
    #: The index of its operand among those that share the axis.
    part: int
    #: Its place among that operand's, in the order in which shared memory holds them.
    slot: Val
    number: Val
    #: Whether this thread has the word at all, when there are fewer words than threads can take.
    present: Val | None


@dataclass(frozen=True)
class _WordCopy:
    """One thread's words of a step's scales.

    Past an edge it reads the nearest scale again. That multiplies zeros or is never stored, and is
    a NaN only if the row's result is one anyway.
    """

    scales: InstructionScales
    work: Work
    step: Int
    thread: Val
    threads: int

    def _words(self) -> Iterator[_Word]:
        thread, threads = self.thread, self.threads
        for axis, words in self.scales.plan.words.items():
            for part, first in product(range(words.parts), range(0, words.count, threads)):
                place = (thread + first) % words.rows, (thread + first) // words.rows
                left = round_up(words.count, words.room) - first
                yield _Word(axis, part, *place, thread < left if left < threads else None)

    def read(self) -> Held:
        cuts, k = self.scales.plan.words, self.scales.workgroup.arguments.sizes["k"]

        def read() -> Held:
            return tuple(map(self._pieces, self._words()))

        def nothing() -> Held:
            return tuple((as_val(0),) * cuts[word.axis].pieces for word in self._words())

        return branch(k > 0, read, nothing) if isinstance(k, Val) else read()

    def start_async(self) -> None:
        """Start a `cp.async` of each word, all of which are whole in memory."""
        k = self.scales.workgroup.arguments.sizes["k"]
        for word in self._words():
            with when(word.present):
                (source,), valid = self._sources(word), k > 0 if isinstance(k, Val) else None
                nvidia.copy_async(self._place(word), source, WORD_BYTES, valid)

    def _pieces(self, word: _Word) -> tuple[Val, ...]:
        type = f"i{8 * self.scales.plan.words[word.axis].piece_bytes}"
        return tuple(source.load(type, invariant=True).to("i32") for source in self._sources(word))

    def _place(self, word: _Word) -> Pointer:
        tile = self.scales.tiles(Stage(self.scales.workgroup, self.work, self.step))[word.axis]
        return tile.at(word.slot + word.part * self.scales.plan.words[word.axis].rows, word.number)

    def _sources(self, word: _Word) -> Iterator[Pointer]:
        work, axis, words = self.work, word.axis, self.scales.plan.words[word.axis]
        tensor = self.scales.workgroup.arguments.within(work.group).sources(axis)[word.part].scale
        assert tensor is not None
        row = minimum(self.scales.row_at(word.slot) + work.corner[axis], tensor.sizes[axis] - 1)
        span = words.piece_bytes * words.block
        first = word.number * (WORD_BYTES * words.block) + work.first_k(self.step)
        last = (tensor.sizes["k"] - 1) // span * span
        places = ({axis: row, "k": minimum(first + i * span, last)} for i in range(words.pieces))
        return map(tensor.at, places)

    def write(self, held: Held) -> None:
        for word, pieces in zip(self._words(), held, strict=True):
            words = self.scales.plan.words[word.axis]
            shifted = (piece << 8 * words.piece_bytes * i for i, piece in enumerate(pieces))
            place = self._place(word)
            with when(word.present):
                place.store(reduce(Val.__or__, shifted) * (_ONES if words.is_repeated else 1))
