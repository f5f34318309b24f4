"""`repack`: rewrites an operand before its matmul, where that beats reading it as it is stored."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

from iree.compiler import ir
from iree.compiler.dialects import linalg

from compiler_plugin.analysis.problems import problem_of
from compiler_plugin.dialects import evaluation, indexed
from compiler_plugin.dialects.matmul_reader import matmuls_in
from compiler_plugin.dialects.repacking import K_MAJOR, Repacking
from compiler_plugin.dialects.scaled_matmul import Operand, ScaledMatmul
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.control import check
from compiler_plugin.ir.expressions import Load
from compiler_plugin.ir.values import Val
from compiler_plugin.matching import neighbours
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning import repacking
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.parts.pipelines import LONGEST_BUFFER_ROW
from compiler_plugin.planning.repacking import Repacked
from compiler_plugin.spec.problems import Problem
from compiler_plugin.spec.tensors import Dim, unstacked
from compiler_plugin.targets import Gpu


@dataclass(frozen=True)
class Repack(Pass):
    """Transpose and pad the operands for which the cost model predicts a gain.

    IREE rewrites a constant at compile time. Any other operand costs a pass over it at run time,
    so the matmul gets a note. On AMD, this also checks the length of the rows that result.
    """

    name = "repack"
    target: Gpu
    repack: bool = True
    batch_invariant: bool = False
    config: KernelConfig | None = None

    def run(self, module: ir.Operation) -> None:
        choose = cache(partial(repacking.choose, options=self.options))
        # Matmuls of one block share the copy of an operand.
        rewrite = cache(lambda block, data, k: _rewritten(data, k))
        for op, stored in matmuls_in(module):
            with ops.before(op):
                matmul = replace(stored, lhs=_as_row(stored.lhs), rights=(_as_row(stored.rhs),))
                if self.repack and "g" not in matmul.axes:
                    matmul = _repacked(matmul, choose, partial(rewrite, op.block))
                if self.target.driver == "hip":
                    _check_row_length(matmul, self.target, op)
                if matmul != stored:
                    ops.replace(op, matmul.build().results)


def _as_row(operand: Operand) -> Operand:
    """Reshape an operand that is a single vector to be K-major, which moves no data."""
    data, source = operand.data, operand.data.source
    is_vector = 1 in tensors.static_shape(source)[-2:] and indexed.spec(data).packing == 1
    if data.index[-1].axis == "k" or not is_vector:
        return operand
    (*batch, k, rows), (stack, matrix) = tensors.shape_of(source), unstacked(data.index)
    source = tensors.reshape(source, [*batch, rows, k])
    return replace(operand, data=replace(data, source=source, index=stack + matrix[::-1]))


def _repacked(
    matmul: ScaledMatmul,
    choose: Callable[[Problem, tuple[str, ...]], Repacked],
    rewrite: Callable[[Load, int | None], ir.Value],
) -> ScaledMatmul:
    sides, notes = {"m": matmul.lhs, "n": matmul.rhs}, matmul.notes
    constants = tuple(
        axis for axis, side in sides.items() if neighbours.is_constant(side.data.source)
    )
    way = choose(problem_of(matmul), constants)
    for axis in way.axes:
        data = sides[axis].data
        if axis not in constants:
            name = "lhs" if axis == "m" else "rhs"
            step = "transposed" if way.k == problem_of(matmul).k else f"padded to K = {way.k}"
            notes += (f"{name} is {step} first, which is predicted to beat reading it as stored",)
        data = replace(data, source=rewrite(data, way.k), index=(Dim(axis), Dim("k")))
        sides[axis] = replace(sides[axis], data=data)
    return replace(matmul, lhs=sides["m"], rights=(sides["n"],), notes=notes)


def _rewritten(data: Load, k: int) -> ir.Value:
    """Build a K-major copy of an operand, padded with zeros to `k`."""
    work = Repacking.of(data.source, data.index[-1] == Dim("k"), k)
    if not neighbours.is_constant(data.source):
        return work.build().result
    if indexed.spec(data).packing > 1:
        return _nibbles_transposed(data.source)
    (read,), shape = work.inputs, work.shape(K_MAJOR)
    (rows,) = evaluation.evaluate([(read, K_MAJOR)], K_MAJOR, shape)
    return rows if shape[1] == k else tensors.pad_with_zeros(rows, [shape[0], k])


def _nibbles_transposed(source: ir.Value) -> ir.Value:
    """Transpose packed 4-bit codes. A byte of the result has nibbles of two consecutive rows."""
    k, pairs = tensors.shape_of(source)
    rows = tensors.reshape(source, [k // 2, 2, pairs])
    pair, nibble, byte = map(ir.AffineDimExpr.get, range(3))
    maps = (ir.AffineMap.get(3, 0, [byte, ir.AffineConstantExpr.get(i), pair]) for i in range(2))

    def join(elements: list[Val]) -> list[Val]:
        shift = Val(linalg.IndexOp(nibble.position).result).to("i8") * 4
        return [elements[0] >> shift & 0xF | elements[1] >> shift << 4]

    result = tensors.empty([pairs, 2, k // 2], source.type.element_type)
    outputs = [(result, ir.AffineMap.get_identity(3))]
    (joined,) = tensors.generic([(rows, row_map) for row_map in maps], outputs, join)
    return tensors.reshape(joined, [pairs * 2, k // 2])


def _check_row_length(matmul: ScaledMatmul, target: Gpu, op: ir.Operation) -> None:
    """Check that K lets the 32-bit offsets of AMD's buffer loads reach every row of a tile."""
    widest = max(problem_of(matmul).lhs.bits, problem_of(matmul).rhs.bits)
    limit = LONGEST_BUFFER_ROW * 8 // widest
    check(matmul.size("k") <= limit, op, f"on {target.name}, K can be at most {limit}")
