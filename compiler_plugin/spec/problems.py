"""A scaled matmul as plain data: all that choosing a kernel may depend on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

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
    """How a grouped matmul's rows are assigned to groups, by a tensor that is read at run time."""

    #: "offsets" if the groups divide one matrix, and the tensor has the row at which each ends;
    #: "counts" if each group has its own matrix, and the tensor has how many rows are in use.
    kind: str
    #: The axis along which the grouped rows lie.
    axis: str = "m"

    def transposed(self) -> Grouping:
        return replace(self, axis=OTHER_AXIS[self.axis])


@dataclass(frozen=True)
class Problem:
    """A matmul's sizes, formats and layouts: all that the choice of its kernel depends on.

    It computes `results = epilogue(sum over k of lhs * rhs, inputs)`, where an operand's value is
    `(code - zero) * scale`.
    """

    #: The sizes M, N and K. A size that is known only at run time is `None`.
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
    #: The accumulator's type. "i32" is exact, and is only for integer operands that have no scale,
    #: and whose zero points are integers that do not vary along K.
    sum_type: str = "f32"
    #: The blocks over which the epilogue takes maxima. A result with one value for each such block
    #: is not listed in `results`.
    maxima: tuple[Indexing, ...] = ()
    #: The number of right operands: 2 for a gated pair, whose epilogue takes both sums.
    weights: int = 1
    #: The size of G: the number of matmuls in a batch, or the number of groups.
    g: int | None = 1
    grouping: Grouping | None = None
    #: The runs of rows or columns whose halves the epilogue exchanges, as a rotary embedding does.
    halved: tuple[Dim, ...] = ()

    def is_grouped(self, axis: str) -> bool:
        return self.grouping is not None and self.grouping.axis == axis

    def has_whole_tiles(self, axis: str, extent: int) -> bool:
        """Whether no tile of this extent can pass the end of `axis`, or of a group."""
        size = getattr(self, axis)
        return size is not None and size % extent == 0 and not self.is_grouped(axis)

    def starts_anywhere(self, axis: str) -> bool:
        """Whether a tile may start at any row of `axis`, not only at multiples of its extent."""
        blocked = [spec for spec in (*self.scales, *self.zeros) if axis in spec.axes]
        matrices = [spec for spec in (self.lhs, self.rhs, *self.results) if axis in spec.axes]
        return all(Dim(axis) in spec.indexing for spec in blocked) and all(
            spec.axes[0] == axis for spec in matrices
        )

    def parts(self, axis: str) -> int:
        """How many operands share a tile's extent along `axis`: 2 along N for a gated pair."""
        return self.weights if axis == "n" else 1

    @property
    def scales(self) -> tuple[TensorSpec, ...]:
        return tuple(scale for scale in (self.lhs_scale, self.rhs_scale) if scale)

    @property
    def zeros(self) -> tuple[TensorSpec, ...]:
        return tuple(zero for zero in (self.lhs_zero, self.rhs_zero) if zero)

    @cached_property
    def result_bytes(self) -> int:
        """The bytes that are stored for each element of the sums."""
        return sum(result.element_bytes for result in self.results)

    @property
    def is_sparse(self) -> bool:
        return self.lhs.is_sparse or self.rhs.is_sparse

    @property
    def gathered_axis(self) -> str | None:
        """The axis of the operand whose rows are gathered, if one's are."""
        return next((data.axes[0] for data in (self.lhs, self.rhs) if data.is_gathered), None)

    def scale_interval(self, tile_k: int) -> int:
        """The longest run of K that divides `tile_k` and over which no scale changes."""
        return math.gcd(tile_k, *(block_along(scale.indexing, "k") or 0 for scale in self.scales))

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
            inputs=tuple(spec.transposed() for spec in self.inputs),
            results=tuple(result.transposed() for result in self.results),
            maxima=tuple(map(transpose, self.maxima)),
            grouping=self.grouping and self.grouping.transposed(),
            halved=transpose(self.halved),
        )

    @property
    def shape_text(self) -> str:
        return "x".join("?" if size is None else str(size) for size in (self.m, self.n, self.k))

    @property
    def key(self) -> str:
        """The problem's name in stored tuning results. Its text is part of that file format."""
        sides = ((self.lhs, self.lhs_zero), (self.rhs, self.rhs_zero))
        centred = [f"({data} - {zero})" if zero else data for data, zero in sides]
        operands = " * ".join(map(str, (*centred, *self.scales)))
        operands += " paired" * (self.weights > 1) + " gathered" * bool(self.gathered_axis)
        inputs, results = (
            " ".join(sorted(map(str, specs))) for specs in (self.inputs, self.results)
        )
        mode = "exact" if self.sum_type == "i32" else "precise" if self.precise else "fast"
        results += "".join(f" max[{','.join(map(str, block))}]" for block in self.maxima)
        results += "".join(f" halves[{run}]" for run in self.halved)
        if self.g != 1 or self.grouping:
            kind = self.grouping.kind if self.grouping else "batch"
            mode = f"{kind} of {'?' if self.g is None else self.g} {mode}"
        return f"{self.shape_text} {mode} {operands} with ({inputs}) -> {results}"
