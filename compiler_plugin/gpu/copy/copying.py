"""Shares out the copy of an operand's tile among threads, in 16-byte chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.gpu.arguments import GlobalTensor
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.ir.control import all_of, when
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val
from compiler_plugin.spec.formats import CHUNK_BYTES


class RegisterCopy(Protocol):
    """One thread's share of a copy that passes through its registers on the way to a stage."""

    def read(self) -> Any:
        """Start the reads, and give the registers that they fill."""

    def write(self, held: Any, /) -> None: ...


@dataclass(frozen=True)
class Place:
    """A chunk of a tile, at `byte` of the row `row + rows_below`."""

    #: The first of the rows that all the threads copy together.
    first_row: int
    row: Val
    #: Kept apart from `row`, so that a thread's addresses differ by constants.
    rows_below: int
    byte: Val
    #: Whether this thread has a chunk at all, when the tile has fewer than the threads can take.
    present: Val | None

    def within(self, tile: SharedTile) -> Pointer:
        return tile.at(self.row, self.byte) + self.rows_below * tile.row_bytes


def places(tile: SharedTile, thread: Val, threads: int, in_order: bool = False) -> Iterator[Place]:
    """A thread's chunks. Neighbouring threads take neighbouring chunks, so reads are coalesced.

    They are neighbours before the swizzle or, if `in_order`, after it.
    """
    per_row = tile.row_bytes // CHUNK_BYTES
    first, byte = thread // per_row, thread % per_row * CHUNK_BYTES
    rows_a_pass = threads // per_row
    for offset in range(0, tile.rows, rows_a_pass):
        row = first + offset % tile.period
        yield Place(
            offset,
            row,
            offset - offset % tile.period,
            byte ^ tile.swizzle_mask(row) if in_order else byte,
            present=None if offset + rows_a_pass <= tile.rows else first < tile.rows - offset,
        )


@dataclass(frozen=True)
class Chunk:
    destination: Pointer
    source: Pointer
    #: Whether the source lies inside the operand. If not, the destination must get zeros.
    valid: Val | None
    present: Val | None


def chunks(
    operand: GlobalTensor, tile: SharedTile, first_row: Int, first_k: Int, thread: Val, threads: int
) -> Iterator[Chunk]:
    """A thread's `places`, with their addresses in global and shared memory."""
    (axis, _), block = operand.spec.axes, operand.spec.indexing[-1].block
    for place in places(tile, thread, threads):
        row, k = place.row + first_row, place.byte * (8 * block) // operand.spec.bits + first_k
        looked_up, skipped = (place.rows_below, 0) if operand.rows else (0, place.rows_below)
        yield Chunk(
            place.within(tile),
            operand.at({axis: row + looked_up, "k": k}) + operand.row_bytes * skipped,
            valid=all_of(k < operand.sizes["k"], row + place.rows_below < operand.sizes[axis]),
            present=place.present,
        )


def start(
    operand: GlobalTensor, tile: SharedTile, first_row: Int, first_k: Int, thread: Val, threads: int
) -> None:
    """Start copying a thread's `chunks` with `cp.async`."""
    for chunk in chunks(operand, tile, first_row, first_k, thread, threads):
        with when(chunk.present):
            nvidia.copy_async(chunk.destination, chunk.source, CHUNK_BYTES, chunk.valid)
