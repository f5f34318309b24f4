"""Hands a 2:4 sparse operand's metadata from shared memory to the lanes that must hold it.

wgmma and `mma.sp` agree. For 16 rows and 64 of K, each lane of quad q has a word:

                K 0..31   K 32..63
    row q       lane 0    lane 2
    row q + 8   lane 1    lane 3

For `smfmac`, lane `l` has word `l / 16` of row `l % 16`, for 128 of K.
"""

from collections.abc import Iterator

from compiler_plugin.dialects.sparsity import ordered
from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.ir.values import Val
from compiler_plugin.spec.formats import CHUNK_BYTES
from compiler_plugin.targets.instructions import Instruction


def metadata_words(tile: SharedTile, thread: Val, instruction: Instruction) -> tuple[Val, ...]:
    """This thread's metadata: one word for each of the instruction's `m` rows and `depth` of K."""
    words = _smfmac_words if instruction.family == "smfmac" else _quad_words
    return tuple(
        ordered(word)
        for first in range(0, tile.rows, instruction.m)
        for chunk in range(0, tile.columns, CHUNK_BYTES)
        for word in words(tile, thread, first, chunk)
    )


def _quad_words(tile: SharedTile, thread: Val, first: int, chunk: int) -> Iterator[Val]:
    is_lower = thread & 1
    row = thread // 32 * 16 + is_lower * 8 + thread % 32 // 4
    # A quad's two rows lie in the same banks, so they read a chunk's halves in opposite orders.
    start = tile.at(row, chunk) + (first * tile.row_bytes) + (thread & 2) * 2
    early, late = ((start + (is_lower ^ half) * 8).load("i32") for half in range(2))
    for upper, lower in ((early, late), (late, early)):
        yield is_lower.equals(0).select(upper, lower)


def _smfmac_words(tile: SharedTile, thread: Val, first: int, chunk: int) -> Iterator[Val]:
    yield (tile.at(thread % 16, chunk + thread // 16 * 4) + first * tile.row_bytes).load("i32")
