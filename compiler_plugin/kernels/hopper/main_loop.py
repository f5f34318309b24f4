"""A consumer's main loop: multiplies the stages of one piece of work."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

from iree.compiler.dialects import nvvm

from compiler_plugin.dialects.tiles import LeftTile, SharedTile, SparseTile
from compiler_plugin.gpu.fragments import Fragment, matmul
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.promotion import promote
from compiler_plugin.gpu.ring import Ring
from compiler_plugin.gpu.sparse import metadata_words
from compiler_plugin.ir.control import loop, when
from compiler_plugin.ir.values import Val, constant, vector_of
from compiler_plugin.kernels.hopper.scales import ScaleRing
from compiler_plugin.kernels.hopper.schedulers import Work
from compiler_plugin.kernels.hopper.unpacking import Unpacker
from compiler_plugin.kernels.hopper.workgroup import Workgroup
from compiler_plugin.targets.layouts import LaneLayout


@dataclass(frozen=True)
class _Stage:
    """A pipeline stage whose loads have landed, as one consumer warpgroup sees it."""

    workgroup: Workgroup
    position: Val
    panels: list[dict[str, SharedTile]]
    #: Gives a slab's rows of the left operand over a range of K, where the panels do not hold them.
    packed: Callable[[int, int, int], LeftTile]

    def multiply(self, piece: int, first: int, depth: int, onto: Fragment | LaneLayout) -> Fragment:
        """Issue a group of wgmmas for each panel that this range of K lies in."""
        workgroup, height = self.workgroup, self.workgroup.plan.instruction.m
        (slab, strip), length = (
            divmod(piece, workgroup.plan.strips),
            min(depth, workgroup.plan.panel_k),
        )
        width = workgroup.config.tile_n // workgroup.plan.strips
        for k in range(first, first + depth, length):
            panel, within = self.panels[k // workgroup.plan.panel_k], k % workgroup.plan.panel_k
            if workgroup.plan.is_packed:
                a = self.packed(slab, k, length)
            else:
                a = panel["m"].slice_rows(workgroup.warpgroup_row, workgroup.plan.warpgroup_rows)
                a = a.slice_rows(slab * height, height).slice_k(within, length)
            b = panel["n"].slice_rows(strip * width, width).slice_k(within, length)
            onto = sums = matmul(a, b, onto)
        return sums


#: A warpgroup's sums, by slab or by strip; and whether the next stage has been seen to be full.
_Progress = tuple[tuple[Fragment, ...], Val]


@dataclass(frozen=True)
class MainLoop:
    workgroup: Workgroup
    ring: Ring

    def run(self, work: Work, issued: Callable[[], None]) -> Fragment:
        """Compute this warpgroup's sums. `issued` is called once its last wgmma has been issued."""
        plan = self.workgroup.plan
        if not (plan.promotes or plan.is_packed):
            return self._chained(work, issued)
        sums = self._stepwise(work, self._promote_stage if plan.promotes else self._add_stage)
        issued()
        return sums

    def _acquire(self, position: Val, seen_full: Val | None = None) -> list[dict[str, SharedTile]]:
        """Wait for a stage, and give its panels."""
        with when(None if seen_full is None else seen_full ^ 1):
            self.ring.wait_until_full(position)
        if self.workgroup.plan.consumers_fence:
            nvidia.fence_shared_for_async()
        return self.workgroup.stage(self.ring.slot(position))

    def _chained(self, work: Work, issued: Callable[[], None]) -> Fragment:
        """Keep the sums in the tensor cores, and issue each stage before the last has finished."""
        workgroup, plan = self.workgroup, self.workgroup.plan

        def multiply(position: Val, onto: Fragment | LaneLayout) -> Fragment:
            for panel in self._acquire(position):
                rows = panel["m"].slice_rows(workgroup.warpgroup_row, plan.warpgroup_rows)
                onto = sums = matmul(rows, panel["n"], onto)
            return sums

        first = multiply(work.position, plan.instruction.accumulator)
        with loop(1, work.steps, carry=first) as step:
            position = work.position + step.index
            step.carry = multiply(position, step.carry)
            nvvm.wgmma_wait_group_sync_aligned(plan.panels)
            self.ring.release(position - 1, workgroup.lane)
        issued()
        sums = _finished(step.carry)
        self.ring.release(work.position + work.steps - 1, workgroup.lane)
        return sums

    def _stepwise(self, work: Work, add: Callable[[_Stage, list[Fragment]], _Progress]) -> Fragment:
        """Finish each stage before the next. Another warpgroup multiplies in the gaps."""
        plan, unpacker = self.workgroup.plan, Unpacker(self.workgroup, work)
        shape = plan.instruction.m, plan.config.tile_n // plan.strips
        piece = Fragment.zeros(plan.instruction.accumulator, *shape, plan.problem.sum_type)
        start: _Progress = (piece,) * plan.slabs * plan.strips, constant(0, "i1")
        with loop(0, work.steps, carry=(start, unpacker.read(0))) as step:
            position, ((totals, seen_full), codes) = work.position + step.index, step.carry
            panels = self._acquire(position, seen_full)
            unpacked = partial(unpacker.tile, step.index, codes)
            packed = self._sparse_rows(position) if plan.staged.is_sparse else unpacked
            stage = _Stage(self.workgroup, position, panels, packed)
            ahead = unpacker.read(step.index + 1)
            step.carry = add(stage, list(totals)), ahead
        return (Fragment.stack if plan.strips == 1 else Fragment.beside)(step.carry[0][0])

    def _sparse_rows(self, position: Val) -> Callable[[int, int, int], LeftTile]:
        """Reads all of a stage's metadata now, since wgmma starves other reads of shared memory."""
        workgroup, plan, slot = self.workgroup, self.workgroup.plan, self.ring.slot(position)
        height, own = plan.instruction.m, (workgroup.warpgroup_row, plan.warpgroup_rows)
        metadata, tiles = workgroup.metadata(slot).slice_rows(*own), []
        for number, values in enumerate(workgroup.packed(slot)):
            part = metadata.slice_k(number * values.columns // 4, values.columns // 4)
            words = metadata_words(part, workgroup.warpgroup_thread, height)
            tiles.append(SparseTile(values.slice_rows(*own), words))

        def rows(slab: int, k: int, depth: int) -> SparseTile:
            number, within = divmod(k, plan.packed_k)
            return tiles[number].slice_rows(slab * height, height).slice_k(within, depth)

        return rows

    def _add_stage(self, stage: _Stage, totals: list[Fragment]) -> _Progress:
        """Add a stage in the tensor cores, and wait, to free the left operand's registers."""
        depth = self.workgroup.config.tile_k
        running = [stage.multiply(slab, 0, depth, total) for slab, total in enumerate(totals)]
        next_is_full = self.ring.is_full(stage.position + 1)
        finished = tuple(map(_finished, running))
        self.ring.release(stage.position, self.workgroup.lane)
        return finished, next_is_full

    def _promote_stage(self, stage: _Stage, totals: list[Fragment]) -> _Progress:
        """Multiply a stage, and promote the sums to f32 after each interval of K.

        A narrow tile's wgmmas are too short to hide their own latency, so a stage's run as one
        batch. A wide tile has registers for only one partial sum, which its pieces use in turn.
        """
        plan, scale_ring, position = self.workgroup.plan, ScaleRing(self.workgroup), stage.position
        layout, height = plan.instruction.accumulator, plan.instruction.m
        corners = list(
            product(
                range(0, plan.warpgroup_rows, height),
                range(0, plan.config.tile_n, totals[0].columns),
            )
        )
        depth, groups = plan.scales.interval, max(1, plan.scales.interval // plan.panel_k)
        turns = list(product(range(plan.scales.intervals), range(len(totals))))

        for batch in [turns] if plan.overlaps_intervals else [[turn] for turn in turns]:
            if batch[0] != turns[0]:
                # This passes at once, but its branch stops ptxas from starting the next wgmma
                # in the middle of the last promotion.
                self.ring.wait_until_full(position)
            running = [stage.multiply(piece, i * depth, depth, layout) for i, piece in batch]
            # wgmma starves other reads of shared memory, so issue it before waiting for them.
            nvidia.sync_warp()
            scales = [scale_ring.read(position, i, totals[s], corners[s]) for i, s in batch]
            if batch[-1] == turns[-1]:
                next_is_full = self.ring.is_full(position + 1)
            for number, (interval, piece) in enumerate(batch):
                sums = _finished(running[number], behind=(len(batch) - 1 - number) * groups)
                if (interval, piece) == turns[-1]:
                    self.ring.release(position, self.workgroup.lane)
                totals[piece] = _pinned(promote(totals[piece], sums, scales[number], plan.checks))
        return tuple(totals), next_is_full


def _finished(sums: Fragment, behind: int = 0) -> Fragment:
    """Wait for the matmul that makes `sums`, but not for the groups issued `behind` it."""
    nvvm.wgmma_wait_group_sync_aligned(behind)
    return _pinned(sums)


def _pinned(sums: Fragment) -> Fragment:
    return sums.with_atoms([vector_of(list(map(nvidia.pinned, a.elements()))) for a in sums.atoms])
