"""The ways in which stages reach shared memory. Only here do the vendors' kernels differ."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler.dialects import gpu, nvvm

from compiler_plugin.formats import CHUNK_BYTES
from compiler_plugin.ir.control import when
from compiler_plugin.ir.values import Int, Val, as_val, minimum, widened
from compiler_plugin.kernels import amd, copying, nvidia
from compiler_plugin.kernels.copying import Place
from compiler_plugin.kernels.pipelined.workgroup import Workgroup

#: What a loader keeps in registers from one step to the next.
Held = tuple[Val, ...]


@dataclass(frozen=True)
class Loader(ABC):
    """Runs ahead of the main loop, and past the end of K, where it reads nothing new."""

    group: Workgroup

    @abstractmethod
    def start(self) -> Held:
        """Before the main loop."""

    @abstractmethod
    def acquire(self, step: Val) -> None:
        """Wait until the step's stage is whole, and every wave has left the one before."""

    def release(self, step: Val, held: Held) -> Held:
        """After this wave has multiplied the step's stage."""
        return held

    def finish(self) -> None:  # noqa: B027 (most loaders have nothing to finish)
        """After the main loop."""


class _AsyncLoader(Loader):
    """Copies run in the background, a group for each stage, with all stages but one in flight."""

    @abstractmethod
    def _copy(self, step: Int) -> None:
        """Start a step's group."""

    @abstractmethod
    def _wait(self, pending: int) -> None:
        """Until at most `pending` of this thread's groups are in flight."""

    @abstractmethod
    def _sync(self) -> None: ...

    def start(self) -> Held:
        for step in range(self.group.plan.config.stages - 1):
            self._copy(step)
        return ()

    def acquire(self, step: Val) -> None:
        ahead = self.group.plan.config.stages - 1
        self._wait(ahead - 1)
        self._sync()
        self._copy(step + ahead)

    def finish(self) -> None:
        # The next workgroup may get this one's shared memory.
        self._wait(0)


class CpAsyncLoader(_AsyncLoader):
    def _copy(self, step: Int) -> None:
        group, plan = self.group, self.group.plan
        first_k = step * plan.config.tile_k
        for axis, tile in group.stage(step).items():
            operand, row = group.arguments.data[axis], group.corner[axis]
            for chunk in copying.chunks(operand, tile, row, first_k, group.thread, plan.threads):
                with when(chunk.present):
                    nvidia.copy_async(chunk.destination, chunk.source, CHUNK_BYTES, chunk.valid)
        nvvm.cp_async_commit_group()

    def _wait(self, pending: int) -> None:
        nvvm.cp_async_wait_group(pending)

    def _sync(self) -> None:
        gpu.barrier()


class DirectLoader(_AsyncLoader):
    """gfx950's loads to LDS. Lanes write in order, so it is their reads that are swizzled."""

    def _copy(self, step: Int) -> None:
        group, plan = self.group, self.group.plan
        own = group.wave * (plan.target.wave_size * CHUNK_BYTES)
        for axis, tile in group.stage(step).items():
            for number, read in enumerate(_buffer_reads(group, axis, step, in_order=True)):
                destination = tile.start + own + number * plan.threads * CHUNK_BYTES
                with when(read.place.present):
                    read.buffer.copy_chunks_async(destination, read.offset, read.shift)
        amd.commit_copies()

    def _wait(self, pending: int) -> None:
        amd.wait_for_copies(pending)

    def _sync(self) -> None:
        amd.sync_lds()


class RegisterLoader(Loader):
    """While one of two stages is multiplied, the other is written and a third is in registers."""

    def start(self) -> Held:
        self._write(0, self._read(0))
        return self._read(1)

    def acquire(self, step: Val) -> None:
        amd.sync_lds()

    def release(self, step: Val, held: Held) -> Held:
        self._write(step + 1, held)
        return self._read(step + 2)

    def _read(self, step: Int) -> Held:
        reads = (read for axis in "mn" for read in _buffer_reads(self.group, axis, step))
        return tuple(read.buffer.load_chunk(read.offset, read.shift) for read in reads)

    def _write(self, step: Int, held: Held) -> None:
        group, chunks = self.group, iter(held)
        for axis, tile in group.stage(step).items():
            is_recoded = tile.element != group.arguments.data[axis].spec.element
            for place in copying.places(tile, group.thread, group.plan.threads):
                chunk = next(chunks)
                with when(place.present):
                    place.within(tile).store(_halved_as_fnuz(chunk) if is_recoded else chunk)


def _halved_as_fnuz(words: Val) -> Val:
    """E4M3FN codes, four a word, as the E4M3FNUZ codes of half their values.

    Only three differ: -0 (0x80) becomes 0, and the NaNs (0x7F and 0xFF) become 0x80.
    """
    each_byte = 0x01010101
    magnitudes = words & 0x7F * each_byte
    is_nan = (magnitudes + each_byte) >> 7 & each_byte
    signs = words & (magnitudes + 0x7F * each_byte) & 0x80 * each_byte
    return (magnitudes + is_nan) | signs


@dataclass(frozen=True)
class _BufferRead:
    place: Place
    buffer: amd.Buffer
    offset: Val
    shift: Int


def _buffer_reads(
    group: Workgroup, axis: str, step: Int, in_order: bool = False
) -> Iterator[_BufferRead]:
    """A thread's chunks of one operand's stage. Those past an edge read as zeros."""
    plan, operand, first = group.plan, group.arguments.data[axis], group.corner[axis]
    length = operand.sizes["k"] * operand.spec.element_bytes
    # The buffer holds the tile's rows alone, so its 32-bit offsets serve an operand of any size.
    rows = minimum(operand.sizes[axis] - first, plan.extent(axis))
    buffer = amd.Buffer.over(operand.at({axis: first, "k": 0}), widened(rows * length))

    shift = step * plan.row_bytes
    if plan.has_whole_steps:
        # Reading the last stage again is harmless, and saves a test in every lane.
        shift = minimum(shift, length - plan.row_bytes)
    for place in copying.places(group.stage(step)[axis], group.thread, plan.threads, in_order):
        offset = (place.row + place.rows_below) * length + place.byte
        if not plan.has_whole_steps:
            # The hardware would take what follows a row's end from the next row.
            offset = (place.byte + shift < as_val(length)).select(offset, amd.NOWHERE)
        yield _BufferRead(place, buffer, offset, shift)


LOADERS: dict[str, type[Loader]] = {
    "cp.async": CpAsyncLoader,
    "buffer": RegisterLoader,
    "buffer.lds": DirectLoader,
}
