"""How block scales that the matrix instruction applies are cut up, on their way to a stage."""

import math
from dataclasses import dataclass

from compiler_plugin.planning.staging import WORD_BYTES
from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.tensors import Dim, TensorSpec


@dataclass(frozen=True)
class ScaleWords:
    """One operand's scales for `rows` by `depth` of a tile: a byte for each row and `block`."""

    stored: TensorSpec
    #: The problem's K, if that is static.
    k: int | None
    rows: int
    depth: int
    block: int
    #: The number of operands that each have `rows` rows of the tile, one below the other.
    parts: int = 1

    @property
    def count(self) -> int:
        return self.rows * ceil_div(ceil_div(self.depth, self.block), WORD_BYTES)

    @property
    def bytes(self) -> int:
        return self.parts * self.count * WORD_BYTES

    @property
    def _word_length(self) -> int:
        return min(WORD_BYTES, self.depth // self.block)

    @property
    def piece_bytes(self) -> int:
        """How many of a word's scales are known to be aligned neighbours in memory."""
        if self.k is None or self.stored.indexing[-1] != Dim("k", self.block):
            return 1
        return math.gcd(self._word_length, ceil_div(self.k, self.block))

    @property
    def pieces(self) -> int:
        return self._word_length // self.piece_bytes
