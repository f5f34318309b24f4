"""Expressions over M, N and K as ordinary linalg, for IREE to compile."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from compiler_plugin.dialects.indexed import affine_map
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.ir import expressions, tensors
from compiler_plugin.ir.expressions import Accumulator, Expr, Load, Position
from compiler_plugin.ir.values import Int, Val
from compiler_plugin.planning.problem import Dim, Indexing


def evaluate(
    outputs: Sequence[tuple[Expr, Indexing]],
    domain: Indexing,
    shape: Sequence[Int],
    owners: ir.Value | None = None,
) -> list[ir.Value]:
    """A tensor for each expression, computed over `domain`, whose sizes are `shape`.

    `owners` has the group of each row, where G is not in the domain.
    """
    axes = [dim.axis for dim in domain]
    roots = [expr for expr, _ in outputs]
    # IREE tiles floordiv indexing maps wrongly, so coarser blocks are gathered instead.
    mapped = [read for read in expressions.loads(roots) if set(read.index) <= set(domain)]
    mapped = [read for read in mapped if isinstance(read.source.type, ir.RankedTensorType)]

    def map_of(indexing: Indexing) -> ir.AffineMap:
        return affine_map(tuple(Dim(dim.axis) for dim in indexing), axes)

    def position(dim: Dim) -> Val:
        if dim.axis == "g" and owners is not None:
            return Val(tensor.extract(owners, [position(Dim("m")).raw])).to("index") // dim.block
        loop = axes.index(dim.axis)
        return Val(linalg.IndexOp(loop).result) // (dim.block // domain[loop].block)

    def compute(elements: list[Val]) -> list[Val]:
        def leaf(node: Expr) -> Val:
            if isinstance(node, Position):
                return position(Dim(node.where))
            assert isinstance(node, Load)
            if node in mapped:
                value = elements[mapped.index(node)]
            elif node.index:
                value = Val(tensor.extract(node.source, [position(dim).raw for dim in node.index]))
            else:
                value = Val(node.source)
            return value.bitcast(str(node.type))

        return expressions.build(roots, leaf)

    def destination(expr: Expr, indexing: Indexing) -> tuple[ir.Value, ir.AffineMap]:
        sizes = [shape[domain.index(dim)] for dim in indexing]
        return tensors.empty(sizes, expr.type), map_of(indexing)

    inputs = [(read.source, map_of(read.index)) for read in mapped]
    return tensors.generic(inputs, [destination(*each) for each in outputs], compute)


def epilogue(matmul: ScaledMatmul, sums: Expr, owners: ir.Value | None = None) -> list[ir.Value]:
    """The matmul's results, given its sums over K."""
    values = expressions.rewrite(
        matmul.epilogue, lambda node: sums if isinstance(node, Accumulator) else node
    )
    layouts = [result.indexing for result in matmul.results]
    domain = tuple(map(Dim, matmul.result_axes))
    return evaluate(list(zip(values, layouts, strict=True)), domain, matmul.shape(domain), owners)
