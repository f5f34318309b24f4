"""Reads an operand's tile once, converts it in registers, and writes it K-major and swizzled."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.gpu import permuting
from compiler_plugin.gpu.arguments import Source
from compiler_plugin.gpu.copy.dealing import Deal
from compiler_plugin.gpu.copy.dequantiser import Dequantiser
from compiler_plugin.gpu.copy.reading import Reader, Words, reader_for
from compiler_plugin.ir.control import all_of, branch, when
from compiler_plugin.ir.values import Int, Val, as_val, maximum, minimum, vector_of, weighted_bits
from compiler_plugin.planning.blocks import Blocks
from compiler_plugin.planning.staging import WORD_BYTES
from compiler_plugin.spec.formats import CHUNK_BYTES, ELEMENT_BITS
from compiler_plugin.spec.tensors import TensorSpec
from compiler_plugin.targets import Gpu
from compiler_plugin.targets.layouts import Offset


@dataclass(frozen=True)
class HeldBlock:
    """The registers that hold a block between its read and its write, all still as codes."""

    runs: tuple[Words, ...]
    scales: Words
    zeros: Words


Held = tuple[HeldBlock, ...]


class Converter:
    """One thread's share of the tile that starts at `corner`, a row and a K of an operand.

    A kernel calls `read` early, does what else it can while memory answers, and then `write`.
    """

    def __init__(
        self,
        source: Source,
        blocks: Blocks,
        target: Gpu,
        thread: Val,
        *,
        corner: tuple[Int, Int],
        tile: SharedTile,
        panel_bytes: int = 0,
        inside: Collection[str] = (),
        has_spare_threads: bool = False,
        row_weights: Sequence[int] = (),
    ) -> None:
        """Prepare the copy.

        `inside` lists the axes along which no tile passes the operand's end. Spare threads are
        those beyond the number that `blocks` is cut for, and they write nothing.
        With `row_weights`, bit `i` of a row of the tile is worth `row_weights[i]` of the operand's.
        """
        staging = blocks.staging
        self.source, self.blocks, self.staging, self.thread = source, blocks, staging, thread
        self.target, self.deal = target, Deal(blocks, tile, panel_bytes)
        (self.axis,) = set(staging.stored.axes) - {"k"}
        self.own = self.deal.corner(thread % blocks.threads)
        self.row_mask = self.deal.row_mask(thread)
        self.has_spare_threads, self.row_weights = has_spare_threads, row_weights
        self.dequantiser = Dequantiser(source, staging, target)
        # A thread that has no block in the last pass reads one that lies below the tile.
        inside = {*inside} - ({self.axis} if blocks.count % blocks.threads else set())
        first = self._source_row(self.own[0]), self.own[1]
        start, own = ({self.axis: row, "k": k} for row, k in (corner, first))
        self.reader: Reader = reader_for(source, blocks, target)(
            source.data, blocks, target, start, own, inside
        )

    def read(self) -> Held:
        k = self.source.data.sizes["k"]
        if isinstance(k, int) or (self.reader.pads_k and not any(self._parts)):
            return self._read_blocks()
        # With no K there is nothing that could be read in place of what lies outside.
        return branch(k > 0, self._read_blocks, self._nothing)

    def write(self, held: Held) -> None:
        """Convert what `read` gave, and write it to the tile."""
        is_working = self.thread < self.blocks.threads if self.has_spare_threads else None
        blocks, tile = self.blocks, self.deal.tile
        for number, (corner, block) in enumerate(zip(self._corners(), held, strict=True)):
            left = blocks.count - number * blocks.threads
            with when(all_of(is_working, self.thread < left if left < blocks.threads else None)):
                for at, chunk in self._chunks(corner, block):
                    place = tile.start + self.deal.offset(self.own, self.row_mask, *at)
                    place.store(vector_of(chunk))

    @property
    def _parts(self) -> tuple[TensorSpec | None, TensorSpec | None]:
        return self.staging.scale, self.staging.zero

    def _corners(self) -> list[Offset]:
        numbers = range(0, self.blocks.count, self.blocks.threads)
        return [self.deal.corner(number) for number in numbers]  # type: ignore[misc]

    def _runs(self, corner: Offset) -> list[dict[str, int]]:
        count = self.blocks.shape[1] if self.staging.is_transposed else 1
        row: Any = self._source_row(corner[0])
        return [{self.axis: row, "k": corner[1] + step} for step in range(count)]

    def _source_row(self, row: Int) -> Int:
        if not self.row_weights:
            return row
        period = 1 << len(self.row_weights)
        return row // period * period + weighted_bits(row, self.row_weights)

    def _places(self, part: TensorSpec | None, corner: Offset) -> list[Offset]:
        """Where each of a block's scales, or each of its zero points, begins to apply."""
        if part is None:
            return []
        sides = zip(corner, self.blocks.shape, self.blocks.spans(part), strict=True)
        rows, ks = (range(first, first + size, span) for first, size, span in sides)
        return list(product(rows, ks))

    def _position(self, at: Offset) -> dict[str, Int]:
        """The position of an offset in the operand, clamped to lie inside it."""
        reader, sizes = self.reader, self.source.data.sizes
        offsets = {self.axis: at[0] ^ self.row_mask, "k": at[1]}
        position = {a: reader.corner[a] + reader.own[a] + offsets[a] for a in offsets}
        return {
            a: p if a in reader.inside else minimum(p, sizes[a] - 1) for a, p in position.items()
        }

    def _read_blocks(self) -> Held:
        corners = self._corners()
        runs = [run for corner in corners for run in self._runs(corner)]
        farthest = {axis: max(run[axis] for run in runs) for axis in runs[0]}
        return self.reader.up_to(
            farthest, lambda reader: tuple(self._read_block(reader, corner) for corner in corners)
        )

    def _read_block(self, reader: Reader, corner: Offset) -> HeldBlock:
        read = self.dequantiser.read
        scales, zeros = (
            tuple(read(part, self._position(at)) for at in self._places(part, corner) if part)
            for part in self._parts
        )
        return HeldBlock(tuple(map(reader.load, self._runs(corner))), scales, zeros)

    def _nothing(self) -> Held:
        zero, corner = as_val(0), (0, 0)
        scales, zeros = ((zero,) * len(self._places(part, corner)) for part in self._parts)
        block = HeldBlock(
            ((zero,) * self.blocks.run_words,) * len(self._runs(corner)), scales, zeros
        )
        return (block,) * self.blocks.passes

    def _rows(self, corner: Offset, block: HeldBlock) -> Iterator[Sequence[Val]]:
        """Each row's codes along K. Transposed nibbles come one to a byte."""
        pairs = zip(self._runs(corner), block.runs, strict=True)
        runs = [self.reader.words(offset, loaded) for offset, loaded in pairs]
        if not self.staging.is_transposed:
            yield runs[0]
            return
        stored = self.staging.stored
        side, row_mask = 8 * WORD_BYTES // max(stored.bits, 8), self.row_mask // stored.packing
        for column in zip(*runs, strict=True):
            squares = [column[first : first + side] for first in range(0, len(column), side)]
            transposed = (permuting.transpose(self.target, square, row_mask) for square in squares)
            for words in zip(*transposed, strict=True):
                for nibble in range(stored.packing):
                    yield [word >> 4 * nibble for word in words]

    def _chunks(self, corner: Offset, block: HeldBlock) -> Iterator[tuple[Offset, list[Val]]]:
        staging, length = self.staging, self.blocks.chunk_length
        spacing = max(staging.stored.bits, 8 * staging.is_transposed)
        per_chunk = length * spacing // (8 * WORD_BYTES)

        @cache
        def number(part: TensorSpec, codes: Words, index: int) -> Val:
            at = self._places(part, corner)[index]
            return self.dequantiser.number(part, self._position(at), codes[index])

        def applying(part: TensorSpec | None, codes: Words, row: int, k: int) -> Val | None:
            if part is None:
                return None
            rows, ks = self.blocks.spans(part)
            return number(part, codes, row // rows * (self.blocks.shape[1] // ks) + k // ks)

        for row, words in enumerate(self._rows(corner, block)):
            for first in range(0, len(words), per_chunk):
                k = first // per_chunk * length
                scale = applying(staging.scale, block.scales, row, k)
                zero = applying(staging.zero, block.zeros, row, k)
                chunk = [
                    widened
                    for word in words[first : first + per_chunk]
                    for widened in self.dequantiser.words(word, spacing, scale, zero)
                ]
                yield (corner[0] + row, corner[1] + k), self._within_k(chunk, corner[1] + k)

    def _within_k(self, chunk: list[Val], k: int) -> list[Val]:
        """The chunk, with zeros in place of whatever lies past the end of K."""
        reader, bits = self.reader, ELEMENT_BITS[self.staging.element]
        if "k" in reader.inside or (reader.pads_k and not any(self._parts)):
            return chunk
        size, first = self.source.data.sizes["k"], as_val(reader.corner["k"] + reader.own["k"] + k)
        per_word = 32 // bits
        is_aligned = not self.staging.is_transposed and self.staging.alignment == CHUNK_BYTES
        if is_aligned or (isinstance(size, int) and size % self.blocks.chunk_length == 0):
            return [(first < size).select(word, 0) for word in chunk]

        def mask(start: Val) -> Val:
            count = minimum(maximum(start, size) - start, per_word)
            return (count < per_word).select((as_val(1) << count * bits) - 1, -1)

        return [word & mask(first + i * per_word) for i, word in enumerate(chunk)]
