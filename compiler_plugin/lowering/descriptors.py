"""The descriptors through which wgmma and tcgen05 find a tile in shared memory."""

from iree.compiler import ir

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.ir import integers, ops
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val
from compiler_plugin.spec.formats import CHUNK_BYTES

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3, 16: 0}


def descriptors(tile: SharedTile, row: int, depth: int) -> list[Val]:
    """A descriptor for each step along K, of the rows from `row` on.

    They differ by a plain offset, since the hardware swizzles the address.
    """
    start = _in_chunks(tile.start) if tile.saves_registers else _in_chunks_by_parts(tile.start)
    layout = _SWIZZLE_MODES[tile.row_bytes] << 62 | 8 * tile.row_bytes // CHUNK_BYTES << 32
    steps = (tile.slice_k(k, depth) for k in range(0, tile.columns, depth))
    offsets = ((row * tile.row_bytes + step.first_byte) // CHUNK_BYTES for step in steps)
    return [(start + offset).to("i64") | layout for offset in offsets]


def _in_chunks(address: Pointer) -> Val:
    """An address as descriptors have it: in chunks of 16 bytes, in 14 bits."""
    return address.integer("i32") >> 4 & 0x3FFF


def _in_chunks_by_parts(address: Pointer) -> Val:
    """Add whole chunks after the conversion, so that a main loop neither shifts nor masks."""
    step = ops.producer(address.raw, "llvm.getelementptr")
    if step and (offset := _whole_chunks(step)) is not None:
        return _in_chunks_by_parts(Pointer(Val(step.operands[0]))) + offset
    return _in_chunks(address)


def _whole_chunks(step: ir.Operation) -> Int | None:
    """The chunks that a `getelementptr` adds, if they are a constant or a multiple of one."""
    count: Int = 1
    size: int | None
    if len(step.operands) == 1:
        size = step.attributes["rawConstantIndices"][0]
    elif product := ops.producer(step.operands[1], "arith.muli"):
        count, size = Val(product.operands[0]), integers.literal(product.operands[1])
    else:
        size = integers.literal(step.operands[1])
    if str(step.attributes["elem_type"]) != "i8" or not size or size % CHUNK_BYTES:
        return None
    return count * (size // CHUNK_BYTES)
