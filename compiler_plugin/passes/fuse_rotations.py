"""`fuse-rotations`: a rotary embedding moves into the epilogue of the matmul that it follows."""

from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin.analysis.problems import problem_of
from compiler_plugin.dialects import halves, kernel_ops, reductions
from compiler_plugin.dialects.matmul_reader import matmuls_in
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.expressions import Expr
from compiler_plugin.ir.values import Val
from compiler_plugin.matching import digits
from compiler_plugin.matching.digits import Index
from compiler_plugin.matching.epilogues import Fusion
from compiler_plugin.matching.tracing import Opaque
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning import selection
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.spec.tensors import MN, Indexing
from compiler_plugin.targets import Gpu


@dataclass(frozen=True)
class FuseRotations(Pass):
    """Fuse ops that take each head's halves apart and join them again, where that gains.

    Only some tiles give a thread both halves, so the cost model decides.
    """

    name = "fuse-rotations"
    target: Gpu
    batch_invariant: bool = False
    config: KernelConfig | None = None

    def run(self, module: ir.Operation) -> None:
        if not ops.walk(module, "tensor.concat"):
            return
        for op, matmul in matmuls_in(module):
            problem = problem_of(matmul)
            if "g" in matmul.axes or problem.zeros or reductions.within(matmul.epilogue):
                continue
            fusion = _Rotation(op, matmul)
            fusion.scan()
            if fusion.is_whole:
                fused = problem_of(fusion.fused_matmul)
                if fused.halved and selection.merging_pays([problem], fused, self.options):
                    fusion.rebuild()
        ops.run_upstream(module, "canonicalize", "cse")


class _Rotation(Fusion):
    """A fusion that also passes through halves of the heads, and through transposes.

    The index of a half lacks the digit that says which half of its head an element is in.
    """

    has_periods = True

    @property
    def is_whole(self) -> bool:
        """Whether each tensor that must be written has all of the elements, in some order."""
        return all(self._order(value) is not None for value in self.stored)

    def _order(self, value: ir.Value) -> list[int] | None:
        """The order of a tensor's dimensions in which it is the row-major matrix, if any is."""

        def significance(dimension: int) -> tuple[str, int]:
            first = self.indices[value][dimension][:1]
            return (self.axes.axis_of(first[0].loop) or "", -first[0].step) if first else ("", 0)

        order = sorted(range(len(self.indices[value])), key=significance)
        whole = digits.flatten(loop.digits for axis in "mn" for loop in self.axes.loops[axis])
        return order if digits.flatten(self.indices[value][d] for d in order) == whole else None

    def _can_hold(self, index: Index) -> bool:
        return True

    def _layout(self, value: ir.Value) -> Indexing:
        return MN

    def _shaped(self, result: ir.Value, like: ir.Value) -> ir.Value:
        order, shape = self._order(like) or [], tensors.shape_of(like)
        moved = [dimension for dimension in order if shape[dimension] != 1]
        if moved == sorted(moved):
            return tensors.reshape(result, shape)
        return tensors.transposed(tensors.reshape(result, [shape[d] for d in order]), order)

    def _read(self, op: ir.Operation) -> list[tuple[Expr, Index]]:
        if op.name not in ("tensor.extract_slice", "tensor.concat"):
            return super()._read(op)
        sources = list(op.operands)[: 2 if op.name == "tensor.concat" else 1]
        indices = {self.indices.get(source) for source in sources}
        index = indices.pop()
        if indices or not index or op.result.type.rank != len(index):
            raise Opaque("it mixes the result with another tensor")
        *rows, last = index
        is_columns = len(last) == 1 and self.axes.axis_of(last[0].loop) == "n"
        if not (is_columns and last[0].step == 1 and last[0].extent):
            raise Opaque("its last dimension is not a run of columns")
        values, length = list(map(self._value, sources)), last[0].extent
        if op.name == "tensor.extract_slice":
            value, length = halves.half(values[0], length, _which_half(op)), length // 2
        elif len(op.operands) == 2 and op.attributes["dim"].value == len(rows):
            value, length = halves.join(values[0], values[1], 2 * length), 2 * length
        else:
            raise Opaque("it does not join two halves")
        return [(value, (*rows, (replace(last[0], extent=length),)))]


def _which_half(slice: ir.Operation) -> int:
    """The number of the half of its last dimension that a slice takes."""
    *rows, columns = tensors.shape_of(slice.operands[0])
    *kept, half = tensors.static_shape(slice.result)
    *above, first = slice.attributes["static_offsets"]
    dynamic = iter(slice.opview.sizes)
    taken = [Val(next(dynamic)) if size is None else size for size in kept]
    sizes = (map(kernel_ops.traced, shape) for shape in (rows, taken))
    has_rows = not any(above) and all(map(tensors.is_same_size, *sizes))
    is_half = isinstance(half, int) and columns == 2 * half and first in (0, half)
    if not (has_rows and is_half and set(slice.attributes["static_strides"]) == {1}):
        raise Opaque("it is not one half of each row")
    return int(first > 0)
