"""`split-halves`: a matmul whose result is only used as two halves becomes a matmul for each."""

from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin.dialects import indexed, kernel_ops, scaled_matmul
from compiler_plugin.dialects.matmul_reader import read_matmul
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Expr, Load, Position
from compiler_plugin.ir.values import Int, Val
from compiler_plugin.matching import neighbours
from compiler_plugin.matching.tracing import RESHAPES, Generic
from compiler_plugin.passes import fuse_epilogue
from compiler_plugin.passes.base import Pass
from compiler_plugin.spec.tensors import MN, block_along


@dataclass(frozen=True)
class SplitHalves(Pass):
    """Split a gated pair whose weights are stored as one tensor, so that `merge` can pair them."""

    name = "split-halves"

    def run(self, module: ir.Operation) -> None:
        changed = False
        for op in ops.walk(module, scaled_matmul.NAME):
            if slices := _slices_after(op):
                fuse_epilogue.fuse(op)
                _split(slices)
                changed = True
        if changed:
            ops.run_upstream(module, "canonicalize", "cse")


def _slices_after(matmul: ir.Operation) -> list[ir.Operation] | None:
    """The two equal slices, left first, that are the only uses of a matmul's result.

    Elementwise ops and reshapes may come in between.
    """
    seen, pending, ends = {matmul}, [matmul], list[ir.Operation]()
    while pending:
        for user in {user for result in pending.pop().results for user in ops.users(result)} - seen:
            seen.add(user)
            generic = Generic.of(user)
            if generic.is_elementwise if generic else user.name in RESHAPES:
                pending.append(user)
            elif user.name != "tensor.dim":
                ends.append(user)
    if [end.name for end in ends] != ["tensor.extract_slice"] * 2:
        return None
    ends.sort(key=lambda end: list(end.attributes["static_offsets"]))
    return ends if ends[0].result.type == ends[1].result.type else None


def _split(slices: list[ir.Operation]) -> None:
    (left, right), whole = slices, slices[0].operands[0]
    op = ops.producer(neighbours.unshaped(whole), scaled_matmul.NAME)
    if op is None or right.operands[0] != whole or not op.block == left.block == right.block:
        return
    matmul = read_matmul(op)
    n = matmul.static_size("n")
    if not n or n % 2 or [result.indexing for result in matmul.results] != [MN]:
        return
    firsts, half = {left: 0, right: n // 2}, n // 2
    with ops.before(left if left.is_before_in_block(right) else right), op.location:
        *rows, columns = map(kernel_ops.traced, tensors.shape_of(whole))
        if columns != n or not all(_takes(*pair, [*rows, half]) for pair in firsts.items()):
            return
        if not all(_can_halve(operand, half) for operand in matmul.operands):
            return
        halves = [_half(matmul, first, half).build().result for first in firsts.values()]
        shaped = [tensors.reshape(value, [*rows, half]) for value in halves]
    for user, value in zip(slices, shaped, strict=True):
        ops.replace(user, [value])
    kernel_ops.resolve_sizes(op, matmul)
    views = [later for later in neighbours.following(op) if later.name in RESHAPES]
    neighbours.erase_unused([op, *views])


def _can_halve(read: Load, half: int) -> bool:
    """Whether each half of a tensor along N is contiguous in memory."""
    stored = indexed.spec(read).stored_indexing
    block = block_along(stored, "n")
    return block is None or (stored[0].axis == "n" and half % block == 0)


def _takes(slice: ir.Operation, first: int, shape: list[Int]) -> bool:
    """Whether a slice of this shape starts at the column `first` of the first row."""
    offsets, sizes, strides = (
        list(slice.attributes[f"static_{name}"]) for name in ("offsets", "sizes", "strides")
    )
    if offsets != [0] * (len(shape) - 1) + [first] or set(strides) != {1}:
        return False
    dynamic = iter(slice.opview.sizes)
    taken = [size if size >= 0 else kernel_ops.traced(Val(next(dynamic))) for size in sizes]
    return slice.result.type.rank == len(shape) and all(map(tensors.is_same_size, taken, shape))


def _half(matmul: ScaledMatmul, first: int, count: int) -> ScaledMatmul:
    """The matmul that computes only `count` columns, from the column `first`."""

    def cut(read: Load) -> Load:
        block = block_along(indexed.spec(read).stored_indexing, "n")
        if block is None:
            return read
        shape = [count // block, *tensors.shape_of(read.source)[1:]]
        return replace(read, source=tensors.corner(read.source, shape, first // block))

    def shift(node: Expr) -> Expr:
        if isinstance(node, Position) and node.where == "n":
            return expressions.binary("arith.addi", node, expressions.literal(first, node.type))
        return cut(node) if isinstance(node, Load) else node

    part = matmul.rhs.map_parts(cut)
    return replace(matmul, rights=(part,)).with_epilogue(
        expressions.rewrite(matmul.epilogue, shift)
    )
