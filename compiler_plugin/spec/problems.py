"""A scaled matmul as plain data: all that choosing a kernel may depend on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from compiler_plugin.spec.tensors import (
    OTHER_AXIS,
    Dim,
    Indexing,
    TensorSpec,
    block_along,
    transpose,
)


@dataclass(frozen=True)
class Grouping:
    """How a tensor that is read at run time gives each group its rows."""

    #: With "offsets", groups divide one matrix, and each has the row at which it ends.
    #: With "counts", each has a matrix of its own, and the number of rows that are in use.
    kind: str
    #: The one that the rows lie along.
    axis: str = "m"

    def transposed(self) -> Grouping:
        return replace(self, axis=OTHER_AXIS[self.axis])


@dataclass(frozen=True)
class Problem:
    """`results = epilogue(sum over k of lhs * rhs, inputs)`; each is `(code - zero) * scale`."""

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
    lhs_zero: TensorSpec | None = None
    rhs_zero: TensorSpec | None = None
    #: The sum's type. "i32" is exact, and only for integers with no scale, and whose zero points
    #: are integers that do not vary along K.
    sum_type: str = "f32"
    #: The blocks that the epilogue takes maxima of. Results for each block are not in `results`.
    maxima: tuple[Indexing, ...] = ()
    #: 2 for a pair of like right operands, whose sums the epilogue takes together.
    weights: int = 1
    #: How many matmuls of these sizes there are, or how many groups of rows.
    g: int | None = 1
    grouping: Grouping | None = None

    def is_grouped(self, axis: str) -> bool:
        return self.grouping is not None and self.grouping.axis == axis

    def has_whole_tiles(self, axis: str, extent: int) -> bool:
        """Whether no tile of this extent can pass the end of `axis`, or of a group."""
        size = getattr(self, axis)
        return size is not None and size % extent == 0 and not self.is_grouped(axis)

    def starts_anywhere(self, axis: str) -> bool:
        """Whether a tile may start at any row. If not, it starts at a multiple of its extent."""
        blocked = [each for each in (*self.scales, *self.zeros) if axis in each.axes]
        matrices = [each for each in (self.lhs, self.rhs, *self.results) if axis in each.axes]
        return all(Dim(axis) in each.indexing for each in blocked) and all(
            each.axes[0] == axis for each in matrices
        )

    def parts(self, axis: str) -> int:
        """How many operands divide a tile's rows along `axis` among them."""
        return self.weights if axis == "n" else 1

    @property
    def scales(self) -> tuple[TensorSpec, ...]:
        return tuple(each for each in (self.lhs_scale, self.rhs_scale) if each)

    @property
    def zeros(self) -> tuple[TensorSpec, ...]:
        return tuple(each for each in (self.lhs_zero, self.rhs_zero) if each)

    @property
    def is_sparse(self) -> bool:
        return self.lhs.is_sparse or self.rhs.is_sparse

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
            lhs_zero=self.rhs_zero and self.rhs_zero.transposed(),
            rhs_zero=self.lhs_zero and self.lhs_zero.transposed(),
            inputs=tuple(each.transposed() for each in self.inputs),
            results=tuple(each.transposed() for each in self.results),
            maxima=tuple(map(transpose, self.maxima)),
            grouping=self.grouping and self.grouping.transposed(),
        )

    @property
    def shape_text(self) -> str:
        return "x".join("?" if size is None else str(size) for size in (self.m, self.n, self.k))

    @property
    def key(self) -> str:
        """Names the problem in stored tuning results, so its form is part of that format."""
        sides = ((self.lhs, self.lhs_zero), (self.rhs, self.rhs_zero))
        centred = [f"({data} - {zero})" if zero else data for data, zero in sides]
        operands = " * ".join(map(str, (*centred, *self.scales)))
        operands += " paired" * (self.weights > 1)
        inputs, results = (" ".join(sorted(map(str, each))) for each in (self.inputs, self.results))
        mode = "exact" if self.sum_type == "i32" else "precise" if self.precise else "fast"
        results += "".join(f" max[{','.join(map(str, each))}]" for each in self.maxima)
        if self.g != 1 or self.grouping:
            kind = self.grouping.kind if self.grouping else "batch"
            mode = f"{kind} of {'?' if self.g is None else self.g} {mode}"
        return f"{self.shape_text} {mode} {operands} with ({inputs}) -> {results}"
