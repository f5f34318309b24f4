"""How a GEMM's epilogue gets its inputs, and how it stores its results."""

from collections.abc import Iterator
from functools import cached_property

from compiler_plugin.planning.parts.mma import WARP, WARP_ROWS, WARPGROUP
from compiler_plugin.planning.parts.part import Part, Region, Requirement
from compiler_plugin.planning.tma import BARRIER_BYTES, ROW_BYTES, SWIZZLE_ALIGNMENT, TMA_ALIGNMENT
from compiler_plugin.rounding import ceil_div, round_up
from compiler_plugin.spec.formats import CHUNK_BYTES
from compiler_plugin.spec.tensors import MN, TensorSpec


class InputsPlan(Part):
    """The epilogue's scalars and vectors, which a warpgroup fetches while its wgmmas run."""

    def is_early(self, spec: TensorSpec) -> bool:
        """Whether an input is fetched before the main loop, and not where the epilogue uses it."""
        return self.plan.mma.is_async and len(spec.indexing) < 2

    def length(self, spec: TensorSpec) -> int:
        """How many values of an input a warpgroup keeps in shared memory, if any."""
        return self.plan.mma.share(spec.axes[0]) if self.is_early(spec) and spec.axes else 0

    @cached_property
    def bytes(self) -> int:
        """The bytes of shared memory that one warpgroup needs for the input vectors."""
        sizes = (self.length(spec) * spec.element_bytes for spec in self.problem.inputs)
        return sum(round_up(size, CHUNK_BYTES) for size in sizes)

    def regions(self) -> Iterator[Region]:
        if self.bytes:
            yield Region("vectors", self.plan.specialised.warpgroups * self.bytes, CHUNK_BYTES)

    @property
    def registers(self) -> int:
        early = filter(self.is_early, self.problem.inputs)
        return sum(ceil_div(self.length(spec) or 1, WARPGROUP) for spec in early)

    def broken_rules(self) -> Iterator[str]:
        if not all(map(self.plan.mma.holds_both_halves, self.problem.halved)):
            yield "each thread must hold both halves of the heads that the epilogue rotates"


class WriterPlan(Part):
    """Each thread stores its results straight from its registers, in any size and layout."""

    @property
    def tensor_maps(self) -> int:
        return 0

    def spare_regions(self) -> Iterator[Region]:
        """The shared memory that the writer takes from what the other parts leave."""
        yield from ()


class TmaWriterPlan(WriterPlan):
    """TMA stores the results from shared memory. A piece is one warp's rows of one slab."""

    @property
    def fields(self) -> tuple[str, ...]:
        # The pieces follow the layout of wgmma's sums.
        return ("writer",) if self.plan.mma.is_async else ()

    @property
    def tensor_maps(self) -> int:
        return len(self.problem.results)

    @property
    def _widest(self) -> int:
        return max(result.element_bytes for result in self.problem.results)

    @cached_property
    def columns(self) -> int:
        """The width of a piece, which is a power of two."""
        tile_n = self.plan.share("n")
        most = min(ROW_BYTES // self._widest, 1 << tile_n.bit_length() - 1)
        # Joined pieces lose nothing by being narrower, if less of the tile is then stored twice.
        widths = (most, min(most, 32)) if self.warps > 1 else (most,)
        return min(widths, key=lambda width: round_up(tile_n, width))

    @property
    def warps(self) -> int:
        """The number of warps that hand their pieces to TMA together.

        In a column-major result one warp's rows make short runs, which TMA is slow with. A sparse
        kernel has such a result as a rule, and little time for each tile, so it joins four.
        """
        results = self.problem.results
        are_short = all(spec.indexing != MN and spec.element_bytes <= 2 for spec in results)
        return 4 if self.plan.staged.is_sparse and are_short else 1

    @cached_property
    def pieces(self) -> int:
        """The pieces that each warp stores. Two overlap if `columns` does not divide the tile."""
        return self.plan.mma.slabs * ceil_div(self.plan.share("n"), self.columns)

    @property
    def buffer_bytes(self) -> int:
        """The size of a buffer that holds one piece of each result.

        Each has the same power of two bytes, which is a multiple of the swizzle's period.
        """
        return len(self.problem.results) * WARP_ROWS * self.columns * self._widest

    @cached_property
    def _set_bytes(self) -> int:
        """The size of one buffer for each of the warps that multiply."""
        return self.plan.specialised.warpgroups * WARPGROUP // WARP * self.buffer_bytes

    @cached_property
    def buffers(self) -> int:
        """The buffers of each warp: as many as are of use and fit, and one at least."""
        return max(1, min(self.pieces, self.plan.spare_bytes // self._set_bytes))

    def regions(self) -> Iterator[Region]:
        yield Region("maps_barrier", BARRIER_BYTES, BARRIER_BYTES)

    def spare_regions(self) -> Iterator[Region]:
        yield Region("stores", self.buffers * self._set_bytes, SWIZZLE_ALIGNMENT)

    def requirements(self) -> Iterator[Requirement]:
        for result in self.problem.results:
            yield Requirement(result.axes[-1], TMA_ALIGNMENT // result.element_bytes)

    def broken_rules(self) -> Iterator[str]:
        problem = self.problem
        if any(problem.is_grouped(result.axes[-1]) for result in problem.results):
            yield "TMA cannot keep to a group's part of a column-major result"
        by_rows = [result for result in problem.results if result.indexing == MN]
        if any(self.plan.share("n") * result.element_bytes % TMA_ALIGNMENT for result in by_rows):
            yield f"TMA stores only rows of whole {TMA_ALIGNMENT}-byte units"
