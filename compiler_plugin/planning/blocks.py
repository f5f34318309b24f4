"""How the threads of a converting loader divide a tile, and what that costs them."""

import math
from dataclasses import dataclass
from functools import cached_property

from compiler_plugin.planning.staging import LINE_BYTES, WORD_BYTES, Staging
from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.formats import CHUNK_BYTES, ELEMENT_BITS
from compiler_plugin.spec.tensors import TensorSpec, block_along


@dataclass(frozen=True)
class Blocks:
    """A tile of `rows` by `depth`, cut into the blocks that one thread reads and converts.

    A block is whole chunks of the tile, and is made of runs of neighbouring bytes of memory: one
    along K; or, to transpose, one across the rows for each K of a chunk.
    """

    staging: Staging
    rows: int
    depth: int
    #: The number of threads that share the tile, which is a power of two.
    threads: int
    #: How many such tiles a stage has.
    copies: int = 1

    @property
    def chunk_length(self) -> int:
        return 8 * CHUNK_BYTES // ELEMENT_BITS[self.staging.element]

    def _shape(self, run_bytes: int) -> tuple[int, int]:
        run = 8 * run_bytes // self.staging.stored.bits
        return (run, self.chunk_length) if self.staging.is_transposed else (1, run)

    @cached_property
    def run_bytes(self) -> int:
        """The bytes that a thread reads in one run: the most that leaves no thread idle."""

        def divides(size: int) -> bool:
            height, length = self._shape(size)
            return not (self.rows % height or self.depth % length or length % self.chunk_length)

        sizes = list(filter(divides, (16, 8, 4)))
        most = self.rows * self.depth // self.threads
        return next((size for size in sizes if math.prod(self._shape(size)) <= most), sizes[-1])

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape(self.run_bytes)

    @property
    def count(self) -> int:
        return self.rows * self.depth // math.prod(self.shape)

    @property
    def passes(self) -> int:
        """How many blocks a thread takes."""
        return ceil_div(self.count, self.threads)

    def spans(self, part: TensorSpec) -> tuple[int, int]:
        """How many of a block's rows, and how much of its K, share one scale or zero point."""
        height, length = self.shape
        is_by_row = any(axis != "k" for axis in part.axes)
        return 1 if is_by_row else height, math.gcd(length, block_along(part.indexing, "k") or 0)

    @property
    def run_words(self) -> int:
        """The registers that reading a run takes.

        A sparse run is half as long, and has metadata.
        """
        if self.staging.is_expanded:
            return self.run_bytes // 2 // WORD_BYTES + 1
        return self.run_bytes // WORD_BYTES + (self.staging.alignment < WORD_BYTES)

    @cached_property
    def registers(self) -> int:
        """The registers that a thread holds between reading and writing."""
        staging, elements = self.staging, math.prod(self.shape)
        runs = self.shape[1] if staging.is_transposed else 1
        words = runs * self.run_words
        parts = [part for part in (staging.scale, staging.zero) if part]
        each_block = words + sum(elements // math.prod(self.spans(p)) for p in parts)
        return self.copies * self.passes * each_block

    @property
    def temporaries(self) -> int:
        """About how many more registers a thread needs for addresses and half-converted words."""
        staging = self.staging
        return 8 + 8 * staging.is_transposed + 16 * (staging.alignment < WORD_BYTES)

    @property
    def instructions(self) -> float:
        """About how many instructions a thread spends on the tile."""
        chunks = self.copies * self.passes * math.prod(self.shape) / self.chunk_length
        return chunks * self.staging.instructions

    @property
    def requests(self) -> float:
        """How many pieces of cache lines the tile's reads ask for."""
        staging, bits = self.staging, self.staging.stored.bits
        # Neighbouring threads cover a power of two of the rows, or else all of K.
        together = self.rows & -self.rows if staging.is_transposed else self.depth
        pieces = self.rows * self.depth * bits // min(together * bits, 8 * LINE_BYTES)
        if staging.is_transposed and staging.length and staging.length <= together:
            pieces = ceil_div(staging.length * self.depth * bits, 8 * LINE_BYTES)  # rows adjoin
        loads = self.run_bytes // min(self.run_bytes, max(staging.alignment, WORD_BYTES))
        # Those for scales and zero points mostly find them in L1, and count for less.
        parts = self.rows * (bool(staging.scale) + bool(staging.zero)) / 4
        return self.copies * (pieces * loads + parts)
