"""The tensors that the fp8 ops read, and the affine maps that index them."""

import math
from collections.abc import Sequence

from iree.compiler import ir

from compiler_plugin.dialects.computation import require
from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.expressions import Expr, Load, Position
from compiler_plugin.ir.values import Int, ceil_div
from compiler_plugin.spec.tensors import AXES, Dim, G, Indexing, TensorSpec, unstacked

#: The rows and the columns of a tile of swizzled scales, to which they are padded.
SWIZZLE_TILE = 128, 4


class SwizzledLoad(Load):
    """A read of a matrix of scales that is stored flat, in the order of `swizzled_offset`."""


class GatheredLoad(Load):
    """A read of a tensor whose first index is looked up in the matmul's `rows`."""


def swizzled_offset(row: Int, column: Int, columns: Int) -> Int:
    """Where a scale lies. A tile holds rows 0, 32, 64 and 96, then 1, 33, 65 and 97, and so on."""
    height, width = SWIZZLE_TILE
    tile = row // height * ceil_div(columns, width) + column // width
    return (tile * height + row % 32 * 4 + row % height // 32) * width + column % width


def load(source: ir.Value, indexing: Indexing, element: ir.Type | None = None) -> Load:
    """A read of a tensor by `indexing`. `element` is the format of an integer tensor's codes."""
    return Load(ops.element_of(source.type) if element is None else element, source, indexing)


def spec(read: Load) -> TensorSpec:
    stack, rest = unstacked(read.index)
    kinds = isinstance(read, SwizzledLoad), isinstance(read, GatheredLoad)
    return TensorSpec(str(read.type), rest, stack, *kinds)


def common_blocks(exprs: Sequence[Expr]) -> Indexing:
    """The indexing of the coarsest blocks in which all of `exprs` are constant."""
    blocks: dict[str, int] = {}
    for node in expressions.nodes(exprs):
        dims = node.index if isinstance(node, Load) else ()
        for dim in (Dim(node.where),) if isinstance(node, Position) else dims:
            blocks[dim.axis] = math.gcd(blocks.get(dim.axis, 0), dim.block)
    return tuple(Dim(axis, blocks[axis]) for axis in sorted(blocks, key=lambda axis: axis != "g"))


def affine_map(indexing: Indexing, axes: Sequence[str] = AXES) -> ir.AffineMap:
    def index(dim: Dim) -> ir.AffineExpr:
        position = ir.AffineDimExpr.get(axes.index(dim.axis))
        if dim.period:
            return ir.AffineExpr.get_mod(position, dim.period)
        return ir.AffineExpr.get_floor_div(position, dim.block)

    return ir.AffineMap.get(len(axes), 0, list(map(index, indexing)))


def tile_maps() -> list[ir.AffineMap]:
    """The indexing maps of a matmul whose operands are both K-major, as a kernel's tiles are."""
    return [affine_map(tuple(map(Dim, axes))) for axes in ("mk", "nk", "mn")]


def read_indexing(
    attribute: ir.Attribute,
    what: str,
    axes: str,
    whole: bool = False,
    loops: Sequence[str] = AXES,
    periodic: bool = False,
) -> Indexing:
    """Verify an affine map from `loops` to some of `axes`, and read it as an indexing.

    With `whole`, the map must use all of `axes`, with no blocks. With `periodic`, it may take an
    axis modulo a period. `what` names it in messages.
    """
    is_map = isinstance(attribute, ir.AffineMapAttr) and attribute.value.n_dims == len(loops)
    require(is_map, f"{what} must be an affine map from ({', '.join(loops)})")
    dims = []
    for expr in attribute.value.results:
        block, period = 1, None
        if isinstance(expr, ir.AffineFloorDivExpr) and isinstance(expr.rhs, ir.AffineConstantExpr):
            expr, block = expr.lhs, expr.rhs.value
        elif isinstance(expr, ir.AffineModExpr) and isinstance(expr.rhs, ir.AffineConstantExpr):
            expr, period = expr.lhs, expr.rhs.value
        plain = isinstance(expr, ir.AffineDimExpr) and block > 0 and (periodic or not period)
        require(plain, f"{what} may only use an axis, or an axis floordiv a block size")
        dims.append(Dim(loops[expr.position], block, period))
    stack, rest = unstacked(tuple(dims))
    used = [dim.axis for dim in rest]
    require("g" not in used, f"{what} may only use g for its first dimension")
    require(not whole or stack in ((), G), f"{what} may not divide g")
    names = " and ".join(axes)
    require(len(set(used) & set(axes)) == len(used), f"{what} may only use {names}, once each")
    require(not whole or set(rest) == set(map(Dim, axes)), f"{what} must use all of {names}")
    return tuple(dims)
