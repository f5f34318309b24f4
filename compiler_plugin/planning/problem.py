"""A scaled matmul as plain data: all that choosing a kernel may depend on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from compiler_plugin.formats import ELEMENT_BYTES

AXES = ("m", "n", "k")
OTHER_AXIS = {"m": "n", "n": "m", "k": "k"}

#: Scale blocks along K are whole multiples of the shortest 8-bit matrix instruction.
SCALE_BLOCK_MULTIPLE = 32


@dataclass(frozen=True)
class Dim:
    """A tensor dimension that is indexed by `axis // block`."""

    axis: str
    block: int = 1

    def __str__(self) -> str:
        return self.axis if self.block == 1 else f"{self.axis}/{self.block}"


#: How a row-major tensor is indexed. `()` is a scalar and `(Dim("n"),)` one value a column.
Indexing = tuple[Dim, ...]

MN: Indexing = (Dim("m"), Dim("n"))


def transpose(indexing: Indexing) -> Indexing:
    return tuple(replace(dim, axis=OTHER_AXIS[dim.axis]) for dim in indexing)


def block_along(indexing: Indexing, axis: str) -> int | None:
    """How many neighbours along `axis` share an element, or `None` if they all do."""
    return next((dim.block for dim in indexing if dim.axis == axis), None)


@dataclass(frozen=True)
class TensorSpec:
    element: str
    indexing: Indexing

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.element]

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(dim.axis for dim in self.indexing)

    def transposed(self) -> TensorSpec:
        return replace(self, indexing=transpose(self.indexing))

    def __str__(self) -> str:
        return f"{self.element}[{','.join(map(str, self.indexing))}]"


@dataclass(frozen=True)
class Problem:
    """`results = epilogue(sum over k of lhs * lhs_scale * rhs * rhs_scale, inputs)`."""

    #: `None` for a size that is known only at run time.
    m: int | None
    n: int | None
    k: int | None
    lhs: TensorSpec
    rhs: TensorSpec
    lhs_scale: TensorSpec | None
    rhs_scale: TensorSpec | None
    inputs: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    precise: bool
    #: About how many instructions the epilogue spends on an element.
    epilogue_cost: int

    @property
    def scales(self) -> tuple[TensorSpec, ...]:
        return tuple(each for each in (self.lhs_scale, self.rhs_scale) if each)

    def scale_interval(self, tile_k: int) -> int:
        """The longest run of K that divides `tile_k` and over which no scale changes."""
        return math.gcd(tile_k, *(block_along(each.indexing, "k") or 0 for each in self.scales))

    def transposed(self) -> Problem:
        """The same problem with the operands, and so M and N, exchanged."""
        return replace(
            self,
            m=self.n,
            n=self.m,
            lhs=self.rhs.transposed(),
            rhs=self.lhs.transposed(),
            lhs_scale=self.rhs_scale and self.rhs_scale.transposed(),
            rhs_scale=self.lhs_scale and self.lhs_scale.transposed(),
            inputs=tuple(each.transposed() for each in self.inputs),
            results=tuple(each.transposed() for each in self.results),
        )

    @property
    def shape_text(self) -> str:
        return "x".join("?" if size is None else str(size) for size in (self.m, self.n, self.k))

    @property
    def key(self) -> str:
        """Names the problem in stored tuning results, so its form is part of that format."""
        operands = " * ".join(map(str, (self.lhs, self.rhs, *self.scales)))
        inputs, results = (" ".join(sorted(map(str, each))) for each in (self.inputs, self.results))
        mode = "precise" if self.precise else "fast"
        return f"{self.shape_text} {mode} {operands} with ({inputs}) -> {results}"
