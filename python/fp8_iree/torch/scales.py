"""What a scale's shape says about its blocks, by `torch._scaled_mm`'s conventions."""

import warnings
from itertools import product

import torch
from torch import Tensor

from compiler_plugin.planning.problem import Dim, Indexing
from compiler_plugin.rounding import ceil_div
from fp8_iree.errors import ArgumentError

_BLOCK = 128
#: How many elements of K share a scale of each type: MX's, and NVFP4's.
_NARROW_BLOCKS = {torch.float8_e8m0fnu: 32, torch.float8_e4m3fn: 16}
#: Swizzled scales come in tiles of 128 rows by 4 blocks, in which row `32 i + j` is at [j, i].
_TILE_ROWS, _TILE_BLOCKS, _INTERLEAVED = 128, 4, 32


def as_stored(matrix: Tensor, indexing: Indexing) -> tuple[Tensor, Indexing]:
    """Kernels take row-major tensors, so a column-major one is passed as its transpose."""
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
    """With as many rows as K has blocks, a scale for each row has the shape of 128x128 blocks.

    PyTorch's reading holds beside other blocks. Anywhere else either might be meant.
    """
    in_blocks = [Dim("k", _BLOCK) in each for each in (a, b)]
    in_doubt = [
        is_blocked and Dim(axis, _BLOCK) in each and 1 < rows == ceil_div(k, _BLOCK) <= _BLOCK
        for each, is_blocked, axis, rows in zip((a, b), in_blocks, "mn", (m, n), strict=True)
    ]
    if all(in_doubt) or (any(in_doubt) and not all(in_blocks)):
        name, lines = ("scale_a", "rows") if in_doubt[0] else ("scale_b", "columns")
        raise ArgumentError(
            f"with K = {k}, {name} could be for {lines} or for 128x128 blocks; "
            f"give it as a vector for {lines}, or repeat it as 1x128 blocks"
        )


def unswizzled(name: str, scale: Tensor, rows: int, k: int, swizzled: bool | None) -> Tensor:
    """MX or NVFP4 scales as rows by blocks. Without `swizzled`, their shape decides."""
    if scale.dtype not in _NARROW_BLOCKS:
        return scale
    blocks = ceil_div(k, _NARROW_BLOCKS[scale.dtype])
    down, across = ceil_div(rows, _TILE_ROWS), ceil_div(blocks, _TILE_BLOCKS)
    size = down * across * _TILE_ROWS * _TILE_BLOCKS
    if swizzled is None:
        swizzled = scale.numel() == size and scale.shape != (rows, blocks)
        may_be = scale.numel() == size and scale.is_cuda and not torch.version.hip
        if may_be and not swizzled and not torch.compiler.is_compiling():
            message = "is read as plain, where PyTorch would read it as swizzled; pass swizzled="
            warnings.warn(f"{name} {message}", RuntimeWarning, stacklevel=3)
    if not swizzled:
        return scale
    if scale.numel() != size:
        raise ArgumentError(f"swizzled, {name} has {size} elements, and not {scale.numel()}")
    inner = _INTERLEAVED, _TILE_ROWS // _INTERLEAVED, _TILE_BLOCKS
    tiles = scale.view(torch.uint8).reshape(down, across, *inner)
    padded = tiles.permute(0, 3, 2, 1, 4).reshape(down * _TILE_ROWS, across * _TILE_BLOCKS)
    return padded[:rows, :blocks].contiguous().view(scale.dtype)
