"""`expand-blocks`: what is left to IREE reads its block scales from tensors of the full size."""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import affine, linalg, tensor

from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Val, constant
from compiler_plugin.passes.base import Pass


@dataclass(frozen=True)
class ExpandBlocks(Pass):
    """Expand block scales to full size, since IREE miscompiles indexing maps that divide."""

    name = "expand-blocks"

    def run(self, module: ir.Operation) -> None:
        for op in ops.walk_host(module, "linalg.generic"):
            maps = [map.value for map in op.attributes["indexing_maps"]]
            for number in range(len(op.opview.inputs) if len(op.results) else 0):
                if any(_divides(expr) for expr in maps[number].results):
                    with ops.before(op):
                        op.operands[number], maps[number] = _expanded(op, number, maps)
            op.attributes["indexing_maps"] = ops.attribute(maps)


def gather_in_body(op: ir.Operation) -> None:
    """Make `op` extract its block scales in its own body, for where no tensor can be added."""
    maps, block = [attribute.value for attribute in op.attributes["indexing_maps"]], ops.body(op)
    for number, map in enumerate(maps[: len(op.opview.inputs)]):
        if any(_divides(expr) for expr in map.results):
            source, argument = op.operands[number], block.arguments[number]
            with ir.InsertionPoint.at_block_begin(block), op.location:
                counters = [linalg.IndexOp(loop).result for loop in range(map.n_dims)]
                argument.replace_all_uses_with(_gathered(source, map, counters))
            with ops.before(op):  # an unused scalar, which the canonicaliser drops
                op.operands[number] = constant(0, argument.type).raw
            maps[number] = ir.AffineMap.get(map.n_dims, 0, [])
    op.attributes["indexing_maps"] = ops.attribute(maps)


def _gathered(source: ir.Value, map: ir.AffineMap, counters: list[ir.Value]) -> ir.Value:
    index = [affine.apply(ir.AffineMap.get(map.n_dims, 0, [e]), counters) for e in map.results]
    return tensor.extract(source, index)


def _divides(expr: ir.AffineExpr) -> bool:
    if isinstance(expr, ir.AffineAddExpr | ir.AffineMulExpr):
        return _divides(expr.lhs) or _divides(expr.rhs)
    return isinstance(expr, ir.AffineBinaryExpr)


def _expanded(
    op: ir.Operation, number: int, maps: list[ir.AffineMap]
) -> tuple[ir.Value, ir.AffineMap]:
    """Expand an input to a dimension for each loop that it varies with, and give its new map."""
    source, map = op.operands[number], maps[number]
    used = sorted(set().union(*(tensors.loops_of(expr) for expr in map.results)))
    dims = [ir.AffineDimExpr.get(loop) for loop in used]

    def element(_: list[Val]) -> list[Val]:
        counters = [
            linalg.IndexOp(used.index(loop) if loop in used else 0).result
            for loop in range(map.n_dims)
        ]
        return [Val(_gathered(source, map, counters))]

    whole = tensors.empty([tensors.extent(op, maps, dim) for dim in dims], source.type.element_type)
    (whole,) = tensors.generic([], [(whole, ir.AffineMap.get_identity(len(dims)))], element)
    # IREE would fuse the gather into a reduction, which it then cannot distribute on a GPU.
    return tensors.barrier(whole), ir.AffineMap.get(map.n_dims, 0, dims)
