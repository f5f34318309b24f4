"""Numbers a result's tiles so that those in flight together share operands in L2."""

from dataclasses import dataclass

from compiler_plugin.gpu.arguments import Group, Sizes
from compiler_plugin.ir.values import Int, Val, ceil_div, maximum, minimum
from compiler_plugin.planning.config import KernelConfig


@dataclass(frozen=True)
class Place:
    """The group that a tile belongs to, and the row and column at which it starts."""

    group: Group
    row: Val
    column: Val


@dataclass(frozen=True)
class TileOrder:
    """Goes down each column of a band of rows, then along the band, then to the next band.

    The matrices of a batch follow each other.
    In a cluster that multicasts, a tile here is the cluster's: its workgroups' tiles together.
    """

    config: KernelConfig
    sizes: Sizes

    @property
    def height(self) -> int:
        return self.config.tile_m * self.config.cluster_m

    @property
    def width(self) -> int:
        return self.config.tile_n * self.config.cluster_n

    @property
    def count(self) -> Int:
        return self._per_matrix * self.sizes.get("g", 1)

    @property
    def _per_matrix(self) -> Int:
        return ceil_div(self.sizes["m"], self.height) * ceil_div(self.sizes["n"], self.width)

    @property
    def steps(self) -> Int:
        """The steps of K that each workgroup multiplies. With K = 0, there is one step of zeros."""
        return maximum(ceil_div(self.sizes["k"], self.config.tile_k * self.config.split_k), 1)

    def place(self, tile: Val) -> Place:
        if "g" not in self.sizes:
            return Place(Group(), *self._corner(tile))
        per_matrix = maximum(self._per_matrix, 1)
        return Place(Group(tile // per_matrix), *self._corner(tile % per_matrix))

    def _corner(self, tile: Val) -> tuple[Val, Val]:
        rows = maximum(ceil_div(self.sizes["m"], self.height), 1)
        columns = maximum(ceil_div(self.sizes["n"], self.width), 1)
        band = max(1, self.config.band // self.config.cluster_m)
        first, within = tile // (columns * band) * band, tile % (columns * band)
        height: Int
        if isinstance(rows, int) and (rows <= band or rows % band == 0):
            height = min(rows, band)
        else:
            # A scheduler may ask where the tile after the last one would be.
            height = maximum(minimum(rows - first, band), 1)
        return (first + within % height) * self.height, within // height * self.width


def by_chiplet(workgroup: Val, count: Int, chiplets: int) -> Val:
    """Renumber a workgroup so that each chiplet gets consecutive tiles.

    The hardware deals workgroups to the chiplets in turn.
    """
    if chiplets == 1:
        return workgroup
    chiplet = workgroup % chiplets
    first = chiplet * (count // chiplets) + minimum(chiplet, count % chiplets)
    return first + workgroup // chiplets
