"""The pipeline for few rows, in which the weights go from memory straight to a wave's registers.

No two waves share a column, so shared memory would only be a detour. The left operand and any
scales still pass through the stages, in lock step.
"""

from functools import partial

from compiler_plugin.dialects.tiles import RegisterTile
from compiler_plugin.gpu.copy.reading import RowBuffer
from compiler_plugin.gpu.mma.operands import Rows
from compiler_plugin.gpu.pipeline.lock_step import LockStep
from compiler_plugin.gpu.pipeline.own_loads import Held
from compiler_plugin.gpu.schedule.scheduler import Work
from compiler_plugin.gpu.stage import Stage
from compiler_plugin.ir.values import Val
from compiler_plugin.spec.formats import CHUNK_BYTES

#: For each row of atoms of a wave's weights, a lane's chunks along K.
Chunks = tuple[tuple[Val, ...], ...]


class Streaming(LockStep):
    """Lock step with the weights in registers: the last item of `Held`, reloaded after each use."""

    def start(self, work: Work) -> Held:
        weights = self._stream(Stage(self.workgroup, work, 0))
        return (*super().start(work), weights)

    def in_registers(self, held: Held) -> dict[str, Rows]:
        return {"n": partial(self._rows, held[-1])}

    def advance(self, stage: Stage, held: Held) -> Held:
        weights = self._stream(stage.after(1))
        return (*super().advance(stage, held[:-1]), weights)

    def _stream(self, stage: Stage) -> Chunks:
        """Start a step's loads, of the chunks that `lowering.lane_chunks` gives this lane."""
        workgroup, plan, chunks = self.workgroup, self.workgroup.plan, []
        height, lanes = plan.mma.instruction.n, plan.target.wave_size
        row = workgroup.offset("n") + workgroup.lane % height
        byte, stride = workgroup.lane // height * CHUNK_BYTES, lanes // height * CHUNK_BYTES
        for source in workgroup.arguments.within(stage.work.group).sources("n"):
            span = stage.work.column, plan.share("n")
            rows = RowBuffer.of(source.data, *span, "k" in plan.whole_axes, plan.target)
            shift = source.data.bytes_along_row(self.loads.first_k(stage))
            for first in range(0, plan.mma.share("n"), height):
                places = range(0, plan.config.tile_k * source.data.spec.bits // 8, stride)
                offsets = (rows.offset(row + first, byte + place, shift) for place in places)
                chunks.append(tuple(rows.buffer.load_chunk(at, shift) for at in offsets))
        return tuple(chunks)

    def _rows(self, chunks: Chunks, first: int, count: int, k: int, depth: int) -> RegisterTile:
        plan = self.workgroup.plan
        top, bottom = (row // plan.mma.instruction.n for row in (first, first + count))
        start, stop = (at * len(chunks[0]) // plan.config.tile_k for at in (k, k + depth))
        atoms = tuple(chunk for row in chunks[top:bottom] for chunk in row[start:stop])
        return RegisterTile(plan.staged.operands["n"].element, count, depth, atoms)
