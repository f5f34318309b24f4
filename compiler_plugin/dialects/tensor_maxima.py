"""The maximum of a whole tensor, which no one workgroup sees, as two kernels.

The first leaves a maximum for each of many blocks, and a single workgroup then takes theirs. That
needs no atomics, no memory that starts as zero, and no state between launches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from iree.compiler import ir

from compiler_plugin.dialects import maxima
from compiler_plugin.dialects.computation import Computation, Result
from compiler_plugin.dialects.indexed import load
from compiler_plugin.dialects.quantiser import Quantiser
from compiler_plugin.ir import expressions, tensors
from compiler_plugin.ir.expressions import Apply, Expr
from compiler_plugin.spec.tensors import Dim, Indexing

C = TypeVar("C", bound=Computation)


@dataclass(frozen=True)
class InParts(Generic[C]):
    """Only the scalar results of `whole` may use a maximum of the tensor."""

    whole: C
    #: The blocks that the first kernel can reduce.
    block: Indexing

    @property
    def _maxima(self) -> list[Apply]:
        return [each for each in maxima.within(self.whole.epilogue) if not maxima.block_of(each)]

    @property
    def first(self) -> C:
        kept = [each for each in self.whole.results if each.indexing]
        parts = [Result(maxima.over(each, self.block), self.block) for each in self._maxima]
        return self.whole.with_results([*kept, *parts])

    def second(self, first_results: Sequence[ir.Value]) -> Quantiser:
        """For the scalar results."""
        count = tensors.product(self.whole.shape(self.block))
        combined: dict[Expr, Expr] = {}
        for maximum, parts in zip(self._maxima, first_results[-len(self._maxima) :], strict=True):
            row = load(tensors.reshape(parts, [count]), (Dim("n"),))
            combined[maximum] = maxima.block_max(row, maxima.combiner_of(maximum), ())
        scalars = [each.value for each in self.whole.results if not each.indexing]
        return Quantiser(tuple(Result(v, ()) for v in expressions.substitute(scalars, combined)))

    def results(self, first: Sequence[ir.Value], second: Sequence[ir.Value]) -> list[ir.Value]:
        """Those of `whole`, in its order."""
        kept, scalars = iter(first), iter(second)
        return [next(kept if each.indexing else scalars) for each in self.whole.results]
