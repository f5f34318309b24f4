"""`fp8.scaled_matmul`: what to compute, never how. docs/fp8-ops.md gives its written form.

Passes take the op as a `ScaledMatmul` from `matmul_reader`, change that value, and build it back.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin.dialects import computation, halves, reductions
from compiler_plugin.dialects.computation import Computation, Result
from compiler_plugin.dialects.indexed import GatheredLoad, SwizzledLoad, affine_map, spec
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Accumulator, Apply, Expr, Load, Position
from compiler_plugin.ir.values import Int
from compiler_plugin.spec import formats
from compiler_plugin.spec.formats import INTEGERS
from compiler_plugin.spec.problems import Grouping
from compiler_plugin.spec.tensors import (
    AXES,
    BATCHED_AXES,
    OTHER_AXIS,
    SPARSE_MULTIPLE,
    Dim,
    block_along,
    transpose,
)

NAME = "fp8.scaled_matmul"
#: The attribute of a `linalg.generic` which says that its matmul accumulates in the fast mode.
FAST_MARK = "fp8.fast_accumulation"
SPARSE_K_RULE = f"with a sparse operand, K must be a multiple of {SPARSE_MULTIPLE}"

#: An operand's optional tensors, in their written order, and the formats that each may have.
PARTS = {"scale": formats.SCALE_FORMATS, "zero": formats.ZERO_FORMATS, "metadata": ("i8",)}


@dataclass(frozen=True)
class Operand:
    """A matmul's operand, whose value is `(data - zero) * scale`. A part's type is its format."""

    data: Load
    #: The scale and the zero point may have any block shape, which their indexing gives.
    scale: Load | None = None
    zero: Load | None = None
    #: The metadata of a 2:4 sparse operand: which two of every four places along K `data` holds.
    metadata: Load | None = None
    #: The 16-bit float types in which `data - zero` may be formed, even if that rounds it.
    rounds_to: tuple[str, ...] = ()

    @property
    def parts(self) -> list[Load]:
        return [self.data, *filter(None, (self.scale, self.zero, self.metadata))]

    def map_parts(self, change: Callable[[Load], Load]) -> Operand:
        """The operand with `change` applied to each of its `parts`, in their order."""
        parts = (self.data, self.scale, self.zero, self.metadata)
        data, scale, zero, metadata = (part and change(part) for part in parts)
        assert data
        return Operand(data, scale, zero, metadata, self.rounds_to)

    @property
    def is_integer(self) -> bool:
        """Whether the operand can be summed in i32, once its scale is set aside."""
        parts = [self.data, *filter(None, [self.zero])]
        is_uniform = not self.zero or block_along(self.zero.index, "k") is None
        return is_uniform and all(str(part.type) in INTEGERS for part in parts)


@dataclass(frozen=True)
class Groups:
    """How a grouped matmul's rows are divided, and the tensor that holds the groups' bounds."""

    grouping: Grouping
    #: An i32 for each group: the row at which it ends, or its count of rows.
    bounds: Load


def fits_i32(lhs: Operand, rhs: Operand, k: int | None) -> bool:
    """Whether a sum that is asked for as a float can be taken in i32, and never overflow."""
    if k is None or not all(side.is_integer and not side.scale for side in (lhs, rhs)):
        return False
    left, right = (
        sum(INTEGERS[str(read.type)].largest_magnitude for read in (side.data, side.zero) if read)
        for side in (lhs, rhs)
    )
    return k * left * right < 2**31


@dataclass(frozen=True)
class ScaledMatmul(Computation):
    """`fp8.scaled_matmul` as a value: its operands, and the epilogue that gives its results."""

    noun = "matmul"

    lhs: Operand
    #: The right operands, each of which gives the epilogue a sum. Users write one, and `merge`
    #: adds others of the same formats and layout.
    rights: tuple[Operand, ...]
    results: tuple[Result, ...]
    accumulate: str = "precise"
    #: Notes for the user on what earlier passes did to the operands that costs time.
    notes: tuple[str, ...] = ()
    #: The type of the epilogue's `Accumulator`: see `Problem.sum_type`.
    sum_type: str = "f32"
    groups: Groups | None = None
    #: For each row of the matmul, the row that its `GatheredLoad`s read, as an i32.
    rows: Load | None = None

    @property
    def rhs(self) -> Operand:
        """The first right operand. Any others have the same formats and layout."""
        return self.rights[0]

    @property
    def axes(self) -> Sequence[str]:
        return BATCHED_AXES if any(spec(read).stack for read in self._sized) else AXES

    @property
    def result_axes(self) -> str:
        """The axes that index a result. With offsets, all groups share one matrix, without G."""
        shares_rows = self.groups and self.groups.grouping.kind == "offsets"
        return "gmn" if "g" in self.axes and not shares_rows else "mn"

    @property
    def allows_maxima(self) -> bool:
        """Whether no block of which the epilogue takes a maximum can span two groups."""
        blocks = list(map(reductions.block_of, reductions.within(self.epilogue)))
        within_rows = self.result_axes == "mn" and all(Dim("m") in block for block in blocks)
        return "g" not in self.axes or not blocks or within_rows

    @property
    def _bounds(self) -> list[Load]:
        return [self.groups.bounds] if self.groups else []

    @property
    def _sized(self) -> list[Load]:
        """The tensors that give the axes their sizes."""
        return [*filter(None, [self.rows]), self.lhs.data, self.rhs.data, *self._bounds]

    @property
    def operands(self) -> list[Load]:
        optional = (getattr(side, part) for part in PARTS for side in (self.lhs, self.rhs))
        others = [part for right in self.rights[1:] for part in right.parts]
        sides = [self.lhs.data, self.rhs.data, *filter(None, optional)]
        return [*sides, *self._bounds, *others, *self.inputs, *filter(None, [self.rows])]

    @property
    def weights(self) -> int:
        return len(self.rights)

    def _dimension(self, axis: str) -> tuple[ir.Value, int, int]:
        """An operand dimension that spans `axis`, and how many codes an element of it holds.

        An unpacked dimension is preferred, as only it can show an odd size; then a static one.
        """
        spans = [
            (data.source, dimension, dim.block)
            for data in self._sized
            for dimension, dim in enumerate(spec(data).stored_indexing)
            if dim.axis == axis and (dimension or not isinstance(data, GatheredLoad))
        ]
        return min(spans, key=lambda s: (s[2], tensors.static_shape(s[0])[s[1]] is None))

    def static_size(self, axis: str) -> int | None:
        source, dimension, codes = self._dimension(axis)
        size = tensors.static_shape(source)[dimension]
        return size and size * codes

    def size(self, axis: str) -> Int:
        source, dimension, codes = self._dimension(axis)
        return tensors.size_of(source, dimension) * codes

    def transposed(self) -> ScaledMatmul:
        """The matmul that gives the same results with its operands, and so M and N, exchanged."""

        def flip(read: Load) -> Load:
            return replace(read, index=transpose(read.index))

        def flip_leaf(node: Expr) -> Expr:
            if isinstance(node, Position):
                return replace(node, where=OTHER_AXIS[node.where])
            if isinstance(node, Apply) and node.name == reductions.BLOCK_MAX:
                return reductions.over(node, transpose(reductions.block_of(node)))
            if isinstance(node, Apply) and node.name in halves.NAMES:
                return halves.transposed(node)
            return flip(node) if isinstance(node, Load) else node

        (rhs,) = self.rights
        lhs, rights = rhs.map_parts(flip), (self.lhs.map_parts(flip),)
        values = expressions.rewrite(self.epilogue, flip_leaf)
        indexings = [transpose(result.indexing) for result in self.results]
        results = tuple(map(Result, values, indexings))
        groups = self.groups and replace(self.groups, grouping=self.groups.grouping.transposed())
        rows = self.rows and flip(self.rows)
        return replace(self, lhs=lhs, rights=rights, results=results, groups=groups, rows=rows)

    def gathering(self, rows: Load, sources: Mapping[ir.Value, ir.Value]) -> ScaledMatmul:
        """The matmul that reads `rows` of each value of `sources` in the place of its key."""

        def gathered(read: Load) -> Load:
            source = sources.get(read.source)
            return read if source is None else GatheredLoad(read.type, source, read.index)

        values = expressions.substitute(self.epilogue, {r: gathered(r) for r in self.inputs})
        return replace(self, lhs=self.lhs.map_parts(gathered), rows=rows).with_epilogue(values)

    def build(self) -> ir.Operation:
        def describe(operand: Operand) -> dict[str, object]:
            side = {"format": operand.data.type, "map": affine_map(operand.data.index, self.axes)}
            for part in PARTS:
                if read := getattr(operand, part):
                    side[part] = affine_map(read.index, self.axes)
                    if read.type != ops.element_of(read.source.type):
                        side[f"{part}_format"] = read.type
            if isinstance(operand.scale, SwizzledLoad):
                side["scale_layout"] = "swizzled"
            if operand.zero and operand.rounds_to:
                side["rounds_to"] = list(map(ops.type_named, operand.rounds_to))
            return side

        inputs, rights = self.inputs, list(map(describe, self.rights))
        optional = {
            "notes": self.notes,
            "groups": self.groups and self.groups.grouping.kind,
            "gathered": [n for n, read in enumerate(self.operands) if spec(read).is_gathered],
        }
        op = ops.create(
            NAME,
            [read.source for read in self.operands],
            self.result_types(),
            # MLIR's inliner crashes on an unregistered op with exactly one region.
            regions=2,
            lhs=describe(self.lhs),
            rhs=rights if len(rights) > 1 else rights[0],
            input_maps=[affine_map(read.index, self.axes) for read in inputs],
            result_maps=[affine_map(result.indexing, self.axes) for result in self.results],
            accumulate=self.accumulate,
            **{name: value for name, value in optional.items() if value},
        )
        computation.build_epilogue(op, [*sums(self.sum_type, len(rights)), *inputs], self.epilogue)
        return op


def accumulator(sum_type: str = "f32", number: int = 0) -> Expr:
    """The epilogue's argument for the sum over K with the right operand of this number."""
    return Accumulator(ops.type_named(sum_type), number)


def sums(sum_type: str, count: int) -> list[Expr]:
    """The epilogue's first arguments: a sum for each right operand."""
    return [accumulator(sum_type, number) for number in range(count)]
