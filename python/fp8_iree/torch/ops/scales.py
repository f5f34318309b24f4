"""What a scale's shape says about its blocks, by `torch._scaled_mm`'s conventions."""

from itertools import product

import torch
from torch import Tensor

from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.tensors import Dim, Indexing
from fp8_iree.errors import ArgumentError

_BLOCK = 128
#: How many elements of K share a scale of each type: MX's, and NVFP4's.
_NARROW_BLOCKS = {torch.float8_e8m0fnu: 32, torch.float8_e4m3fn: 16}
#: Swizzled scales come in tiles of 128 rows by 4 blocks, in which row `32 i + j` is at [j, i].
_TILE_ROWS, _TILE_BLOCKS, _INTERLEAVED = 128, 4, 32


def as_stored(matrix: Tensor, indexing: Indexing) -> tuple[Tensor, Indexing]:
    """A row-major view of a matrix, and its indexing. A column-major one is transposed."""
    if not matrix.is_contiguous() and matrix.t().is_contiguous():
        return matrix.t(), indexing[::-1]
    return matrix, indexing


def interpret(name: str, scale: Tensor, axis: str, rows: int, k: int) -> tuple[Tensor, Indexing]:
    """A view of an operand's scale, and its indexing. `check_pair` settles what is ambiguous."""
    shape = tuple(scale.shape)
    if width := _NARROW_BLOCKS.get(scale.dtype):
        if shape != (wanted := (rows, ceil_div(k, width))):
            raise ArgumentError(f"{name} has shape {shape}, and is neither {wanted} nor swizzled")
        return as_stored(scale, (Dim(axis), Dim("k", width)))
    if scale.numel() == 1 and (scale.dim() != 2 or rows != 1):
        return scale.view(()), ()
    grid = scale.t() if axis == "n" and scale.dim() == 2 else scale
    for height, width in product((1, _BLOCK), (None, _BLOCK)):
        if grid.shape == (ceil_div(rows, height), ceil_div(k, width) if width else 1):
            if width is None:
                return grid[:, 0], (Dim(axis, height),)
            return as_stored(grid, (Dim(axis, height), Dim("k", width)))
    if shape in ((rows,), (rows, 1), (1, rows)):
        return scale.view(rows), (Dim(axis),)
    raise ArgumentError(
        f"{name} has shape {shape}, which with {axis.upper()} = {rows} and K = {k} is not for the "
        f"tensor, its {'rows' if axis == 'm' else 'columns'}, or 1x128 or 128x128 blocks"
    )


def check_pair(a: Indexing, b: Indexing, m: int, n: int, k: int) -> None:
    """Refuse scales that could be for rows or for 128x128 blocks.

    With as many rows as K has blocks, the two have the same shape. PyTorch reads it as blocks if
    the other operand has block scales, and so do we. Anywhere else either might be meant.
    """
    in_blocks = [Dim("k", _BLOCK) in indexing for indexing in (a, b)]
    in_doubt = [
        is_blocked and Dim(axis, _BLOCK) in indexing and 1 < rows == ceil_div(k, _BLOCK) <= _BLOCK
        for indexing, is_blocked, axis, rows in zip((a, b), in_blocks, "mn", (m, n), strict=True)
    ]
    if all(in_doubt) or (any(in_doubt) and not all(in_blocks)):
        name, lines = ("scale_a", "rows") if in_doubt[0] else ("scale_b", "columns")
        raise ArgumentError(
            f"with K = {k}, {name} could be for {lines} or for 128x128 blocks; "
            f"give it as a vector for {lines}, or repeat it as 1x128 blocks"
        )


def as_table(name: str, scale: Tensor, rows: int, k: int, swizzled: bool | None) -> Tensor:
    """MX or NVFP4 scales as rows by blocks.

    PyTorch pads them to whole tiles, and on every vendor's GPUs but AMD's it swizzles them too.
    """
    if scale.dtype not in _NARROW_BLOCKS:
        return scale
    blocks = ceil_div(k, _NARROW_BLOCKS[scale.dtype])
    down, across = ceil_div(rows, _TILE_ROWS), ceil_div(blocks, _TILE_BLOCKS)
    padded = down * _TILE_ROWS, across * _TILE_BLOCKS
    size = padded[0] * padded[1]
    if swizzled is None:
        swizzled = scale.numel() == size > 0 and not torch.version.hip
        if swizzled and scale.shape == (rows, blocks):
            raise ArgumentError(
                f"{name} has shape {(rows, blocks)}, which fits both the plain layout and "
                "PyTorch's swizzled one; say which with swizzled=False or swizzled=True"
            )
    bits = scale.view(torch.uint8)
    if swizzled:
        if scale.numel() != size:
            raise ArgumentError(f"swizzled, {name} has {size} elements, and not {scale.numel()}")
        tiles = bits.reshape(down, across, _INTERLEAVED, _TILE_ROWS // _INTERLEAVED, _TILE_BLOCKS)
        bits = tiles.permute(0, 3, 2, 1, 4).reshape(padded)
    elif scale.shape == (rows, blocks):
        return scale
    elif (
        scale.dim() == 1 and torch.version.hip and len(scale) in (rows * blocks, padded[0] * blocks)
    ):
        bits = bits.unflatten(0, (-1, blocks))
    elif scale.shape != padded:
        return scale  # which `interpret` refuses
    return bits[:rows, :blocks].contiguous().view(scale.dtype)
