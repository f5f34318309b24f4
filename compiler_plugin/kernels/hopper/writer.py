"""Stores results through shared memory and TMA, so that the next tile starts while they drain."""

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler.dialects import nvvm

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.ir.control import when
from compiler_plugin.ir.values import Val
from compiler_plugin.kernels import nvidia
from compiler_plugin.kernels.arguments import storage_type
from compiler_plugin.kernels.epilogue import Epilogue
from compiler_plugin.kernels.fragments import first_element
from compiler_plugin.kernels.hopper.schedulers import Work
from compiler_plugin.kernels.hopper.tensor_maps import Box, TensorMap
from compiler_plugin.kernels.hopper.workgroup import Workgroup
from compiler_plugin.planning.hopper_plan import WARP_ROWS
from compiler_plugin.targets.layouts import MMA_SYNC_16X8


def result_boxes(group: Workgroup) -> list[Box]:
    if group.config.writer != "tma":
        return []
    return [Box(result, WARP_ROWS, group.plan.store_columns) for result in group.arguments.results]


@dataclass(frozen=True)
class TmaWriter:
    """Each warp stores its own rows from its own buffers, so warps never wait for each other."""

    group: Workgroup
    maps: Sequence[TensorMap]

    def store(self, epilogue: Epilogue, work: Work) -> None:
        group, plan = self.group, self.group.plan
        warp_row = work.row + group.group_row + group.warp % 4 * WARP_ROWS
        atoms = list(epilogue.sums)
        per_piece = plan.store_columns // epilogue.sums.layout.shape[1]
        for number, first in enumerate(range(0, len(atoms), per_piece)):
            (row, column), _ = atoms[first]
            values = [epilogue.evaluate(*each) for each in atoms[first : first + per_piece]]
            if number == 0 or number >= plan.store_buffers:
                self._wait_for_buffers(busy=plan.store_buffers - 1 if number else 0)
            pieces = self._pieces(number % plan.store_buffers)
            for piece, vectors in zip(pieces, zip(*values, strict=True), strict=True):
                self._stage(piece, vectors)
            nvidia.fence_shared_for_async()
            nvidia.sync_warp()
            with when(nvidia.elect_one()):
                for piece, map in zip(pieces, self.maps, strict=True):
                    map.store(piece.start, warp_row + row, work.column + column)
                nvvm.cp_async_bulk_commit_group()

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        self._wait_for_buffers(busy=0)

    def _wait_for_buffers(self, busy: int) -> None:
        nvvm.CpAsyncBulkWaitGroupOp(busy, read=True)
        nvidia.sync_warp()

    def _pieces(self, buffer: int) -> list[SharedTile]:
        """Where each result is staged in one of this warp's buffers."""
        group, plan = self.group, self.group.plan
        results = plan.problem.results
        first = ((group.warp - 4) * plan.store_buffers + buffer) * plan.store_buffer_bytes
        return [
            SharedTile.whole(
                group.region("stores") + (first + number * plan.store_buffer_bytes // len(results)),
                storage_type(result.element),
                WARP_ROWS,
                plan.store_columns,
            )
            for number, result in enumerate(results)
        ]

    def _stage(self, piece: SharedTile, atoms: Sequence[Val]) -> None:
        lane, size = self.group.lane, piece.row_bytes // piece.columns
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
