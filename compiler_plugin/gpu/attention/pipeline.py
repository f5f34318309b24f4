"""What an attention's main loop asks of whatever brings its tiles to shared memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.gpu.arguments import GlobalTensor, Sizes
from compiler_plugin.gpu.attention.tiles import Tile, Tiles
from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.gpu.isa.ids import thread_id
from compiler_plugin.ir.expressions import Load
from compiler_plugin.ir.memory import Pointer, allocate_shared
from compiler_plugin.ir.values import Int, Val, as_val
from compiler_plugin.planning.tma import SWIZZLE_ALIGNMENT
from compiler_plugin.spec.formats import CHUNK_BYTES, ELEMENT_BITS
from compiler_plugin.spec.tensors import Dim, TensorSpec


class Pipeline(ABC):
    """Brings an attention's queries, keys and values to shared memory.

    The scores' registers feed the second matmul with no shuffle, which permutes a step's keys.
    A pipeline puts either the keys or the values in the order that makes up for that.
    """

    def __init__(self, tiles: Tiles) -> None:
        self.tiles, self.plan, self.work = tiles, tiles.counts.plan, tiles.evaluator.work
        self.arguments, self.thread = tiles.evaluator.arguments, thread_id()
        alignment = SWIZZLE_ALIGNMENT if self.plan.is_async else CHUNK_BYTES
        self.shared = allocate_shared(sum(self.plan.regions.values()), alignment)

    @property
    def key_weights(self) -> list[int]:
        """The relabelling of a step's columns that puts them in the layout of an operand."""
        run_bits = 8 * CHUNK_BYTES if self.plan.target.driver == "hip" else 32
        element, *_ = self.plan.tile("values")
        return self.plan.instruction.accumulator.operand_weights(run_bits // ELEMENT_BITS[element])

    def region(self, name: str) -> Pointer:
        return self.shared + self.plan.offset(name)

    def panels(self, name: str, position: Int = 0) -> list[SharedTile]:
        """The tile that is the `position`-th of its kind, cut along its columns."""
        plan, (element, rows, columns) = self.plan, self.plan.tile(name)
        start = self.region(name) + position % plan.slots[name] * plan.tile_bytes(name)
        count = columns // (width := plan.panel_columns(name))
        starts = (start + number * plan.tile_bytes(name) // count for number in range(count))
        return [SharedTile.whole(at, element, rows, width, plan.target.bank_bytes) for at in starts]

    def matrix(self, data: Load, axes: str) -> GlobalTensor:
        """The keys or the values as one matrix, whose rows end with the dimension along N."""
        tensor, (above, beside) = self.arguments.tensor(data), _halves(data)
        extents = (_flat(half, tensor.sizes, None) for half in (above, beside))
        spec = TensorSpec(tensor.spec.element, tuple(map(Dim, axes)))
        return GlobalTensor(tensor.start, spec, dict(zip(axes, extents, strict=True)))

    def corner(self, data: Load, tile: Tile, key: Int) -> tuple[Val, Val]:
        """The row and the column of `matrix` at which a key of the tile's head starts."""
        position = {**self.tiles.counts.position(tile.head, 0), "n": key, "d": 0, "e": 0}
        row, column = (
            as_val(_flat(half, self.arguments.sizes, position)) for half in _halves(data)
        )
        return row, column

    def query_chunk(self, tile: Tile, row: Int, feature: Int) -> Pointer:
        position = self.tiles.counts.position(tile.head, tile.first_row + row)
        return self.arguments.tensor(self.work.queries).at({**position, "d": feature})

    @property
    @abstractmethod
    def consumer(self) -> Val:
        """This thread's consumer, among those of the workgroup."""

    @abstractmethod
    def run(self, compute: Callable[[Tile], None]) -> None:
        """Have the consumers call `compute` for each of the workgroup's tiles."""

    @abstractmethod
    def start(self, tile: Tile) -> Any:
        """Wait for the queries of a tile that has steps, and give what the first step holds."""

    @abstractmethod
    def acquire_keys(self, tile: Tile, step: Val, held: Any) -> Any:
        """Wait for a step's keys, and give what the next step holds."""

    @abstractmethod
    def by_key(self, products: Fragment) -> Fragment:
        """The products of queries and keys, with each column labelled by its key."""

    @abstractmethod
    def for_values(self, probabilities: Fragment) -> Fragment:
        """What `by_key` gave, with each column labelled by its place in the tile of values."""

    def by_feature(self, averages: Fragment) -> Fragment:
        """The averages, with each column labelled by its feature."""
        return averages

    def acquire_values(self, position: Val) -> None:
        return

    def release(self, name: str, position: Val) -> None:
        """Say that this consumer has read the `position`-th tile of a kind."""
        return

    def begin_turn(self) -> None:
        """Wait until this consumer may issue matmuls."""
        return

    def end_turn(self) -> None:
        return


def _halves(data: Load) -> tuple[list[str], list[str]]:
    axes = [dim.axis for dim in data.index]
    return axes[: axes.index("n") + 1], axes[axes.index("n") + 1 :]


def _flat(axes: list[str], sizes: Sizes, position: Sizes | None) -> Int:
    """A position's row-major offset along some axes, or with no position, their joint extent."""
    offset: Int = int(position is None)
    for axis in axes:
        offset = offset * sizes[axis] + (position[axis] if position else 0)
    return offset
