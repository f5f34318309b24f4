"""The ops that take a mixture of experts' tokens to their experts, and their results back.

    %ends, %tokens, %places = "fp8.route"(%experts)
        : (tensor<?x8xi64>) -> (tensor<128xi32>, tensor<?xi32>, tensor<?x8xi32>)
    %rows = "fp8.gather"(%x, %tokens) : (tensor<?x64xbf16>, tensor<?xi32>) -> tensor<?x64xbf16>
    %y = "fp8.combine"(%rows, %places, %weights) : (...) -> tensor<?x64xbf16>

Each of M tokens chooses K of the E experts, and each such choice gets one of S = M x K rows.
The PyTorch interface builds these ops. No kernel checks the rows that `fp8.route` gives it.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

from iree.compiler import ir

from compiler_plugin.dialects import indexed
from compiler_plugin.dialects.computation import Result, SizedByTensors
from compiler_plugin.ir import ops
from compiler_plugin.ir.expressions import Accumulator, Load
from compiler_plugin.ir.values import Int
from compiler_plugin.spec.tensors import Dim

NAMES = ROUTE, GATHER, COMBINE = "fp8.route", "fp8.gather", "fp8.combine"
#: The place of a choice that names no expert.
NOWHERE = -1


def _load(source: ir.Value, axes: str) -> Load:
    return indexed.load(source, tuple(map(Dim, axes[: source.type.rank])))


def _result(element: ir.Type, axes: str) -> Result:
    return Result(Accumulator(element), tuple(map(Dim, axes)))


@dataclass(frozen=True)
class Routing(SizedByTensors):
    """One of these ops as a value. Its sizes are those of the tensors that it reads."""

    name: ClassVar[str]

    reads: tuple[Load, ...]
    results: tuple[Result, ...]

    @property
    def operands(self) -> list[Load]:
        return list(self.reads)

    @property
    def axes(self) -> list[str]:
        indexings = [read.index for read in self.reads] + [r.indexing for r in self.results]
        return sorted({dim.axis for indexing in indexings for dim in indexing})

    @property
    def data(self) -> list[Load]:
        return self.operands

    def build(self) -> ir.Operation:
        return ops.create(self.name, [read.source for read in self.reads], self.result_types())


@dataclass(frozen=True)
class Route(Routing):
    """Sorts the choices by expert. A number that is no expert's sorts last.

    It gives the row at which each expert's rows end, each row's token, and each choice's row.
    """

    name, noun = ROUTE, "routing"

    experts: int

    @classmethod
    def of(cls, choices: ir.Value, experts: int) -> Self:
        results = (_result(ops.type_named("i32"), axes) for axes in ("e", "s", "mk"))
        return cls((_load(choices, "mk"),), tuple(results), experts)

    def static_size(self, axis: str) -> int | None:
        if axis == "s":
            m, k = map(self.static_size, "mk")
            return m and k and m * k
        return self.experts if axis == "e" else super().static_size(axis)

    def size(self, axis: str) -> Int:
        if axis == "s":
            return self.size("m") * self.size("k")
        return self.experts if axis == "e" else super().size(axis)


class Gather(Routing):
    """Gives each row its token's row of a matrix, or its element of a vector."""

    name, noun = GATHER, "gather"

    @classmethod
    def of(cls, source: ir.Value, tokens: ir.Value) -> Self:
        result = _result(source.type.element_type, "sn"[: source.type.rank])
        return cls((_load(source, "mn"), _load(tokens, "s")), (result,))


class Combine(Routing):
    """Adds up each token's rows, each times its weight, in f32 and in the order of its choices."""

    name, noun = COMBINE, "combination"

    @classmethod
    def of(cls, rows: ir.Value, places: ir.Value, weights: ir.Value) -> Self:
        reads = _load(rows, "sn"), _load(places, "mk"), _load(weights, "mk")
        return cls(reads, (_result(rows.type.element_type, "mn"),))


def read(op: ir.Operation) -> Routing:
    if op.name == ROUTE:
        return Route.of(op.operands[0], op.results[0].type.shape[0])
    return Gather.of(*op.operands) if op.name == GATHER else Combine.of(*op.operands)
