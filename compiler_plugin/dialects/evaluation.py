"""Builds expressions over M, N and K as ordinary linalg, for IREE to compile."""

import math
from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from compiler_plugin.dialects.indexed import affine_map
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.dialects.scaling import Factor, Scaled
from compiler_plugin.ir import exponents, expressions, ops, tensors
from compiler_plugin.ir.expressions import Accumulator, Expr, Load, Position
from compiler_plugin.ir.values import Int, Val, apply, constant
from compiler_plugin.spec.formats import WIDE_SCALE
from compiler_plugin.spec.tensors import Dim, Indexing


def evaluate(
    outputs: Sequence[tuple[Expr, Indexing]],
    domain: Indexing,
    shape: Sequence[Int],
    row_groups: ir.Value | None = None,
) -> list[ir.Value]:
    """Build a tensor for each expression, computed over `domain`, whose sizes are `shape`.

    `row_groups` holds the group of each row, for a grouped matmul whose domain lacks G.
    """
    roots, types = [expr for expr, _ in outputs], [(expr.type, at) for expr, at in outputs]
    return combine(roots, list, types, domain, shape, row_groups)


def summed(term: Expr, domain: Indexing, shape: Sequence[Int]) -> Load:
    """Build the sums of `term` over the last axis of `domain`."""
    return reduced(term, domain, shape, "arith.addi" if str(term.type) == "i32" else "arith.addf")


def reduced(
    term: Expr, domain: Indexing, shape: Sequence[Int], combiner: str, start: float = 0
) -> Load:
    """Build the reductions of `term` over the last axis of `domain`, by the op `combiner`."""
    outputs = [(term.type, domain[:-1])]
    (result,) = combine([term], list, outputs, domain, shape, reduction=(combiner, start))
    return Load(term.type, result, domain[:-1])


def combine(
    roots: Sequence[Expr],
    finish: Callable[[list[Val]], list[Val]],
    outputs: Sequence[tuple[ir.Type, Indexing]],
    domain: Indexing,
    shape: Sequence[Int],
    row_groups: ir.Value | None = None,
    reduction: tuple[str, float] | None = None,
) -> list[ir.Value]:
    """Like `evaluate`, but store the values that `finish` computes from those of `roots`.

    With a `reduction`, which is an op and its first value, the one output lacks the last axis.
    """
    axes = [dim.axis for dim in domain]
    # IREE tiles floordiv indexing maps wrongly, so coarser blocks are gathered instead.
    mapped = [read for read in expressions.loads(roots) if set(read.index) <= set(domain)]
    mapped = [read for read in mapped if isinstance(read.source.type, ir.RankedTensorType)]

    def map_of(indexing: Indexing) -> ir.AffineMap:
        return affine_map(tuple(Dim(dim.axis) for dim in indexing), axes)

    def position(dim: Dim) -> Val:
        if dim.axis == "g" and row_groups is not None:
            return (
                Val(tensor.extract(row_groups, [position(Dim("m")).raw])).to("index") // dim.block
            )
        loop = axes.index(dim.axis)
        common = math.gcd(dim.block, domain[loop].block)
        return (
            Val(linalg.IndexOp(loop).result)
            * (domain[loop].block // common)
            // (dim.block // common)
        )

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

        values = finish(expressions.build(roots, leaf))
        return [apply(reduction[0], elements[-1], values[0])] if reduction else values

    def destination(element: ir.Type, indexing: Indexing) -> tuple[ir.Value, ir.AffineMap]:
        sizes = [shape[domain.index(dim)] for dim in indexing]
        if reduction:
            return tensors.filled(sizes, constant(reduction[1], element)), map_of(indexing)
        return tensors.empty(sizes, element), map_of(indexing)

    inputs = [(read.source, map_of(read.index)) for read in mapped]
    results = [destination(*output) for output in outputs]
    return tensors.generic(inputs, results, compute, bool(reduction))


def epilogue(
    matmul: ScaledMatmul, sums: Expr, row_groups: ir.Value | None = None
) -> list[ir.Value]:
    """Build a matmul's results from its sums over K, which may be f64 if f32 lacks the range."""
    narrow = expressions.resize(sums, "f32") if str(sums.type) == "f64" else sums

    def expand(node: Expr) -> Expr:
        if scaled := Scaled.read(node):
            return scaled.in_f64(sums if scaled.value is narrow else scaled.value)
        return narrow if isinstance(node, Accumulator) else node

    values = expressions.rewrite(matmul.epilogue, expand)
    layouts = [result.indexing for result in matmul.results]
    domain = tuple(map(Dim, matmul.result_axes))
    return evaluate(
        list(zip(values, layouts, strict=True)), domain, matmul.shape(domain), row_groups
    )


def wide_product(factors: Sequence[Factor], domain: Indexing, shape: Sequence[Int]) -> Load:
    """Build a tensor over `domain` that holds the product of the factors, as a `WIDE_SCALE`."""

    def pack(values: list[Val]) -> list[Val]:
        pairs = list(zip(values, factors, strict=True))
        above, below = ([x for x, f in pairs if f.divides == side] for side in (False, True))
        return [exponents.to_wide_scale(exponents.product(above, below))]

    element = ops.type_named(WIDE_SCALE)
    roots = [expressions.resize(factor.expr, "f32") for factor in factors]
    (tensor,) = combine(roots, pack, [(element, domain)], domain, shape)
    return Load(element, tensor, domain)
