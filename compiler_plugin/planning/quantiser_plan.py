"""How a quantiser's threads share its blocks. Memory is the limit, so there is nothing to tune."""

import math
from dataclasses import dataclass
from functools import cached_property

from compiler_plugin.rounding import ceil_div, round_up
from compiler_plugin.spec.tensors import Dim, Indexing, block_along
from compiler_plugin.targets.layouts import LaneLayout, Offset

#: The number of neighbours that a thread takes together: one 16-byte load of bf16.
_RUN = 8
_WIDEST_WAVE = 64
_THREADS, _MOST_THREADS = 256, 512
#: The most that a workgroup's tile spans along N, when it holds many blocks side by side.
_COLUMNS = 512
#: Up to this size, one workgroup takes a tensor's maximum sooner than two kernels would.
_SMALL_TENSOR = 1 << 16
#: The elements that one workgroup takes of a larger tensor.
_PART = 1 << 14


def _power_above(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _bits(axis: int, step: int, count: int) -> list[Offset]:
    """The offsets that count to `count` along an axis."""
    steps = [step << bit for bit in range(count.bit_length() - 1)]
    return [(0, offset) if axis else (offset, 0) for offset in steps]


def _fitting(size: int | None, least: int, most: int) -> int:
    """The largest of `least`, twice that and so on, whose tiles overhang `size` only a little."""
    while most > least and size and round_up(size, most) > size * 9 / 8:
        most //= 2
    return max(least, most)


@dataclass(frozen=True)
class QuantiserPlan:
    """A team of threads takes a block. It holds the block in registers, or else reads it twice."""

    m: int | None
    n: int | None
    #: The block over which maxima are taken, if there are any. Its sizes are powers of two.
    block: Indexing | None
    #: Whether rows are too few to fill the chip, so that each gains from as many threads as it can
    #: use. That changes the order of a row's sum.
    has_few_rows: bool = False

    @property
    def parts(self) -> Indexing | None:
        """The blocks to reduce first, if the maximum is of a tensor too large for a workgroup."""
        if self.block != () or (self.m and self.n and self.m * self.n <= _SMALL_TENSOR):
            return None
        columns = _fitting(self.n, _RUN, _PART if self.m == 1 else 4 * _COLUMNS)
        return Dim("m", _PART // columns), Dim("n", columns)

    @property
    def block_sizes(self) -> tuple[int | None, int | None]:
        """A block's rows and columns, with `None` for an axis that it spans."""
        if self.block is None:
            return 1, 16 * _RUN
        return block_along(self.block, "m"), block_along(self.block, "n")

    @property
    def _extents(self) -> tuple[int | None, int | None]:
        """A block's rows and columns, where they are known."""
        return self.block_sizes[0] or self.m, self.block_sizes[1] or self.n

    @property
    def _elements(self) -> int | None:
        rows, columns = self._extents
        return rows and columns and rows * columns

    @property
    def _run(self) -> int:
        return math.gcd(_RUN, self.n or 1, self.block_sizes[1] or 0)

    @property
    def _share(self) -> int:
        """About how many elements of a block a thread takes at a time."""
        is_small = self._elements is not None and self._elements <= _COLUMNS
        return min(16 if is_small else 32, 8 * self._run)

    @property
    def loops(self) -> bool:
        """Whether a block is too large for a workgroup's registers, or may be."""
        return self._elements is None or self._elements > _MOST_THREADS * 2 * self._share

    @cached_property
    def _team(self) -> Offset:
        """The number of threads down and across a block."""
        if self._elements is None:
            size = _THREADS
        else:
            is_spread = self.has_few_rows and self.block_sizes == (1, None)
            share = self._run if is_spread else self._share
            size = min(_MOST_THREADS, _power_above(self._elements // share + 1) // 2 or 1)
        if self.block_sizes[0] is None:
            size = max(size, _WIDEST_WAVE)
        columns = self._extents[1]
        across = min(size, _power_above(columns) // self._run) if columns else size
        return size // across, across

    @cached_property
    def _repeats(self) -> Offset:
        """How often a team is repeated down and across, to cover a block or a step of the loop."""
        (rows, columns), (down, across) = self._extents, self._team
        most = self._share // self._run
        wide = ceil_div(columns, across * self._run) if columns else most
        high = ceil_div(rows, down) if rows else most
        if not self.loops:
            return high, wide
        wide = min(wide, most)
        return min(high, _power_above(most // wide + 1) // 2), wide

    @cached_property
    def layout(self) -> LaneLayout:
        """The lane layout of the workgroup.

        A team's threads are neighbours, and read whole lines.
        """
        (down, across), (high, wide), (rows, columns) = self._team, self._repeats, self.block_sizes
        lanes = _bits(1, self._run, across) + _bits(0, 1, down)
        registers = _bits(1, 1, self._run)
        teams = _THREADS // (down * across)
        if teams > 1 and rows and not self.loops:
            # Other teams come after this one's repeats.
            registers += _bits(0, down, high)
            beside = 1
            if columns:
                registers += _bits(1, across * self._run, wide)
                beside = min(teams, _fitting(self.n, columns, _COLUMNS) // columns)
                lanes += _bits(1, columns, beside)
            lanes += _bits(0, rows, teams // beside)
        return LaneLayout(tuple(lanes), tuple(registers))

    @property
    def threads(self) -> int:
        return self.layout.lanes

    @property
    def tile(self) -> Offset:
        """The rows and columns that a workgroup holds at a time."""
        (down, across), (high, wide), (rows, columns) = self._team, self._repeats, self.layout.shape
        return max(rows, down * high), max(columns, across * self._run * wide)

    @property
    def span(self) -> tuple[int | None, int | None]:
        """The rows and columns that a workgroup takes in all, with `None` for a whole axis."""
        rows, columns = self.block_sizes
        return rows and max(rows, self.tile[0]), columns and max(columns, self.tile[1])
