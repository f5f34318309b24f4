"""The ways in which stages reach shared memory. Only here do the vendors' kernels differ."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from iree.compiler.dialects import gpu, nvvm

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.gpu.arguments import GlobalTensor
from compiler_plugin.gpu.copy import converter, copying
from compiler_plugin.gpu.copy.converter import Converter
from compiler_plugin.gpu.copy.reading import RowBuffer
from compiler_plugin.gpu.copy.tensor_maps import Box, MapTable
from compiler_plugin.gpu.isa import amd, nvidia
from compiler_plugin.gpu.ring import Ring
from compiler_plugin.ir.control import branch, keep_rolled, loop, when
from compiler_plugin.ir.values import Int, Val, as_val, minimum
from compiler_plugin.kernels.pipelined.workgroup import Workgroup
from compiler_plugin.spec.formats import CHUNK_BYTES

#: What a loader keeps in registers from one step to the next, for each operand that it converts.
Held = tuple[converter.Held, ...]


@dataclass(frozen=True)
class Loader(ABC):
    """Fills stages ahead of the main loop.

    It runs past the end of K, where it reads nothing new.

    While one stage of a converted operand is multiplied, the next is on its way to registers.
    """

    workgroup: Workgroup

    def run(self, consume: Callable[[], None]) -> None:
        """Call `consume` in the waves that multiply. Without a producer, they all do."""
        consume()

    def start(self) -> Held:
        """Begin the first loads, before the main loop."""
        self._write(0, self._read(0))
        return self._read(1)

    @abstractmethod
    def acquire(self, step: Val) -> None:
        """Wait until the step's stage is whole, and every wave has left the one before."""

    def release(self, step: Val, held: Held) -> Held:
        """Move on, once this wave has multiplied the step's stage."""
        self._write(step + 1, held)
        return self._read(step + 2)

    def finish(self) -> None:  # noqa: B027 (most loaders have nothing to finish)
        """Wait for any loads that are still in flight after the main loop."""

    def _first_k(self, step: Int) -> Int:
        """Where a step's loads start. Past the range, they repeat the last step's, or read zeros.

        Repeating is harmless, and saves a test in every lane.
        """
        workgroup = self.workgroup
        repeats = workgroup.plan.has_whole_steps or workgroup.plan.config.split_k > 1
        return workgroup.first_k(minimum(step, workgroup.k_range.count - 1) if repeats else step)

    def _copied(self, step: Int) -> Iterator[tuple[GlobalTensor, SharedTile, Val]]:
        """Each tile that is copied as it is stored, with its tensor and its first row there."""
        workgroup = self.workgroup
        for axis, whole in workgroup.stage(step).items():
            if axis not in workgroup.plan.blocks:
                filling = workgroup.arguments.filling(axis, whole)
                yield from ((source.data, tile, workgroup.corner[axis]) for source, tile in filling)
        if (
            metadata := workgroup.arguments.sources("m")[0].metadata
        ) and workgroup.plan.staged.is_sparse:
            yield metadata, workgroup.metadata(step), workgroup.corner["m"]

    def _converters(self, step: Int) -> list[Converter]:
        workgroup, plan = self.workgroup, self.workgroup.plan
        inside = [*filter(plan.has_whole_tiles, "mn"), *"k" * plan.has_whole_steps]
        return [
            Converter(
                source,
                blocks,
                plan.target,
                workgroup.thread,
                corner=(workgroup.corner[axis], self._first_k(step)),
                tile=tile,
                inside=inside,
            )
            for axis, blocks in plan.blocks.items()
            for source, tile in workgroup.arguments.filling(axis, workgroup.stage(step)[axis])
        ]

    def _read(self, step: Int) -> Held:
        return tuple(part.read() for part in self._converters(step))

    def _write(self, step: Int, held: Held) -> None:
        for part, registers in zip(self._converters(step), held, strict=True):
            working = part.blocks.threads
            part.write(
                registers,
                self.workgroup.thread < working if working < self.workgroup.plan.threads else None,
            )


class RegisterLoader(Loader):
    """Loads every operand through registers, since gfx942 has no wide loads to LDS."""

    def acquire(self, step: Val) -> None:
        amd.sync_lds()


