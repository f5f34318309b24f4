"""Deals a tile's blocks out to threads, so that reads coalesce and writes share no bank.

Each bit of a block's number moves it by some rows or some K. Low bits take the moves that are
shortest in memory. But eight lanes write together, and the swizzle is linear under XOR, so the
lowest three must also change the bank independently of each other.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.ir.values import Int, Val, weighted_bits
from compiler_plugin.planning.blocks import Blocks
from compiler_plugin.planning.staging import WORD_BYTES
from compiler_plugin.spec.formats import CHUNK_BYTES, ELEMENT_BITS

#: The number of lanes whose chunks are written in one cycle, if they share no bank.
_LANES_TOGETHER = 8


@dataclass(frozen=True)
class Move:
    rows: int = 0
    k: int = 0
    #: A mask that is XORed into the order in which a lane writes its rows. Transposing applies it
    #: for free.
    row_mask: int = 0


@dataclass(frozen=True)
class Deal:
    blocks: Blocks
    #: The destination tile. If it is several panels, `panel_bytes` apart, this is the first.
    tile: SharedTile
    panel_bytes: int = 0

    @cached_property
    def _moves(self) -> list[Move]:
        """The move for each low bit of a block's number. The higher bits count `_span`s of rows."""
        blocks, (height, length) = self.blocks, self.blocks.shape
        down = [Move(rows=height << bit) for bit in range(_log2(self._span // height))]
        along = [Move(k=length << bit) for bit in range(_log2(blocks.depth // length))]
        waiting = down + along if blocks.staging.is_transposed else along + down
        first: list[Move] = []
        banks: set[Int] = {0}
        for move in list(waiting):
            for masked in (replace(move, row_mask=row_mask) for row_mask in self._row_masks):
                offset = self._offset(masked.rows ^ masked.row_mask, masked.k % self.tile.columns)
                if (bank := offset // CHUNK_BYTES % _LANES_TOGETHER) not in banks:
                    banks |= {used ^ bank for used in banks}
                    first.append(masked)
                    waiting.remove(move)
                    break
        return first + waiting

    @property
    def _span(self) -> int:
        """The largest power of two that divides the tile's rows."""
        return self.blocks.rows & -self.blocks.rows

    @property
    def _row_masks(self) -> range:
        """The values that `Move.row_mask` may take.

        Only rows that are stored in the same word can change places, a byte at a time.
        """
        staging = self.blocks.staging
        in_a_word = 8 * WORD_BYTES // staging.stored.bits if staging.is_transposed else 1
        return range(0, in_a_word, staging.stored.packing)

    def corner(self, number: Int) -> tuple[Int, Int]:
        """The row and K at which a block starts. A thread's and a pass's numbers' corners add."""
        beyond = (number >> len(self._moves)) * self._span
        row = weighted_bits(number, [move.rows for move in self._moves])
        return beyond + row, weighted_bits(number, [move.k for move in self._moves])

    def row_mask(self, thread: Val) -> Int:
        """The thread writes row `i ^ row_mask` of a block as its `i`-th."""
        row_mask: Int = 0
        for bit, move in enumerate(self._moves):
            if move.row_mask:
                row_mask = (thread >> bit & 1) * move.row_mask ^ row_mask
        return row_mask

    def _offset(self, row: Int, k: Int) -> Int:
        """The swizzled byte offset of a row and a K within a panel."""
        tile, bits = self.tile, ELEMENT_BITS[self.tile.element]
        byte = k * (bits // 8) if bits >= 8 else k // 2
        return row * tile.row_bytes + (byte ^ tile.swizzle_mask(row))

    def offset(self, own: tuple[Int, Int], row_mask: Int, row: int, k: int) -> Int:
        """The byte offset in the tile of the chunk that is `row` and `k` from the corner `own`.

        Few bits need an XOR. The rest are added, which a store does for free.
        """
        tile, masked = self.tile, max(self._row_masks)
        mixed = min(tile.row_bytes, tile.bank_bytes) - 1 | masked * tile.row_bytes
        within = self._offset(row, k % tile.columns)
        start = self._offset(own[0] + row_mask, own[1] % tile.columns) ^ within & mixed
        panels = own[1] // tile.columns + k // tile.columns
        return start + panels * self.panel_bytes + (within & ~mixed)


def _log2(power: int) -> int:
    return power.bit_length() - 1
