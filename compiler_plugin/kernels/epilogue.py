"""Evaluates the epilogue on a fragment, an atom at a time, and stores results from registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from compiler_plugin.formats import storage_type
from compiler_plugin.ir import expressions
from compiler_plugin.ir.control import all_of, when
from compiler_plugin.ir.expressions import Expr, Load, Position
from compiler_plugin.ir.values import Int, Val, maximum, minimum, vector_of, vector_type
from compiler_plugin.kernels.arguments import Arguments, GlobalTensor
from compiler_plugin.kernels.fragments import Fragment
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.targets.layouts import Offset

#: Atoms evaluated before any is stored, so that their inputs' loads are in flight together.
_BATCH = 8

#: Gives an input's stored element at an offset from the thread's first element.
Reader = Callable[[Offset], Val]


def read_clamped(tensor: GlobalTensor, row: Int, column: Int, count: int = 1) -> list[Val]:
    """`count` neighbours in memory. Past an edge, where nothing is stored, the last ones."""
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
    """For one thread's share of one tile, whose first element is at `row` and `column`."""

    arguments: Arguments
    sums: Fragment
    row: Val
    column: Val
    #: Inputs that the kernel has brought closer than global memory.
    readers: dict[Load, Reader] = field(default_factory=dict)
    _loaded: dict[tuple[Load, Offset], Val] = field(default_factory=dict)

    def evaluate(self, corner: Offset, atom: Val) -> list[Val]:
        """The atom's part of each result, in its storage type."""
        offsets = self.sums.offsets(corner)

        def leaf(node: Expr) -> Val:
            if isinstance(node, Load):
                return _from_storage(
                    vector_of([self._read(node, at) for at in offsets]), str(node.type)
                )
            if isinstance(node, Position):
                axis = "mn".index(node.where)
                start = (self.row, self.column)[axis]
                return vector_of([start + at[axis] for at in offsets]).to("index")
            return atom

        values = expressions.build(self.arguments.matmul.epilogue, leaf, lanes=len(offsets))
        specs = (result.spec for result in self.arguments.results)
        return [_to_storage(value, spec.element) for value, spec in zip(values, specs, strict=True)]

    def _read(self, read: Load, offset: Offset) -> Val:
        source = self.arguments.operands[read]
        if isinstance(source, Val):
            return _to_storage(source, str(read.type))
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
        return axis, tensor.run_along("mn"[axis], self.sums.layout.run(axis))

    def store(self, config: KernelConfig) -> None:
        """Write every result straight to global memory. This takes any size and either layout."""
        atoms = list(self.sums)
        for start in range(0, len(atoms), _BATCH):
            batch = [(at, self.evaluate(at, atom)) for at, atom in atoms[start : start + _BATCH]]
            for corner, values in batch:
                for result, value in zip(self.arguments.results, values, strict=True):
                    self._store_atom(result, self.sums.offsets(corner), value, config)

    def _store_atom(
        self, result: GlobalTensor, offsets: Sequence[Offset], value: Val, config: KernelConfig
    ) -> None:
        _, count = self._run(result)
        tiles = {"m": config.tile_m * config.cluster_m, "n": config.tile_n * config.cluster_n}
        for first in range(0, len(offsets), count):
            position = {"m": self.row + offsets[first][0], "n": self.column + offsets[first][1]}
            inside = [_inside(position[axis], result.sizes[axis], tiles[axis]) for axis in "mn"]
            piece = value.slice(first, count)
            with when(all_of(*inside)):
                result.at(position).store(piece)


def _inside(position: Val, size: Int, tile: int) -> Val | None:
    """`position < size`, or `None` where whole tiles make that certain."""
    return None if isinstance(size, int) and size % tile == 0 else position < size


def _from_storage(value: Val, element: str) -> Val:
    return value.to("i1") if element == "i1" else value.bitcast(element)


def _to_storage(value: Val, element: str) -> Val:
    return value.to("i8") if element == "i1" else value.bitcast(storage_type(element))
