"""How a tensor is indexed by the axes of a matmul, and how it is stored."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from compiler_plugin.spec.formats import ELEMENT_BITS, packing

AXES = ("m", "n", "k")
#: The axes of a batched or grouped matmul. G numbers the matrices of a batch, or the groups of
#: rows, and only ever indexes a tensor's first dimension.
BATCHED_AXES = ("g", *AXES)
OTHER_AXIS = {"g": "g", "m": "n", "n": "m", "k": "k"}

#: A scale block's length along K is a multiple of this: the shortest 16-bit matrix instruction's K.
SCALE_BLOCK_MULTIPLE = 16


@dataclass(frozen=True)
class Dim:
    """A tensor dimension that is indexed by `axis // block`, or else by `axis % period`."""

    axis: str
    block: int = 1
    #: Only an epilogue's input may have a period, as a table that is the same for each head does.
    period: int | None = None

    def __str__(self) -> str:
        if self.period:
            return f"{self.axis}%{self.period}"
        return self.axis if self.block == 1 else f"{self.axis}/{self.block}"


#: How a row-major tensor is indexed. `()` is a scalar and `(Dim("n"),)` one value a column.
Indexing = tuple[Dim, ...]

MN: Indexing = (Dim("m"), Dim("n"))
G: Indexing = (Dim("g"),)


def unstacked(indexing: Indexing) -> tuple[Indexing, Indexing]:
    """Split an indexing into its dimension along G, if it has one, and its other dimensions."""
    count = int(bool(indexing) and indexing[0].axis == "g")
    return indexing[:count], indexing[count:]


#: The last dimension of a 2:4 sparse operand's values, and of its bytes of metadata.
SPARSE_VALUES, SPARSE_METADATA = Dim("k", 2), Dim("k", 8)
#: A sparse operand's K is a multiple of this, so that a row of its values is whole chunks, and a
#: row of its metadata is whole words.
SPARSE_MULTIPLE = 32


def transpose(indexing: Indexing) -> Indexing:
    """The indexing with the axes M and N exchanged. The order of its dimensions stays."""
    return tuple(replace(dim, axis=OTHER_AXIS[dim.axis]) for dim in indexing)


def block_along(indexing: Indexing, axis: str) -> int | None:
    """How many consecutive positions along `axis` share an element, or `None` if all do."""
    return next((dim.block for dim in indexing if dim.axis == axis), None)


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's element format, and how the matmul's axes index it."""

    #: The elements' format, such as "si4", whatever type the tensor stores them in.
    element: str
    #: The indexing without any dimension along G. It counts elements, even where two share a byte.
    indexing: Indexing
    #: The leading dimension along G. It is empty if all matmuls or groups share the tensor.
    stack: Indexing = ()
    #: Whether this is a matrix of scales in the tiles of NVIDIA's libraries, and not row-major.
    is_swizzled: bool = False
    #: Whether the matmul's `rows` say which row of the tensor each of its own rows reads.
    is_gathered: bool = False

    @staticmethod
    def of(element: str, indexing: Indexing) -> TensorSpec:
        """The spec of a tensor whose full indexing, with any dimension along G, is `indexing`."""
        stack, rest = unstacked(indexing)
        return TensorSpec(element, rest, stack)

    @staticmethod
    def parse(text: str) -> TensorSpec:
        """The spec that prints as `text`, such as "f16[n,k/128]". It may have no period."""
        element, _, dims = text.removesuffix("]").partition("[")
        parts = [dim.partition("/") for dim in dims.split(",") if dim]
        return TensorSpec.of(element, tuple(Dim(axis, int(block or 1)) for axis, _, block in parts))

    @property
    def bits(self) -> int:
        """The bits that an element takes in memory."""
        return ELEMENT_BITS[self.element]

    @property
    def is_sparse(self) -> bool:
        """Whether the tensor holds the values of a 2:4 sparse operand."""
        return SPARSE_VALUES in self.indexing

    @property
    def operand_bits(self) -> int:
        """The bits that an operand stores for each position along a row, with any metadata."""
        return self.bits // 2 + 1 if self.is_sparse else self.bits

    @property
    def packing(self) -> int:
        """How many consecutive elements of a row share a byte."""
        return packing(self.element)

    @cached_property
    def element_bytes(self) -> int:
        assert self.packing == 1, f"{self} has no whole number of bytes an element"
        return self.bits // 8

    @property
    def stored_indexing(self) -> Indexing:
        """The indexing of the tensor as stored: with G, and by byte where codes are packed."""
        last = [replace(dim, block=dim.block * self.packing) for dim in self.indexing[-1:]]
        return (*self.stack, *self.indexing[:-1], *last)

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(dim.axis for dim in self.indexing)

    def transposed(self) -> TensorSpec:
        return replace(self, indexing=transpose(self.indexing))

    def __str__(self) -> str:
        return f"{self.element}[{','.join(map(str, self.stack + self.indexing))}]"
