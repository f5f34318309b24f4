"""Stores results through shared memory and TMA, so that the next tile starts while they drain."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product, starmap

from iree.compiler.dialects import nvvm

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.gpu.arguments import Arguments, GlobalTensor, Sizes
from compiler_plugin.gpu.copy.tensor_maps import Box, MapTable, TensorMap
from compiler_plugin.gpu.epilogue.epilogue import Epilogue
from compiler_plugin.gpu.fragments import first_element
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.isa.nvidia import Barrier
from compiler_plugin.gpu.schedule.tile_order import TileOrder
from compiler_plugin.ir.control import all_of, keep_rolled, loop, when
from compiler_plugin.ir.values import Val, as_val, vector_type
from compiler_plugin.kernels.hopper.schedulers import Work
from compiler_plugin.kernels.hopper.workgroup import SPARE_WARP, Workgroup
from compiler_plugin.planning.hopper_plan import WARP
from compiler_plugin.planning.hopper_stores import WARP_ROWS
from compiler_plugin.spec.formats import CHUNK_BYTES, storage_type
from compiler_plugin.targets.layouts import MMA_SYNC_16X8


def result_boxes(workgroup: Workgroup) -> list[Box]:
    if workgroup.config.writer != "tma":
        return []
    piece = {"m": WARP_ROWS * workgroup.plan.stores.warps, "n": workgroup.plan.stores.columns}
    return [
        Box(result, *(piece[a] for a in result.spec.axes))
        for result in workgroup.arguments.matrices
    ]


@dataclass(frozen=True)
class TmaWriter:
    """Stores results with TMA.

    Each warp stores its own rows from its own buffers, unless the plan has several warps share
    them.
    """

    workgroup: Workgroup
    table: MapTable

    @property
    def _maps_ready(self) -> Barrier:
        return Barrier(self.workgroup.region("maps_barrier"))

    def initialise(self) -> None:
        self._maps_ready.initialise(arrivals=1)

    def prepare(self) -> None:
        """The producer's spare warp builds the results' tensor maps, and tells the consumers."""
        with when(self.workgroup.warp.equals(SPARE_WARP)):
            self.table.build()
            with when(self.workgroup.lane.equals(0)):
                self._maps_ready.arrive()

    def store(self, epilogue: Epilogue, work: Work) -> None:
        workgroup, plan = self.workgroup, self.workgroup.plan
        width, values = epilogue.sums.layout.shape[1], cache(epilogue.evaluate)
        warp_row = work.row + workgroup.warpgroup_row + workgroup.warp % 4 * WARP_ROWS
        last_column = plan.tiling.tile_n - plan.stores.columns
        columns = [*range(0, last_column, plan.stores.columns), last_column]
        corners = product(range(0, plan.warpgroup_rows, plan.instruction.m), columns)

        self._maps_ready.wait(parity=as_val(0))
        maps: list[TensorMap] = []
        for piece, (row, column) in enumerate(corners):
            vectors = [values((row, column + i)) for i in range(0, plan.stores.columns, width)]
            if piece == 0 or piece >= plan.store_buffers:
                self._wait_for_buffers(busy=plan.store_buffers - 1 if piece else 0)
            tiles = self._buffer(piece % plan.store_buffers)
            by_result = zip(tiles, self.table.boxes, zip(*vectors, strict=True), strict=True)
            for tile, box, atoms in by_result:
                is_transposed = box.tensor.spec.axes[0] == "n"
                (self._stage_columns if is_transposed else self._stage_rows)(tile, atoms)
            # wgmma starves this read of shared memory, but the fence waits for the stores anyway.
            maps = maps or self.table.maps()
            nvidia.fence_shared_for_async()
            self._sync()
            with when((workgroup.warp % 4).equals(0) if plan.stores.warps > 1 else None):
                corner = {"m": warp_row + row, "n": work.column + column}
                self._send(epilogue.arguments, maps, tiles, corner)
        epilogue.store_blocks()

    def _send(
        self,
        arguments: Arguments,
        maps: Sequence[TensorMap],
        tiles: Sequence[SharedTile],
        corner: Sizes,
    ) -> None:
        """Store the staged pieces.

        TMA stops only at a tensor's edge, so the warp itself copies a piece that passes the end of
        a group.
        """
        pieces = list(zip(tiles, arguments.matrices, strict=True))
        fits = [self._fits(arguments, tile, result, corner) for tile, result in pieces]
        with when(nvidia.elect_one()):
            for (tile, result), map, fit in zip(pieces, maps, fits, strict=True):
                row, column = (corner[axis] for axis in result.spec.axes)
                with when(fit):
                    map.store(tile.start, row + result.first_row, column)
            nvvm.cp_async_bulk_commit_group()
        for (tile, result), fit in zip(pieces, fits, strict=True):
            if fit is not None:
                with when(fit ^ 1):
                    self._copy_own_rows(arguments, tile, result, corner)

    def _fits(
        self, arguments: Arguments, piece: SharedTile, result: GlobalTensor, corner: Sizes
    ) -> Val | None:
        """Whether TMA would write none of another group's rows. `None` if that is certain."""
        plan, (axis, _) = self.workgroup.plan, result.spec.axes
        order = TileOrder(plan.tiling, arguments.sizes)
        is_whole = plan.problem.has_whole_tiles(axis, order.height if axis == "m" else order.width)
        if is_whole or "g" not in arguments.sizes:
            return None
        ends = (as_val(corner[axis]) + row for row in (0, piece.rows - 1))
        return all_of(*(arguments.has_result_at(axis, end) for end in ends))

    def _copy_own_rows(
        self, arguments: Arguments, piece: SharedTile, result: GlobalTensor, corner: Sizes
    ) -> None:
        (down, across), per_row = result.spec.axes, piece.row_bytes // CHUNK_BYTES
        with loop(self.workgroup.lane, piece.rows * per_row, WARP) as chunk:
            keep_rolled()
            row, byte = chunk.index // per_row, chunk.index % per_row * CHUNK_BYTES
            at = {
                down: row + corner[down],
                across: byte // result.spec.element_bytes + corner[across],
            }
            with when(all_of(*starmap(arguments.has_result_at, at.items()))):
                result.at(at).store(piece.at(row, byte).load(vector_type(CHUNK_BYTES // 4, "i32")))

    def drain(self) -> None:
        """Wait until TMA has read every store, since shared memory must outlive them."""
        self._wait_for_buffers(busy=0)

    def _wait_for_buffers(self, busy: int) -> None:
        nvvm.CpAsyncBulkWaitGroupOp(busy, read=True)
        self._sync()

    def _sync(self) -> None:
        (
            self.workgroup.sync_consumer
            if self.workgroup.plan.stores.warps > 1
            else nvidia.sync_warp
        )()

    def _buffer(self, number: int) -> list[SharedTile]:
        """Where each result's piece goes in one of this warp's buffers."""
        workgroup, plan = self.workgroup, self.workgroup.plan
        own = (workgroup.warp - 4) // plan.stores.warps * plan.store_buffers + number
        size = plan.stores.warps * plan.stores.buffer_bytes
        start = workgroup.region("stores") + own * size
        boxes = self.table.boxes
        spacing = size // len(boxes)
        return [
            SharedTile.whole(
                start + i * spacing, storage_type(box.tensor.spec.element), box.rows, box.columns
            )
            for i, box in enumerate(boxes)
        ]

    def _stage_rows(self, piece: SharedTile, atoms: Sequence[Val]) -> None:
        lane, size = self.workgroup.lane, piece.row_bytes // piece.columns
        pairs = [(atom.slice(0, 2), atom.slice(2, 2)) for atom in atoms]
        if size == 2 and len(atoms) % 2 == 0:
            for number in range(0, len(atoms), 2):
                start = piece.at(lane % WARP_ROWS, (lane // WARP_ROWS + number) * 16)
                nvidia.store_matrices(start, [*pairs[number], *pairs[number + 1]])
        else:
            row, column = first_element(MMA_SYNC_16X8, lane)
            for number, halves in enumerate(pairs):
                for half, pair in enumerate(halves):
                    piece.at(row + 8 * half, (column + 8 * number) * size).store(pair)

    def _stage_columns(self, piece: SharedTile, atoms: Sequence[Val]) -> None:
        """Stage a piece of a column-major result. It has a row for each of the kernel's columns."""
        lane, size = self.workgroup.lane, piece.row_bytes // piece.columns
        own = (
            self.workgroup.warp % 4 * (WARP_ROWS * size)
            if self.workgroup.plan.stores.warps > 1
            else 0
        )
        if size == 2 and len(atoms) % 2 == 0:
            for number in range(0, len(atoms), 2):
                start = piece.at((lane // 16 + number) * 8 + lane % 8, lane // 8 % 2 * 16 + own)
                pairs = [atom.slice(first, 2) for atom in atoms[number:][:2] for first in (0, 2)]
                nvidia.store_matrices(start, pairs, transposed=True)
        else:
            row, column = first_element(MMA_SYNC_16X8, lane)
            for number, atom in enumerate(atoms):
                for at, value in zip(MMA_SYNC_16X8.registers, atom.elements(), strict=True):
                    piece.at(column + 8 * number + at[1], (row + at[0]) * size + own).store(value)
