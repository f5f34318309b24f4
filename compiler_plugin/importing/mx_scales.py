"""The block scales of MX and NVFP4, as PyTorch stores them."""

from iree.compiler import ir
from iree.compiler.dialects import linalg

from compiler_plugin.formats import E8M0
from compiler_plugin.importing.blocks import Blocked
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Int, Val, apply, ceil_div

#: How much of K a scale covers, by its type.
BLOCKS = {E8M0: 32, "f8E4M3FN": 16}

#: Swizzled scales are padded to tiles of this many rows and columns.
_TILE_ROWS, _TILE_COLUMNS = 128, 4


def is_plain(scale: ir.Value, rows: Int, columns: Int) -> bool:
    """Whether its shape can be the plain layout's."""
    have = tensors.static_shape(scale)
    return len(have) == 2 and all(
        size is None or isinstance(wanted, Val) or size == wanted
        for size, wanted in zip(have, (rows, columns), strict=True)
    )


def unswizzled(name: str, scale: ir.Value, rows: Int, columns: Int, user: ir.Operation) -> ir.Value:
    """A tile holds rows 0, 32, 64 and 96, then rows 1, 33, 65 and 97, and so on."""
    across = ceil_div(columns, _TILE_COLUMNS)
    size = ceil_div(rows, _TILE_ROWS) * across * _TILE_ROWS * _TILE_COLUMNS
    flat = tensors.reshape(scale, [tensors.product(tensors.shape_of(scale))])
    Blocked(f"swizzled {name}", flat, [(0, 1)]).operand([size], user)

    def gather(_: list[Val]) -> list[Val]:
        row, column = (Val(linalg.IndexOp(loop).result) for loop in (0, 1))
        tile = row // _TILE_ROWS * across + column // _TILE_COLUMNS
        line = tile * _TILE_ROWS + row % 32 * 4 + row % _TILE_ROWS // 32
        offset = line * _TILE_COLUMNS + column % _TILE_COLUMNS
        return [apply("tensor.extract", Val(flat), offset, type=ops.element_of(scale.type))]

    empty = tensors.empty([rows, columns], ops.element_of(scale.type))
    return tensors.generic([], [(empty, ir.AffineMap.get_identity(2))], gather)[0]
