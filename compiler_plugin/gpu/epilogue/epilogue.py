"""Evaluates the epilogue on a fragment, an atom at a time, and stores results from registers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from compiler_plugin.dialects import halves, reductions
from compiler_plugin.dialects.scaling import Scaled, within
from compiler_plugin.gpu.arguments import Arguments, GlobalTensor, Sizes
from compiler_plugin.gpu.epilogue import scaled_sums
from compiler_plugin.gpu.epilogue.recomputing import Recomputer
from compiler_plugin.gpu.epilogue.scaled_sums import RangeWatch, ScaledSums
from compiler_plugin.gpu.epilogue.scaling import Scale, rebalanced
from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.gpu.teams import Team
from compiler_plugin.ir.control import all_of, when
from compiler_plugin.ir.expressions import Accumulator, Apply, Expr, Load, Position
from compiler_plugin.ir.values import (
    Int,
    Val,
    apply,
    as_val,
    maximum,
    minimum,
    vector_of,
    vector_type,
)
from compiler_plugin.spec.formats import storage_type
from compiler_plugin.spec.tensors import block_along
from compiler_plugin.targets.layouts import Offset

#: The number of atoms that are evaluated before any is stored, so that the loads of their inputs
#: are in flight together.
_BATCH = 8

#: Gives an input's stored element at an offset from the thread's first element.
Reader = Callable[[Offset], Val]


def read_clamped(tensor: GlobalTensor, row: Int, column: Int, count: int = 1) -> list[Val]:
    """Load `count` neighbouring elements. A position past an edge is clamped to the last ones."""
    position = {"m": row, "n": column}
    for axis in tensor.spec.axes:
        span = count if axis == tensor.spec.axes[-1] else 1
        position[axis] = minimum(position[axis], maximum(tensor.sizes[axis], span) - span)
    element = storage_type(tensor.spec.element)
    if count == 1:
        return [tensor.at(position).load(element, invariant=True)]
    return tensor.at(position).load(vector_type(count, element), invariant=True).elements()


@dataclass
class Epilogue:
    """The epilogue for one thread's share of a tile, whose first element is at `row`, `column`."""

    arguments: Arguments
    sums: Fragment
    row: Val
    column: Val
    #: The tile's extents. No element is outside along an axis whose size is a multiple of them.
    tile: Offset
    team: Team
    #: Readers for the inputs that the kernel has already brought into registers or shared memory.
    readers: dict[Load, Reader] = field(default_factory=dict)
    watch: RangeWatch = field(default_factory=RangeWatch)

    def __post_init__(self) -> None:
        # A pair's second sums lie to the right of the first.
        self._width, self._atoms = self.sums.columns // self.arguments.op.weights, dict(self.sums)
        self._corners = [corner for corner in self._atoms if corner[1] < self._width]
        self._spans = reductions.spans(self.arguments.op.epilogue)
        self._loaded: dict[tuple[Load, Offset], Val] = {}
        #: The values computed so far, by their node and by the thread's block or atom.
        self._vectors: dict[tuple[Expr, Offset], Val] = {}
        self._reductions: dict[tuple[Expr, Offset], Val] = {}
        self._strips: dict[tuple[Scaled, int], ScaledSums] = {}

    def evaluate(self, corner: Offset) -> list[Val]:
        """An atom's part of each matrix result, in its storage type."""
        values = [result.value for result in self.arguments.op.results if result.is_matrix]
        return [to_storage(self._vector(value, corner), str(value.type)) for value in values]

    def _vector(self, node: Expr, corner: Offset) -> Val:
        """A node's values for an atom.

        A value that atoms share is computed for the first of them.
        """
        steps = zip(self._spans[node], self.sums.layout.shape, strict=True)
        rows, columns = (span if span % atom == 0 else 1 for span, atom in steps)
        key = node, _block_at(corner, (rows, columns))
        if key not in self._vectors:
            self._vectors[key] = self._compute(node, corner)
        return self._vectors[key]

    def _compute(self, node: Expr, corner: Offset) -> Val:
        offsets = self.sums.offsets(corner)
        if isinstance(node, Load):
            return from_storage(vector_of([self._read(node, at) for at in offsets]), str(node.type))
        if isinstance(node, Position) and node.where == "g":
            return vector_of([as_val(self.arguments.group.number)] * len(offsets)).to("index")
        if isinstance(node, Position):
            return vector_of([self._position(at)[node.where] for at in offsets]).to("index")
        if scaled := Scaled(node) if isinstance(node, Accumulator) else Scaled.read(node):
            return self._scaled(scaled, corner)
        assert isinstance(node, Apply)
        if node.name in halves.NAMES:
            return self._vector(*halves.source(node, corner))
        operands = [self._vector(operand, corner) for operand in node.operands]
        if node.name in reductions.NAMES:
            return vector_of([self._reduced(node, at) for at in offsets])
        return node.build(operands, lanes=len(offsets))

    def _scaled(self, scaled: Scaled, corner: Offset) -> Val:
        """An atom of `fp8.scale`, or with no factors, of the sums themselves."""
        width = scaled_sums.strip_columns(self.sums, len(scaled.factors))
        first = corner[1] // width * width
        corners = [at for at in self._corners if first <= at[1] < first + width]
        if (scaled, first) not in self._strips:
            self._strips[scaled, first] = self._strip(scaled, corners)
        addend = self._vector(scaled.addend, corner) if scaled.addend else None
        return self._strips[scaled, first].product(corners.index(corner), addend)

    def _strip(self, scaled: Scaled, corners: Sequence[Offset]) -> ScaledSums:
        value, first, recomputer = scaled.value, corners[0][1], None
        if isinstance(value, Accumulator):
            atoms = [
                self._atoms[row, column + value.number * self._width] for row, column in corners
            ]
            if self.watch.may_recompute(len(scaled.factors)):
                origin = self.row, self.column + first
                recomputer = Recomputer(self.arguments, value.number, *origin, self._is_stored)
        else:
            atoms = [self._vector(value, corner) for corner in corners]
        columns = corners[-1][1] + self.sums.layout.shape[1] - first
        sums = Fragment(self.sums.layout, self.sums.rows, columns, tuple(atoms))

        scales = self._scales(scaled, sums, corners)
        is_extreme = self.watch.has_extreme_factor if scales else None
        if is_extreme is None and self.watch.checks_factors:
            values = {f: scale.values for f, scale in zip(scaled.factors, scales, strict=True)}
            is_extreme = scaled_sums.any_extreme(
                scaled.factors, values.__getitem__, self.watch.checks
            )
        return ScaledSums.of(sums, scales, is_extreme, self.watch, recomputer, self.team)

    def _scales(self, scaled: Scaled, sums: Fragment, corners: Sequence[Offset]) -> list[Scale]:
        """The factors of the atoms at `corners`, which make up `sums`."""
        return [
            Scale.of(sums, self._elements(factor.expr, corners).__getitem__, factor.divides)
            for factor in scaled.factors
        ]

    def sums_with_exponents(self) -> Fragment:
        """The sums, with the exponents of their `scaled_sums.separable_factors` applied."""
        # A copy, so that what is read here is not taken for a value that later code may use.
        own, atoms = replace(self), dict(self._atoms)
        for scaled in within(self.arguments.op.epilogue):
            assert isinstance(scaled.value, Accumulator)
            places = [
                (row, column + scaled.value.number * self._width) for row, column in self._corners
            ]
            sums = replace(self.sums, columns=self._width, atoms=tuple(atoms[at] for at in places))
            moved, _ = rebalanced(sums, own._scales(scaled, sums, self._corners))
            atoms.update(zip(places, moved.atoms, strict=True))
        return self.sums.with_atoms(list(atoms.values()))

    def _elements(self, node: Expr, corners: Sequence[Offset]) -> dict[Offset, Val]:
        """A node's values, by offset from the first corner. Those that must be equal are one."""
        shared: dict[Offset, Val] = {}
        values: dict[Offset, Val] = {}
        for corner in corners:
            blocks = [_block_at(at, self._spans[node]) for at in self.sums.offsets(corner)]
            if not shared.keys() >= set(blocks):
                shared = (
                    dict(zip(blocks, self._vector(node, corner).elements(), strict=True)) | shared
                )
            offsets = self.sums.offsets((corner[0], corner[1] - corners[0][1]))
            values |= {at: shared[block] for at, block in zip(offsets, blocks, strict=True)}
        return values

    def _position(self, offset: Offset) -> dict[str, Val]:
        return {"m": self.row + offset[0], "n": self.column + offset[1]}

    def _is_inside(self, offset: Offset, axes: Sequence[str] = "mn") -> Val | None:
        """Whether the element at an offset is stored, or `None` if that is certain."""
        return self._is_stored(self._position(offset), axes)

    def _is_stored(self, position: Sizes, axes: Sequence[str] = "mn") -> Val | None:
        tests = []
        for axis in axes:
            size, tile = self.arguments.sizes[axis], self.tile["mn".index(axis)]
            is_whole = isinstance(size, int) and size % tile == 0
            if axis == self.arguments.group.axis or not is_whole:
                tests.append(self.arguments.has_result_at(axis, as_val(position[axis])))
        return all_of(*tests)

    def _reduced(self, node: Apply, offset: Offset) -> Val:
        block = _block_at(offset, self._spans[node])
        if (node, block) not in self._reductions:
            self._reductions[node, block] = self.across_team(node, self.own_part(node, block))
        return self._reductions[node, block]

    def own_part(self, node: Apply, block: Offset = (0, 0)) -> Val:
        """Reduce the elements that this thread holds of one block."""
        name, spans, size = (
            reductions.combiner_of(node),
            self._spans[node],
            self.arguments.sizes["n"],
        )
        # Neighbours that pass an edge together share one test. A block of one row needs none.
        run = math.gcd(self.sums.layout.run(1), size if isinstance(size, int) else 1)
        axes = [axis for axis, span in zip("mn", spans, strict=True) if span != 1]
        runs: dict[Offset, list[Val]] = {}
        for corner in self._corners:
            offsets = self.sums.offsets(corner)
            if ours := [i for i, at in enumerate(offsets) if _block_at(at, spans) == block]:
                elements = self._vector(node.operands[0], corner).elements()
                for i in ours:
                    row, column = offsets[i]
                    runs.setdefault((row, column // run * run), []).append(elements[i])

        def masked(first: Offset) -> Val:
            value, inside = _combined(name, runs[first]), self._is_inside(first, axes)
            return value if inside is None else inside.select(value, reductions.identity_of(node))

        return _combined(name, list(map(masked, runs)))

    def across_team(self, node: Apply, own: Val) -> Val:
        """Combine the threads' own parts into the value for the whole block."""
        steps = enumerate(self.sums.layout.lane_bits)
        bits = [bit for bit, step in steps if _block_at(step, self._spans[node]) == (0, 0)]
        return self.team.combine(reductions.combiner_of(node), own, bits)

    def _read(self, read: Load, offset: Offset) -> Val:
        source = self.arguments.operands[read]
        if isinstance(source, Val):
            return to_storage(source, str(read.type))
        axes = source.spec.axes
        offset = (offset[0] * ("m" in axes), offset[1] * ("n" in axes))
        if (read, offset) in self._loaded:
            pass
        elif read in self.readers:
            self._loaded[read, offset] = self.readers[read](offset)
        else:
            # An atom's registers come in order, so this is the first of its run.
            axis, count = self._run(source)
            values = read_clamped(source, self.row + offset[0], self.column + offset[1], count)
            for step, value in enumerate(values):
                self._loaded[read, (offset[0] + step * (1 - axis), offset[1] + step * axis)] = value
        return self._loaded[read, offset]

    def _run(self, tensor: GlobalTensor) -> tuple[int, int]:
        """The axis along which a tensor is contiguous, and how many registers one access covers."""
        axis = int(tensor.spec.axes[-1:] == ("n",))
        if "mn"[axis] == self.arguments.group.axis:
            return axis, 1  # a group starts and ends anywhere
        return axis, tensor.run_along("mn"[axis], self.sums.layout.run(axis))

    def store(self) -> None:
        """Write every result straight to global memory. This takes any size and either layout."""
        self.store_matrices()
        self.store_blocks()

    def store_matrices(self) -> None:
        corners = self._corners
        for start in range(0, len(corners), _BATCH):
            batch = [(at, self.evaluate(at)) for at in corners[start : start + _BATCH]]
            for corner, values in batch:
                for result, value in zip(self.arguments.matrices, values, strict=True):
                    self._store_atom(result, self.sums.offsets(corner), value)

    def _store_atom(self, result: GlobalTensor, offsets: Sequence[Offset], value: Val) -> None:
        _, count = self._run(result)
        for first in range(0, len(offsets), count):
            piece = value.slice(first, count)
            with when(self._is_inside(offsets[first])):
                result.at(self._position(offsets[first])).store(piece)

    def store_blocks(self) -> None:
        """Store the results that have one value a block, from the thread with its first element."""
        for result, tensor in zip(self.arguments.op.results, self.arguments.results, strict=True):
            sizes = [block_along(result.indexing, axis) for axis in "mn"]
            for corner in () if result.is_matrix else self._corners:
                for register, at in enumerate(self.sums.offsets(corner)):
                    if all(
                        n % size == 0 if size else n == 0 for n, size in zip(at, sizes, strict=True)
                    ):
                        vector = to_storage(self._vector(result.value, corner), tensor.spec.element)
                        position = self._position(at)
                        is_first = [
                            (index % size if size else index).equals(0)
                            for index, size in zip(position.values(), sizes, strict=True)
                        ]
                        with when(all_of(*is_first, self._is_inside(at, tensor.spec.axes))):
                            tensor.at(position).store(vector.elements()[register])


def _block_at(offset: Offset, spans: Offset) -> Offset:
    row, column = (span and index // span for index, span in zip(offset, spans, strict=True))
    return row, column


def _combined(op: str, values: Sequence[Val]) -> Val:
    """Reduce `values` with `op` as a tree, so that few steps wait for each other."""
    half = len(values) // 2
    return (
        apply(op, _combined(op, values[:half]), _combined(op, values[half:])) if half else values[0]
    )


def from_storage(value: Val, element: str) -> Val:
    return value.to("i1") if element == "i1" else value.bitcast(element)


def to_storage(value: Val, element: str) -> Val:
    return value.to("i8") if element == "i1" else value.bitcast(storage_type(element))