class _AsyncLoader(Loader):
    """Copies run in the background, a group for each stage, with all stages but one in flight."""

    @abstractmethod
    def _copy(self, step: Int) -> None:
        """Start a step's copies, as one group."""

    @abstractmethod
    def _wait(self, pending: int) -> None:
        """Wait until at most `pending` of this thread's groups are in flight."""

    @abstractmethod
    def _sync(self) -> None: ...

    def start(self) -> Held:
        for step in range(self.workgroup.plan.config.stages - 1):
            self._copy(step)
        return super().start()

    def acquire(self, step: Val) -> None:
        ahead = self.workgroup.plan.config.stages - 1
        self._wait(ahead - 1)
        self._sync()
        self._copy(step + ahead)

    def finish(self) -> None:
        # The next workgroup may get this one's shared memory.
        self._wait(0)


class CpAsyncLoader(_AsyncLoader):
    def _copy(self, step: Int) -> None:
        workgroup, plan = self.workgroup, self.workgroup.plan
        first_k = self._first_k(step) if plan.config.split_k > 1 else workgroup.first_k(step)
        for operand, tile, row in self._copied(step):
            for chunk in copying.chunks(
                operand, tile, row, first_k, workgroup.thread, plan.threads
            ):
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
        workgroup, plan = self.workgroup, self.workgroup.plan
        own = workgroup.wave * (plan.target.wave_size * CHUNK_BYTES)
        for operand, tile, first in self._copied(step):
            shift = self._first_k(step) // plan.config.tile_k * tile.row_bytes
            rows = RowBuffer.of(operand, first, tile.rows, plan.has_whole_steps)
            places = copying.places(tile, workgroup.thread, plan.threads, in_order=True)
            for number, place in enumerate(places):
                destination = tile.start + own + number * plan.threads * CHUNK_BYTES
                offset = rows.offset(place.row + place.rows_below, place.byte, shift)
                with when(place.present):
                    rows.buffer.copy_chunks_async(destination, offset, shift)
        amd.commit_copies()

    def _wait(self, pending: int) -> None:
        amd.wait_for_copies(pending)

    def _sync(self) -> None:
        amd.sync_lds()


class TmaLoader(Loader):
    """One more warp, the producer, copies tiles with TMA, and hands them over through a `Ring`."""

    #: The named barrier at which the consumers meet without the producer.
    _CONSUMERS = 1

    @property
    def _ring(self) -> Ring:
        plan = self.workgroup.plan
        barriers = self.workgroup.shared + plan.barriers_offset
        return Ring(barriers, plan.config.stages, fillers=1, readers=plan.config.groups)

    def run(self, consume: Callable[[], None]) -> None:
        workgroup = self.workgroup
        with when(workgroup.thread.equals(0)):
            self._ring.initialise()
            nvidia.fence_shared_for_async()
        gpu.barrier()
        branch(workgroup.wave.equals(workgroup.plan.config.groups), self._produce, consume)

    def _produce(self) -> None:
        workgroup, ring, steps = self.workgroup, self._ring, self.workgroup.k_range.count
        boxes = [Box(tensor, tile.rows, tile.columns) for tensor, tile, _ in self._copied(0)]
        table = MapTable.allocate(
            "load", boxes, workgroup.shared + workgroup.plan.maps_offset, workgroup.thread
        )
        table.build()
        maps = table.maps()
        with loop(0, steps) as step:
            keep_rolled()
            ring.wait_until_free(step.index)
            copies, full = list(self._copied(step.index)), ring.full(step.index)
            with when(nvidia.elect_one()):
                full.arrive_expecting(sum(tile.rows * tile.row_bytes for _, tile, _ in copies))
                k = workgroup.first_k(step.index)
                for map, (tensor, tile, row) in zip(maps, copies, strict=True):
                    map.load_locally(tile.start, row + tensor.first_row, k, full)
        # Once the last step's slot is free again, every copy has landed.
        table.unlock(after=lambda: ring.wait_until_free(as_val(steps + (ring.size - 1))))

    def acquire(self, step: Val) -> None:
        plan = self.workgroup.plan
        if plan.blocks or plan.scale_words:
            # The consumers write those parts of a stage themselves.
            nvidia.sync_threads(self._CONSUMERS, plan.threads)
        self._ring.wait_until_full(step)

    def release(self, step: Val, held: Held) -> Held:
        # TMA may overwrite the stage only after every lane's reads of it.
        nvidia.fence_shared_for_async()
        nvidia.sync_warp()
        self._ring.release(step, self.workgroup.lane)
        return super().release(step, held)


_LOADERS: dict[str, type[Loader]] = {
    "cp.async": CpAsyncLoader,
    "buffer": RegisterLoader,
    "buffer.lds": DirectLoader,
}


def loader_for(workgroup: Workgroup) -> Loader:
    return (TmaLoader if workgroup.plan.uses_tma else _LOADERS[workgroup.plan.target.copies])(
        workgroup
    )
