"""Shares out the copy of an operand's tile among threads, in 16-byte chunks."""

from collections.abc import Iterator
from dataclasses import dataclass

from compiler_plugin.dialects.tiles import CHUNK_BYTES, SharedTile
from compiler_plugin.ir.control import all_of
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val
from compiler_plugin.kernels.arguments import GlobalTensor


@dataclass(frozen=True)
class Chunk:
    destination: Pointer
    source: Pointer
    #: Whether the source lies inside the operand. If not, the destination must get zeros.
    valid: Val | None
    #: Whether this thread has a chunk at all, when the tile has fewer than the threads can take.
    present: Val | None


def chunks(
    operand: GlobalTensor, tile: SharedTile, first_row: Int, first_k: Int, thread: Val, threads: int
) -> Iterator[Chunk]:
    """A thread's chunks. Neighbouring threads take neighbouring chunks, so reads are coalesced."""
    axis, _ = operand.spec.axes
    per_row = tile.row_bytes // CHUNK_BYTES
    row, byte = thread // per_row, thread % per_row * CHUNK_BYTES
    k = byte // operand.spec.element_bytes + first_k
    source, destination = operand.at({axis: row + first_row, "k": k}), tile.at(row, byte)
    inside_k = k < operand.sizes["k"]
    rows_a_pass = threads // per_row
    for offset in range(0, tile.rows, rows_a_pass):
        yield Chunk(
            # A pass is a multiple of 8 rows, so each has the same swizzle.
            destination + offset * tile.row_bytes,
            source + operand.row_bytes * offset,
            valid=all_of(inside_k, row + first_row + offset < operand.sizes[axis]),
            present=None if offset + rows_a_pass <= tile.rows else row < tile.rows - offset,
        )
