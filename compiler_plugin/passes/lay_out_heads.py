"""`lay-out-heads`: an attention's heads are contiguous, and of a size that the kernels take."""

from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin.dialects import attention, evaluation, kernel_ops, marks
from compiler_plugin.dialects.attention import Attention
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.expressions import Load
from compiler_plugin.passes.base import Pass
from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.attention import HEAD_SIZES
from compiler_plugin.spec.tensors import Indexing


@dataclass(frozen=True)
class LayOutHeads(Pass):
    """Have IREE copy each tensor whose features do not come last, or are too few."""

    name = "lay-out-heads"

    def run(self, module: ir.Operation) -> None:
        for op in ops.walk(module, attention.NAME):
            kernel_ops.resolve_sizes(op, work := Attention.read(op))
            with ops.before(op):
                if (laid_out := _laid_out(work)) is not work:
                    built = laid_out.build()
                    marks.note_copies(built)
                    ops.replace(op, [_as_asked(built.result, laid_out, work)])


def _features_last(indexing: Indexing) -> Indexing:
    return tuple(sorted(indexing, key=lambda dim: dim.axis in "de"))


def _laid_out(work: Attention) -> Attention:
    sizes = {axis: work.static_size(axis) or 0 for axis in "de"}
    wanted = {axis: min(n for n in HEAD_SIZES if n >= size) for axis, size in sizes.items()}
    (result,) = work.results
    indexings = [*(data.index for data in work.data), result.indexing]
    if sizes == wanted and all(indexing == _features_last(indexing) for indexing in indexings):
        return work

    def copied(read: Load) -> Load:
        order, source = _features_last(read.index), read.source
        if not order or order[-1].axis not in "de":
            return read
        shape = work.shape(order)
        if order != read.index:
            (source,) = evaluation.evaluate([(read, order)], order, shape)
        if shape[-1] != (padded := ceil_div(wanted[order[-1].axis], order[-1].block)):
            source = tensors.pad_with_zeros(source, [*shape[:-1], padded])
        return replace(read, source=source, index=order)

    results = [replace(result, indexing=_features_last(result.indexing))]
    return work.with_results(results).map_loads(copied)


def _as_asked(value: ir.Value, laid_out: Attention, work: Attention) -> ir.Value:
    """Build the result of `work` from that of `laid_out`."""
    stored, asked = laid_out.results[0].indexing, work.results[0].indexing
    value = tensors.corner(value, work.shape(stored))
    return value if stored == asked else tensors.transposed(value, list(map(asked.index, stored)))
