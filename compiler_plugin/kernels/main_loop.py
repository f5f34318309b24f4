"""The GEMM's main loop, in which a consumer multiplies the stages of one piece of work."""

from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Generic

from iree.compiler.dialects import nvvm

from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.mma.operands import Operands, finished, pinned, sparse_rows
from compiler_plugin.gpu.mma.unpacking import Unpacker
from compiler_plugin.gpu.pipeline.pipeline import Held, Pipeline
from compiler_plugin.gpu.promotion import promote
from compiler_plugin.gpu.scales.scales import ScaleReader
from compiler_plugin.gpu.schedule.scheduler import Work
from compiler_plugin.gpu.stage import Stage
from compiler_plugin.ir.control import keep_rolled, loop
from compiler_plugin.ir.values import Int
from compiler_plugin.planning.plan import GemmPlan
from compiler_plugin.targets.layouts import LaneLayout, Offset

#: A consumer's sums, in the pieces that it multiplies at a time.
Pieces = tuple[Fragment, ...]
#: The numbers of an interval of K and of a piece, whose partial sums are promoted together.
_Part = tuple[int, int]


@dataclass(frozen=True)
class MainLoop(Generic[Held]):
    plan: GemmPlan
    pipeline: Pipeline[Held]
    work: Work

    def run(self) -> Fragment:
        """Compute this consumer's sums."""
        return self._chained() if self.plan.mma.chains else self._stepwise()

    def _stage(self, step: Int) -> Stage:
        return Stage(self.pipeline.workgroup, self.work, step)

    def _stepwise(self) -> Fragment:
        """Finish each stage before the next. Other consumers multiply in the gaps."""
        plan, mma, pipeline, work = self.plan, self.plan.mma, self.pipeline, self.work
        zeros = Fragment.zeros(mma.instruction.accumulator, *mma.piece, plan.problem.sum_type)
        unpacker = Unpacker(pipeline.workgroup, work)
        first_scales = pipeline.scales.read_ahead(work, 0)
        start = (zeros,) * len(self._corners), pipeline.start(work), unpacker.read(0), first_scales
        with loop(0, work.steps, carry=start) as step:
            if not mma.is_async:
                # Unrolled, a short K's steps overlap until their registers spill.
                keep_rolled()
            stage, (totals, held, codes, early) = self._stage(step.index), step.carry
            scales = pipeline.scales.reader(work, step.index, early)
            early = pipeline.scales.read_ahead(work, step.index + 1)
            pipeline.acquire(stage, held)
            elsewhere = pipeline.in_registers(held)
            if plan.config.unpack:
                elsewhere["m"] = partial(unpacker.tile, stage, codes)
            elif plan.staged.is_sparse:
                elsewhere["m"] = sparse_rows(stage)
            operands = Operands(stage, elsewhere, pipeline.scales.tiles(stage))
            codes = unpacker.read(step.index + 1)
            totals, held = self._multiply(operands, scales, totals, held)
            step.carry = totals, pipeline.advance(stage, held), codes, early
        pipeline.finish(work)
        return (Fragment.stack if mma.strips == 1 else Fragment.beside)(step.carry[0])

    @property
    def _corners(self) -> list[Offset]:
        """Where each piece starts in the consumer's part of the tile."""
        mma, (height, width) = self.plan.mma, self.plan.mma.piece
        return list(product(range(0, mma.extent("m"), height), range(0, mma.extent("n"), width)))

    def _multiply(
        self, operands: Operands, scales: ScaleReader, totals: Pieces, held: Held
    ) -> tuple[Pieces, Held]:
        """Add a stage to the sums, with an equal share of the pieces in each turn."""
        mma, turns = self.plan.mma, self.plan.pipeline.turns
        done: Pieces = ()
        for turn in range(turns):
            own = slice(turn * len(totals) // turns, (turn + 1) * len(totals) // turns)
            corners = self._corners[own]
            read = partial(self._read, operands, corners)
            held = self.pipeline.begin_turn(operands.stage, turn, held, read)
            add = partial(self._promote, scales) if mma.promotes else self._add
            sums, held = add(operands, corners, totals[own], held)
            done += sums
        return done, held

    def _read(self, operands: Operands, corners: list[Offset]) -> None:
        """Read the pieces' operands now, and not just before each instruction."""
        mma = self.plan.mma
        for first, corner in product(range(0, self.plan.config.tile_k, mma.interval), corners):
            list(operands.read(corner, mma.piece, first, mma.interval))

    def _add(
        self, operands: Operands, corners: list[Offset], totals: Pieces, held: Held
    ) -> tuple[Pieces, Held]:
        """Add a stage to the sums in the matrix unit."""
        mma, depth = self.plan.mma, self.plan.config.tile_k
        running = [
            operands.multiply(corner, mma.piece, 0, depth, total)
            for corner, total in zip(corners, totals, strict=True)
        ]
        held = self.pipeline.end_turn(operands.stage, held)
        totals = tuple(finished(mma, sums) for sums in running)
        self.pipeline.release(operands.stage)
        return totals, held

    def _promote(
        self,
        scales: ScaleReader,
        operands: Operands,
        corners: list[Offset],
        totals: Pieces,
        held: Held,
    ) -> tuple[Pieces, Held]:
        """Multiply a stage, and promote the sums to f32 after each interval of K.

        A narrow tile's wgmmas are too short to hide their own latency, so a stage's run as one
        batch, as do a ping-pong wave's. Otherwise there are registers for only one partial sum.
        """
        mma, stage, sums = self.plan.mma, operands.stage, list(totals)
        depth, layout = mma.interval, mma.instruction.accumulator
        groups_a_part = max(1, depth // mma.panel_k)
        parts = list(product(range(mma.intervals), range(len(corners))))
        factors = cache(lambda interval, piece: scales(interval, sums[piece], corners[piece]))

        for batch in [parts] if mma.overlaps_intervals else [[part] for part in parts]:
            if mma.is_async and batch[0] != parts[0]:
                self.pipeline.separate(stage)
            running = [
                operands.multiply(corners[piece], mma.piece, interval * depth, depth, layout)
                for interval, piece in batch
            ]
            if mma.is_async:
                # wgmma starves other reads of shared memory, so issue it before waiting for them.
                nvidia.sync_warp()
            for part in self._read_together(parts, batch):
                factors(*part)
            if batch[-1] == parts[-1]:
                held = self.pipeline.end_turn(stage, held)
            for number, (interval, piece) in enumerate(batch):
                own, behind = factors(interval, piece), (len(batch) - 1 - number) * groups_a_part
                partial_sums = finished(mma, running[number], behind)
                if (interval, piece) == parts[-1]:
                    self.pipeline.release(stage)
                sums[piece] = pinned(mma, promote(sums[piece], partial_sums, own, self.plan.checks))
        return tuple(sums), held

    def _read_together(self, parts: list[_Part], batch: list[_Part]) -> list[_Part]:
        """The parts whose scales are read as soon as a batch is issued. Others' wait their turn."""
        mma = self.plan.mma
        if mma.is_async and mma.intervals == mma.strips == 1:
            # One read then serves the pieces that share a scale.
            return parts
        return batch if self.plan.scales.fit_beside_sums else batch[:1]

    def _chained(self) -> Fragment:
        """Keep the sums in the tensor cores, and issue each stage before the last has finished."""
        plan, mma, pipeline, work = self.plan, self.plan.mma, self.pipeline, self.work

        def multiply(step: Int, onto: Fragment | LaneLayout) -> Fragment:
            pipeline.acquire(stage := self._stage(step))
            operands = Operands(stage, {}, pipeline.scales.tiles(stage))
            shape = mma.extent("m"), mma.extent("n")
            return operands.multiply((0, 0), shape, 0, plan.config.tile_k, onto)

        pipeline.start(work)
        with loop(1, work.steps, carry=multiply(0, mma.instruction.accumulator)) as step:
            step.carry = multiply(step.index, step.carry)
            nvvm.wgmma_wait_group_sync_aligned(plan.stage.panels)
            pipeline.release(self._stage(step.index).previous)
        pipeline.finish(work)
        sums = finished(mma, step.carry)
        pipeline.release(self._stage(work.steps).previous)
        return sums
