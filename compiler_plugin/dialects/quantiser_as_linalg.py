"""A quantiser of a batch as plain linalg, for a CPU. Its blocks have a size along M and N."""

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from compiler_plugin.dialects import evaluation, indexed, reductions
from compiler_plugin.dialects.quantiser import Quantiser
from compiler_plugin.ir import expressions, tensors
from compiler_plugin.ir.expressions import Apply, Expr
from compiler_plugin.ir.values import Val, apply, constant, minimum
from compiler_plugin.spec.tensors import MN, G


def expand(work: Quantiser) -> list[ir.Value]:
    maxima: dict[Expr, Expr] = {m: _maxima(work, m) for m in reductions.within(work.epilogue)}
    results = work.with_epilogue(expressions.substitute(work.epilogue, maxima)).results
    return [
        evaluation.evaluate([(r.value, r.indexing)], r.indexing, work.shape(r.indexing))[0]
        for r in results
    ]


def _maxima(work: Quantiser, maximum: Apply) -> Expr:
    blocks, shape = G + reductions.block_of(maximum), work.shape(G + MN)
    (values,) = evaluation.evaluate([(maximum.operands[0], G + MN)], G + MN, shape)
    values, sizes = tensors.barrier(values), [dim.block for dim in blocks[1:]]

    def step(elements: list[Val]) -> list[Val]:
        group, *counters = (Val(linalg.IndexOp(loop).result) for loop in range(5))
        # A last block that is partial takes its last row or column again.
        steps = zip(counters[:2], counters[2:], sizes, shape[1:], strict=True)
        position = [minimum(block * size + own, end - 1).raw for block, own, size, end in steps]
        value = Val(tensor.extract(values, [group.raw, *position]))
        return [apply(reductions.combiner_of(maximum), elements[-1], value)]

    loops = ir.AffineMap.get_identity(5)
    start = tensors.filled(work.shape(blocks), constant(reductions.identity_of(maximum), "f32"))
    # The input only gives the loops within a block their sizes.
    window = tensors.empty(sizes, maximum.type), loops.get_minor_submap(2)
    (result,) = tensors.generic([window], [(start, loops.get_major_submap(3))], step, 2)
    return indexed.load(tensors.barrier(result), blocks)
