"""Which element of a matrix each register of each lane holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

Offset = tuple[int, int]


@dataclass(frozen=True)
class LaneLayout:
    """The layout of a matrix over lanes. Each set bit of a lane or register number adds an offset.

    With lane bits (0,2) (0,4) (1,0).. and register bits (0,1) (8,0), as in `mma.sync`:

                 column 0 1 2 3 4 5 6 7
        row 0    lane   0 0 1 1 2 2 3 3     registers 0 1
        row 1           4 4 5 5 6 6 7 7
        ...
        row 8           0 0 1 1 2 2 3 3     registers 2 3
    """

    lane_bits: tuple[Offset, ...]
    register_bits: tuple[Offset, ...]
    #: The offsets of elements that other threads hold, with a layout like this one.
    gaps: tuple[Offset, ...] = ()

    def __post_init__(self) -> None:
        for axis, extent in enumerate(self.shape):
            steps = sorted(bit[axis] for bit in self._bits if bit[axis])
            if steps != [1 << i for i in range(extent.bit_length() - 1)]:
                raise ValueError(f"{self} does not hold every element exactly once")

    @property
    def _bits(self) -> tuple[Offset, ...]:
        return self.lane_bits + self.register_bits + self.gaps

    @cached_property
    def shape(self) -> Offset:
        rows, columns = _combine(self._bits, -1)
        return rows + 1, columns + 1

    @property
    def lanes(self) -> int:
        return 1 << len(self.lane_bits)

    @cached_property
    def registers(self) -> tuple[Offset, ...]:
        """Each register's offset from the lane's first element."""
        bits = self.register_bits
        return tuple(_combine(bits, number) for number in range(1 << len(bits)))

    def run(self, axis: int) -> int:
        """How many consecutive registers hold consecutive elements along `axis`."""
        length = 1
        for bit in self.register_bits:
            if bit[axis] != length:
                break
            length *= 2
        return length

    def relabelled(self, weights: Sequence[int]) -> "LaneLayout":
        """The layout of some atoms side by side, if bit `i` of a column is worth `weights[i]`."""

        def moved(bit: Offset) -> Offset:
            return bit[0], bit[1] and weights[bit[1].bit_length() - 1]

        atoms = [(0, weight) for weight in weights[self.shape[1].bit_length() - 1 :]]
        registers = sorted([*map(moved, self.register_bits), *atoms])
        return LaneLayout(tuple(map(moved, self.lane_bits)), tuple(registers))

    def operand_weights(self, run: int) -> list[int]:
        """The relabelling after which a lane has `run` neighbouring columns, as in an operand."""
        own, width = self.run(1), self.shape[1]
        powers = [1 << bit for bit in range((run * width // own).bit_length() - 1)]
        lanes = [power for power in powers if power >= run]
        return [*(p for p in powers if p < own), *lanes, *(p for p in powers if own <= p < run)]

    def transposed(self) -> "LaneLayout":
        kinds = self.lane_bits, self.register_bits, self.gaps
        return LaneLayout(*(tuple((column, row) for row, column in bits) for bits in kinds))


def _combine(bits: tuple[Offset, ...], number: int) -> Offset:
    chosen = [bit for position, bit in enumerate(bits) if number >> position & 1]
    return sum(row for row, _ in chosen), sum(column for _, column in chosen)


#: The number of lanes that share a row of an NVIDIA fragment.
QUAD = 4

#: A warp's 16x8 accumulator.
MMA_SYNC_16X8 = LaneLayout(((0, 2), (0, 4), (1, 0), (2, 0), (4, 0)), ((0, 1), (8, 0)))

#: Eight columns of a warpgroup's accumulator: four warps' 16x8, one above the other.
WGMMA_64X8 = LaneLayout((*MMA_SYNC_16X8.lane_bits, (16, 0), (32, 0)), MMA_SYNC_16X8.register_bits)

#: Eight columns of tensor memory, as one of two warpgroups reads them. A warp may read only its own
#: 32 of the 128 rows, and takes half of those.
TCGEN05_128X8 = LaneLayout(
    (*MMA_SYNC_16X8.lane_bits, (32, 0), (64, 0)), MMA_SYNC_16X8.register_bits, gaps=((16, 0),)
)

#: The layouts of MFMA's results, transposed. A lane's registers run down a column of the
#: instruction's own result, so the lowering exchanges the operands: then they run along a row, for
#: wide stores.
MFMA_16X16 = LaneLayout(((1, 0), (2, 0), (4, 0), (8, 0), (0, 4), (0, 8)), ((0, 1), (0, 2)))
MFMA_32X32 = LaneLayout(
    ((1, 0), (2, 0), (4, 0), (8, 0), (16, 0), (0, 4)), ((0, 1), (0, 2), (0, 8), (0, 16))
)
#: The layout of RDNA4's results, transposed in the same way.
WMMA_16X16 = LaneLayout(((1, 0), (2, 0), (4, 0), (8, 0), (0, 8)), ((0, 1), (0, 2), (0, 4)))
