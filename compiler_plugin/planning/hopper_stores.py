"""How a Hopper kernel cuts its results into the pieces that it hands to TMA."""

from dataclasses import dataclass
from functools import cached_property

from compiler_plugin.planning.tma import ROW_BYTES
from compiler_plugin.rounding import ceil_div, round_up
from compiler_plugin.spec.tensors import MN, TensorSpec

#: The rows of a wgmma's result that one warp holds.
WARP_ROWS = 16


@dataclass(frozen=True)
class StorePlan:
    """A piece is one warp's rows of one slab, by `columns`."""

    results: tuple[TensorSpec, ...]
    #: The width of the results' tile.
    tile_n: int
    slabs: int
    is_sparse: bool

    @cached_property
    def columns(self) -> int:
        """The width of a piece, which is a power of two."""
        widest = max(result.element_bytes for result in self.results)
        most = min(ROW_BYTES // widest, 1 << self.tile_n.bit_length() - 1)
        # Joined pieces lose nothing by being narrower, if less of the tile is then stored twice.
        widths = (most, min(most, 32)) if self.warps > 1 else (most,)
        return min(widths, key=lambda width: round_up(self.tile_n, width))

    @property
    def warps(self) -> int:
        """The number of warps that hand their pieces to TMA together.

        In a column-major result one warp's rows make short runs, which TMA is slow with. A sparse
        kernel has such a result as a rule, and little time for each tile, so it joins four.
        """
        are_short = all(spec.indexing != MN and spec.element_bytes <= 2 for spec in self.results)
        return 4 if self.is_sparse and are_short else 1

    @property
    def pieces(self) -> int:
        """The pieces that each warp stores. Two overlap if `columns` does not divide the tile."""
        return self.slabs * ceil_div(self.tile_n, self.columns)

    @cached_property
    def buffer_bytes(self) -> int:
        """The size of a buffer that holds one piece of each result.

        Each has the same power of two bytes, which is a multiple of the swizzle's period.
        """
        widest = max(result.element_bytes for result in self.results)
        return len(self.results) * WARP_ROWS * self.columns * widest
