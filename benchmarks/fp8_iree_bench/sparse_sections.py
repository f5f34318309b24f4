"""The benchmark's measurements of 2:4 sparse weights."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from compiler_plugin.layers import Matmul
from fp8_iree.measure import timing
from fp8_iree.measure.tables import Row
from fp8_iree.quant.sparsity import compress_2to4
from fp8_iree.runtime.program import Program
from fp8_iree_bench import peers
from fp8_iree_bench.cases import Case
from fp8_iree_bench.checking import BoundCall
from fp8_iree_bench.gpu_sections import Section
from fp8_iree_bench.operands import Operands

_SHAPES = ((8192, 8192, 8192), (4096, 4096, 4096), (512, 8192, 8192), (16, 8192, 8192))
#: The algorithm numbers to try. cuSPARSELt has fewer, and refuses the rest.
_ALGORITHMS = range(64)


@dataclass(frozen=True)
class SparseCase(Case):
    @property
    def matmul(self) -> Matmul:
        return super().matmul.sparse


class PrunedOperands(Operands):
    """Operands in which `b` keeps only the two largest elements of each four."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        torch = timing.torch_on_gpu()
        groups = self.b.float().view(-1, 4)
        smallest = groups.abs().argsort(dim=1)[:, :2]
        self.b = groups.scatter(1, smallest, 0).view(self.b.shape).to(self.b.dtype)
        self.values, self.metadata = (
            torch.from_numpy(array.view("int8")).cuda() for array in compress_2to4(self.b.cpu())
        )

    def bind_sparse(self, program: Program) -> BoundCall:
        inputs = [self.a, self.values.view(self.b.dtype), self.a_scale, self.b_scale, self.metadata]
        return BoundCall(program, inputs, self.empty_result())


@dataclass(frozen=True)
class SparseWeights(Section):
    """Our sparse kernel beside our dense one, and beside cuSPARSELt, which applies no scales.

    Zeros take less energy, so the dense kernel is timed on the weights before and after pruning.
    """

    def trials(self) -> Sequence[tuple[Case, ...]]:
        cases = product(_SHAPES, ("row-fast", "row-precise"))
        return [(SparseCase(*fields), Case(*fields)) for fields in cases]

    def measure(self, *cases: Case) -> Row:
        sparse, dense = cases
        pruned = PrunedOperands(dense)
        ours = pruned.bind_sparse(sparse.compile(self.target))
        pruned.check(ours.afresh(), "fp8_iree's sparse kernel")
        calls: dict[str, peers.Call] = {
            "ours": ours,
            "dense": self._checked(Operands(dense)),
            "dense_pruned": self._checked(pruned),
        }
        # It has no choice of accumulation mode, and the search takes seconds.
        if dense.accumulate == "fast" and (best := best_cusparselt(pruned)):
            calls["cusparselt"] = best
        times = timing.microseconds_by_name(calls)
        return dense.label | times | {"speedup": times["dense"] / times["ours"]}


def best_cusparselt(operands: PrunedOperands) -> peers.Call | None:
    """The fastest of cuSPARSELt's algorithms, in either layout of the result."""
    torch = timing.torch_on_gpu()
    if not torch.backends.cusparselt.is_available():
        return None
    compressed = torch._cslt_compress(operands.b)

    def multiply(algorithm: int, by_rows: bool) -> Any:
        options = {"out_dtype": operands.dtype, "transpose_result": by_rows, "alg_id": algorithm}
        result = torch._cslt_sparse_mm(compressed, operands.a.T, **options)
        return result if by_rows else result.T

    calls = []
    for call in (partial(multiply, *choice) for choice in product(_ALGORITHMS, (False, True))):
        with suppress(RuntimeError):
            call()
            calls.append(call)
    if not calls:
        return None
    times = timing.kernel_microseconds(calls, launches=3)
    best = calls[times.index(min(times))]
    operands.check_peer(best() * operands.a_scale[:, None] * operands.b_scale, "cuSPARSELt")
    return best
