"""The descriptors through which wgmma and tcgen05 find a tile in shared memory."""

from iree.compiler import ir

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.ir import integers, ops
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3, 16: 0}


def descriptors(tile: SharedTile, row: int, depth: int) -> list[Val]:
    """A descriptor for each step along K, of the rows from `row` on.

    They differ by a plain offset, since the hardware swizzles the address.
    """
    start = _in_chunks(tile.start)
    layout = _SWIZZLE_MODES[tile.row_bytes] << 62 | 8 * tile.row_bytes // 16 << 32
    steps = (tile.slice_k(k, depth) for k in range(0, tile.columns, depth))
    return [(start + (row * tile.row_bytes + s.first_byte) // 16).to("i64") | layout for s in steps]


def _in_chunks(address: Pointer) -> Val:
    """An address as descriptors have it: in chunks of 16 bytes, in 14 bits.

    Offsets of whole chunks are added afterwards, so that a main loop neither shifts nor masks.
    """
    step = ops.producer(address.raw, "llvm.getelementptr")
    if step and (offset := _whole_chunks(step)) is not None:
        return _in_chunks(Pointer(Val(step.operands[0]))) + offset
    return address.integer("i32") >> 4 & 0x3FFF


def _whole_chunks(step: ir.Operation) -> Int | None:
    """The chunks that a `getelementptr` adds, if they are a constant or a multiple of one."""
    count: Int = 1
    if len(step.operands) == 1:
        size = step.attributes["rawConstantIndices"][0]
    elif product := ops.producer(step.operands[1], "arith.muli"):
        count, size = Val(product.operands[0]), integers.literal(product.operands[1])
    else:
        size = integers.literal(step.operands[1])
    is_in_bytes = str(step.attributes["elem_type"]) == "i8"
    return count * (size // 16) if is_in_bytes and size and size % 16 == 0 else None
