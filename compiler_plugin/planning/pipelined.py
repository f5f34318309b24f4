"""Which pipelined kernels are legal, and which are worth considering."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from compiler_plugin.planning import pipelined_cost
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.pipelined_plan import (
    LARGEST_TILE,
    SIMDS,
    PipelinedPlan,
)
from compiler_plugin.planning.planner import Planner
from compiler_plugin.planning.staging import LINE_BYTES, SPARSE_CHUNK
from compiler_plugin.planning.tma import ROW_BYTES
from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.formats import CHUNK_BYTES
from compiler_plugin.spec.tensors import Dim, Indexing
from compiler_plugin.targets.instructions import Instruction

_ROW_BYTES = (16, 32, 64, 128, 256, 512)
_EXTENTS = (8, 16, 32, 64, 128, 256)
_WAVE_GRIDS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4))
_STAGES = (2, 3, 4, 6)
_MAX_STAGES = 8
_MAX_WAVES = 16
#: The most chunks that a thread copies for a stage. More would bloat the loop, and AMD's counter of
#: loads in flight stops at 63.
_MAX_CHUNKS = 16
#: The fields of a configuration that this kernel obeys. The rest are Hopper's.
_FIELDS = {
    *("tile_m", "tile_n", "tile_k", "stages", "groups_m", "groups_n"),
    *("split_k", "loader", "swap", "band", "ragged"),
}
_SMALLEST_TILE = 16
_SPLITS = (2, 4, 8, 16, 32)
#: A split with fewer steps than this would spend most of its time filling the pipeline.
_LEAST_STEPS = 4


@dataclass(frozen=True)
class PipelinedPlanner(Planner[PipelinedPlan]):
    """Candidates that do not split K all add in one order, and so give the same bits."""

    max_variants = 4

    def _new_plan(self, config: KernelConfig) -> PipelinedPlan:
        return PipelinedPlan(self.oriented(config), config, self.target)

    def wave_block(self, config: KernelConfig) -> Indexing:
        return tuple(Dim(axis, self.plan(config).wave_share(axis)) for axis in "mn")

    def microseconds(self, config: KernelConfig, m: int, n: int, k: int, g: int = 1) -> float:
        sizes = (n, m) if config.swap else (m, n * self.problem.weights)
        return pipelined_cost.microseconds(self.plan(config), *sizes, k, g)

    def candidates(self) -> Iterator[KernelConfig]:
        for tile_k in self._depths():
            instruction = self._probe(tile_k).suitable_instructions[0]
            for shape in self._shapes(tile_k, instruction):
                plan = self.plan(shape)
                for stages in (2,) if self.target.copies == "buffer" else _STAGES:
                    is_filled = self.problem.k is None or (stages - 1) * tile_k <= self.problem.k
                    fits = stages * plan.stage_bytes <= self.target.shared_bytes
                    if fits and (stages == 2 or is_filled):
                        for ragged, split_k in product(self.raggedness, self._splits(plan)):
                            yield replace(shape, stages=stages, ragged=ragged, split_k=split_k)

    def _splits(self, plan: PipelinedPlan) -> list[int]:
        """The values of `split_k` worth scoring.

        K is split only where the result is too small to give every processor a tile of any size.
        """
        problem, config = plan.problem, plan.config
        if not (problem.m and problem.n and problem.k and problem.g):
            return [1]
        m, n, g = problem.m, problem.n, problem.g

        def workgroups_per_tile(rows: int, columns: int) -> int:
            return self.target.processors // (g * ceil_div(m, rows) * ceil_div(n, columns))

        if workgroups_per_tile(_SMALLEST_TILE, _SMALLEST_TILE) < 2:
            return [1]
        by_processors = workgroups_per_tile(config.tile_m, plan.share("n"))
        most = min(by_processors, problem.k // config.tile_k // _LEAST_STEPS)
        return [1, *(splits for splits in _SPLITS if splits <= most)]

    def dispatches(self, config: KernelConfig) -> int:
        return 1 + (config.split_k > 1)

    def _probe(self, tile_k: int) -> PipelinedPlan:
        swap = self.problem.rhs.is_sparse
        return self.plan(KernelConfig(LARGEST_TILE, LARGEST_TILE, tile_k, stages=2, swap=swap))

    def _depths(self) -> list[int]:
        """The values of `tile_k` that give the best instruction and interval."""
        k, bits = self.problem.k, self._probe(1).element_bits
        probes = [self._probe(8 * row_bytes // bits) for row_bytes in _ROW_BYTES]
        probes = [probe for probe in probes if probe.suitable_instructions]
        if k is not None and k * bits < 8 * LINE_BYTES:
            return [next(probe.config.tile_k for probe in probes if probe.config.tile_k >= k)]
        deepest = probes[-1]

        def adds_alike(probe: PipelinedPlan) -> bool:
            same_interval = not probe.promotes or probe.interval == deepest.interval
            best = probe.suitable_instructions[0]
            return same_interval and best == deepest.suitable_instructions[0]

        def is_useful(probe: PipelinedPlan) -> bool:
            """Short rows waste cache lines, and long ones need a K of several stages."""
            if probe.row_bytes > LINE_BYTES:
                return k is None or k > probe.config.tile_k
            return probe.row_bytes >= LINE_BYTES // 2

        return [probe.config.tile_k for probe in probes if is_useful(probe) and adds_alike(probe)]

    def _shapes(self, tile_k: int, instruction: Instruction) -> Iterator[KernelConfig]:
        """The tiles worth scoring, and how waves share them."""

        def extents(size: int | None, atom: int) -> list[int]:
            useful = [extent for extent in _EXTENTS if size is None or extent < 2 * size]
            return [extent for extent in useful if extent >= atom] or [atom]

        is_row_major = all(result.axes[-1] == "n" for result in self.problem.results)
        # Only the instruction's left operand can be sparse.
        for swap in (self.problem.rhs.is_sparse,) if instruction.is_sparse else (False, True):
            sizes = (self.problem.n, self.problem.m) if swap else (self.problem.m, self.problem.n)
            widths = [extent * self.problem.weights for extent in extents(sizes[1], instruction.n)]
            tiles = product(extents(sizes[0], instruction.m), widths)
            for (tile_m, tile_n), (groups_m, groups_n) in product(tiles, _WAVE_GRIDS):
                # A swap costs row-major results their wide stores, so it must gain a narrower tile.
                if swap and is_row_major and tile_n >= instruction.m and not instruction.is_sparse:
                    continue
                if tile_m < groups_m * instruction.m or tile_n < groups_n * instruction.n:
                    continue
                # Only a small tile is worth fewer waves than a processor has matrix units.
                atoms = tile_m * tile_n // (instruction.m * instruction.n)
                if self.problem.weights > 1 or any(self.problem.maxima):
                    atoms = tile_m // instruction.m  # a wave may have to take whole rows
                if groups_m * groups_n < min(atoms, SIMDS):
                    continue
                # The tiles that one L2 serves at a time should form about a square.
                side = (self.target.processors / self.target.chiplets * tile_n / tile_m) ** 0.5
                band = 1 << max(0, int(side).bit_length() - 1)
                yield KernelConfig(
                    tile_m, tile_n, tile_k, 2, groups_m, groups_n, swap=swap, band=band
                )

    def broken_rules(self, config: KernelConfig) -> Iterator[str]:
        return self._broken_rules(self.plan(config), self._is_short_of_registers)

    @cached_property
    def _is_short_of_registers(self) -> bool:
        """Whether every kernel for general sizes exceeds the usual limit of registers.

        This is never so for a merged problem, which can be left unmerged.
        """
        if self.problem.weights > 1 or self.problem.maxima:
            return False
        general = (
            self.plan(config) for config in self.candidates() if not self.requirements(config)
        )
        return all(any(self._broken_rules(plan, takes_all_registers=False)) for plan in general)

    def _broken_rules(self, plan: PipelinedPlan, takes_all_registers: bool) -> Iterator[str]:
        config, target = plan.config, self.target
        if foreign := config.changes().keys() - _FIELDS:
            yield f"{target.name} kernels have no choice of {min(foreign)}"
        if plan.row_bytes not in _ROW_BYTES:
            depths = (str(8 * row_bytes // plan.element_bits) for row_bytes in _ROW_BYTES)
            yield f"tile_k must be one of {', '.join(depths)}"
        if max(config.tile_m, config.tile_n) > LARGEST_TILE:
            yield f"a tile has at most {LARGEST_TILE} rows and columns"
        if config.groups > _MAX_WAVES:
            yield f"a workgroup has at most {_MAX_WAVES} waves"
        if plan.staged.is_sparse and config.tile_k % SPARSE_CHUNK:
            yield f"with a sparse left operand, tile_k must be a multiple of {SPARSE_CHUNK}"
        if not plan.fitting_instructions:
            shape = f"{plan.wave_extent('m')}x{plan.wave_extent('n')}x{plan.interval}"
            yield f"no matrix instruction of {target.name} divides each wave's {shape}"
        if target.copies == "buffer" and config.stages != 2:
            yield f"{target.name} kernels have two stages"
        if not 2 <= config.stages <= _MAX_STAGES:
            yield f"it needs from 2 to {_MAX_STAGES} stages"
        if not plan.fits:
            yield f"it needs {plan.shared_bytes} bytes of shared memory, of {target.shared_bytes}"
        if plan.chunks > _MAX_CHUNKS:
            yield f"a thread copies at most {_MAX_CHUNKS * CHUNK_BYTES} bytes of a stage"
        limit = plan.owned_registers if takes_all_registers else plan.register_limit
        if plan.registers > limit:
            yield f"it needs about {plan.registers} registers a thread, of {limit}"
        if config.split_k > 1:
            yield from _broken_split_rules(plan)
        if plan.uses_tma:
            yield from _broken_tma_rules(plan)


def _broken_split_rules(plan: PipelinedPlan) -> Iterator[str]:
    problem, config = plan.problem, plan.config
    if config.split_k > _SPLITS[-1]:
        yield f"K is split at most {_SPLITS[-1]} ways"
    if ceil_div(problem.k or 0, config.tile_k) < config.split_k:
        yield "split_k needs a static K with a stage for each split"
    if problem.maxima or problem.grouping:
        yield "split_k cannot be used with groups of rows, or with an epilogue that takes maxima"


def _broken_tma_rules(plan: PipelinedPlan) -> Iterator[str]:
    if not plan.target.has_tma:
        yield f"{plan.target.name} has no TMA"
    if plan.staged.is_sparse or len(plan.blocks) == 2:
        yield "the TMA loader needs dense operands, one of which is multiplied as it is stored"
    if plan.row_bytes > ROW_BYTES:
        yield f"TMA swizzles rows of at most {ROW_BYTES} bytes, so tile_k is too large"
