"""A scaled matmul as plain data: all that choosing a kernel may depend on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from compiler_plugin.formats import ELEMENT_BITS, packing
from compiler_plugin.planning.config import KernelConfig

AXES = ("m", "n", "k")
#: G numbers the matrices of a batch, or the groups of rows. It only ever indexes a first dimension.
BATCHED_AXES = ("g", *AXES)
OTHER_AXIS = {"g": "g", "m": "n", "n": "m", "k": "k"}

#: Scale blocks along K are whole multiples of the shortest 16-bit matrix instruction.
SCALE_BLOCK_MULTIPLE = 16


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
G: Indexing = (Dim("g"),)


def unstacked(indexing: Indexing) -> tuple[Indexing, Indexing]:
    """Any dimension along G, and the others."""
    count = int(bool(indexing) and indexing[0].axis == "g")
    return indexing[:count], indexing[count:]


#: The last dimension of a 2:4 sparse operand's values, and of its bytes of metadata.
SPARSE_VALUES, SPARSE_METADATA = Dim("k", 2), Dim("k", 8)
#: Its K is a multiple of this, so rows of values are whole chunks and those of metadata words.
SPARSE_MULTIPLE = 32


def transpose(indexing: Indexing) -> Indexing:
    return tuple(replace(dim, axis=OTHER_AXIS[dim.axis]) for dim in indexing)


def block_along(indexing: Indexing, axis: str) -> int | None:
    """How many neighbours along `axis` share an element, or `None` if they all do."""
    return next((dim.block for dim in indexing if dim.axis == axis), None)


@dataclass(frozen=True)
class TensorSpec:
    #: The real format, such as "si4", whatever type the tensor stores it in.
    element: str
    #: Of one group's part. By element, even where two share a byte.
    indexing: Indexing
    #: The dimension along G that comes before those, unless all groups share the tensor.
    stack: Indexing = ()

    @staticmethod
    def of(element: str, indexing: Indexing) -> TensorSpec:
        """From the indexing of the whole tensor."""
        stack, rest = unstacked(indexing)
        return TensorSpec(element, rest, stack)

    @property
    def bits(self) -> int:
        """What an element takes in memory."""
        return ELEMENT_BITS[self.element]

    @property
    def is_sparse(self) -> bool:
        """Whether it is the values of a 2:4 sparse operand."""
        return SPARSE_VALUES in self.indexing

    @property
    def operand_bits(self) -> int:
        """What an operand takes in memory for each row and K, with any metadata."""
        return self.bits // 2 + 1 if self.is_sparse else self.bits

    @property
    def packing(self) -> int:
        """How many neighbours in a row share a byte."""
        return packing(self.element)

    @cached_property
    def element_bytes(self) -> int:
        assert self.packing == 1, f"{self} has no whole number of bytes an element"
        return self.bits // 8

    @property
    def stored_indexing(self) -> Indexing:
        """How the tensor that holds it is indexed."""
        last = [replace(dim, block=dim.block * self.packing) for dim in self.indexing[-1:]]
        return (*self.stack, *self.indexing[:-1], *last)

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(dim.axis for dim in self.indexing)

    def transposed(self) -> TensorSpec:
        return replace(self, indexing=transpose(self.indexing))

    def __str__(self) -> str:
        return f"{self.element}[{','.join(map(str, self.stack + self.indexing))}]"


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

    def tiling(self, config: KernelConfig) -> KernelConfig:
        """`config` with the tile of the results, which is narrower than that of a pair's sums."""
        return replace(config, tile_n=config.tile_n // self.weights)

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
