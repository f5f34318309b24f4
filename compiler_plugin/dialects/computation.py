"""The base of the ops that become kernels, whose results over M and N a scalar region gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from iree.compiler import ir

from compiler_plugin import rounding
from compiler_plugin.dialects import halves, reductions, scaling
from compiler_plugin.errors import CompileError
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Apply, Expr, Load, Position
from compiler_plugin.ir.values import Int, Val, apply, ceil_div
from compiler_plugin.spec.tensors import MN, Dim, Indexing, TensorSpec

#: The op that casts to FP8 with saturation: overflow gives the largest finite value, and NaN stays.
SATURATE = "fp8.saturate"


@dataclass(frozen=True)
class Result:
    """One result of an op: the expression for an element, and how its tensor is indexed."""

    #: The element's expression. Its leaves are `Accumulator`s, `Load`s that are indexed by M and N,
    #: and `Position`s along M or N.
    value: Expr
    #: The tensor's indexing. It may use blocks, or omit an axis, only where the value is constant.
    indexing: Indexing = MN

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec.of(str(self.value.type), self.indexing)

    @property
    def is_matrix(self) -> bool:
        """Whether the result has a value for each row and column, and not one for each block."""
        return set(self.spec.indexing) == set(MN)


class Computation(ABC):
    """An op that becomes a kernel, as an immutable value.

    Subclasses are frozen dataclasses. A pass reads an op into one, changes it, and builds it again.
    """

    #: What messages call the op.
    noun: ClassVar[str]

    results: tuple[Result, ...]

    @property
    @abstractmethod
    def axes(self) -> Sequence[str]: ...

    @property
    @abstractmethod
    def operands(self) -> list[Load]:
        """The tensors that the op reads, in the order of its operands."""

    @abstractmethod
    def static_size(self, axis: str) -> int | None: ...

    @abstractmethod
    def size(self, axis: str) -> Int: ...

    @abstractmethod
    def build(self) -> ir.Operation: ...

    @property
    def weights(self) -> int:
        """The number of right operands, whose sums lie side by side in a tile."""
        return 1

    @property
    def epilogue(self) -> list[Expr]:
        return [result.value for result in self.results]

    @property
    def inputs(self) -> list[Load]:
        return expressions.loads(self.epilogue)

    def shape(self, indexing: Indexing) -> list[Int]:
        """The shape of a tensor that has this indexing."""
        return [dim.period or ceil_div(self.size(dim.axis), dim.block) for dim in indexing]

    def with_results(self, results: Sequence[Result]) -> Self:
        return replace(self, results=tuple(results))  # type: ignore[type-var]

    def with_epilogue(self, values: Sequence[Expr]) -> Self:
        pairs = zip(self.results, values, strict=True)
        return self.with_results([Result(value, old.indexing) for old, value in pairs])

    def result_types(self) -> list[ir.Type]:
        def shape(indexing: Indexing) -> list[int]:
            sizes = [(self.static_size(dim.axis), dim.block) for dim in indexing]
            dynamic = ir.ShapedType.get_dynamic_size()
            return [
                dynamic if size is None else rounding.ceil_div(size, block) for size, block in sizes
            ]

        return [ir.RankedTensorType.get(shape(r.indexing), r.value.type) for r in self.results]


class SizedByTensors(Computation):
    """An op whose size along an axis is that of a tensor which spans it, or else 1."""

    @property
    @abstractmethod
    def data(self) -> Sequence[Load]:
        """The operands that give the sizes."""

    def _dimension(self, axis: str) -> tuple[ir.Value, int] | None:
        """A tensor and its dimension that spans `axis`. A static one is preferred."""
        spans = [(r.source, r.index.index(Dim(axis))) for r in self.data if Dim(axis) in r.index]
        return min(spans, key=lambda s: tensors.static_shape(s[0])[s[1]] is None, default=None)

    def static_size(self, axis: str) -> int | None:
        span = self._dimension(axis)
        return tensors.static_shape(span[0])[span[1]] if span else 1

    def size(self, axis: str) -> Int:
        span = self._dimension(axis)
        return tensors.size_of(*span) if span else 1


def require(condition: object, message: str) -> None:
    if not condition:
        raise CompileError(message)


def build_epilogue(op: ir.Operation, leaves: Sequence[Expr], values: Sequence[Expr]) -> None:
    """Build `values` in the op's first region, which takes an argument for each of `leaves`."""
    with ops.inside(op.regions[0], *(node.type for node in leaves)) as arguments:
        bound: Mapping[Expr, Val] = dict(zip(leaves, map(Val, arguments), strict=True))

        def leaf(node: Expr) -> Val:
            if isinstance(node, Position):
                return apply("fp8.index", type=node.type, axis=node.where)
            return bound[node]

        ops.create("fp8.yield", [value.raw for value in expressions.build(values, leaf)])


def read_epilogue(op: ir.Operation, leaves: Sequence[Expr], axes: str = "mn") -> list[Expr]:
    """Verify an op's first region, whose arguments stand for `leaves`, and read what it yields."""
    block = ops.body(op)
    expected = [leaf.type for leaf in leaves]
    names = ", ".join(map(str, expected))
    require(list(block.arguments.types) == expected, f"its epilogue must take ({names})")
    known = dict(zip(block.arguments, leaves, strict=True))

    def expression(value: ir.Value) -> Expr:
        if value not in known:
            # The canonicaliser moves constants out of regions.
            constant = ops.producer(value, "arith.constant")
            require(constant, "its epilogue may only use its own arguments, and constants")
            known[value] = Apply.of(constant, ())
        return known[value]

    inner = ops.children(block)
    require(inner and inner[-1].name == "fp8.yield", "its epilogue must end in fp8.yield")
    for child in inner[:-1]:
        if child.name == "fp8.index":
            axis = getattr(ops.attributes_of(child).get("axis"), "value", None)
            well_formed = axis in list(axes) and list(map(str, child.results.types)) == ["index"]
            require(well_formed, 'fp8.index takes axis = "m" or "n", and gives an index')
            known[child.result] = Position(child.result.type, axis)
        else:
            is_ours = child.name in (*reductions.NAMES, *halves.NAMES, scaling.NAME, SATURATE)
            require(is_ours or Apply.accepts(child), f"its epilogue may not use {child.name}")
            require(len(child.results) == 1, f"{child.name} gives one result")
            known[child.result] = node = Apply.of(child, map(expression, child.operands))
            is_valid = child.name != scaling.NAME or scaling.is_well_formed(node)
            require(
                is_valid, f"{scaling.NAME} takes an f32 and f32 factors, of which 'divisors' divide"
            )
    return [expression(value) for value in inner[-1].operands]
