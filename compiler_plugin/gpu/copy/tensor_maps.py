"""TMA's descriptors. IREE passes only pointers and integers, so the kernel builds its own.

A descriptor must lie in global memory. Each kernel has a table of slots there, and a workgroup
locks one for as long as it runs. So launches may overlap on any streams, and need no workspace.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from compiler_plugin.gpu.arguments import GlobalTensor
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.isa.nvidia import Barrier
from compiler_plugin.ir.control import branch, loop_while, when
from compiler_plugin.ir.memory import CLUSTER_SHARED, Pointer, allocate_global
from compiler_plugin.ir.values import Int, Val, apply, as_val
from compiler_plugin.planning.tma import TENSOR_MAP_BYTES

#: The number of slots. It exceeds the workgroups that can be running or preempted at once, so a
#: free slot always exists.
_SLOTS = 512
_LOCK_BYTES = 4
_SWIZZLES = {16: "no_swizzling", 32: "b32", 64: "b64", 128: "b128"}


@dataclass(frozen=True)
class Box:
    """The part of a matrix that one TMA instruction moves.

    Its rows are swizzled in shared memory.

    To TMA a stack is one tall matrix, so past one matrix's last row comes the next one's first.
    """

    tensor: GlobalTensor
    rows: int
    columns: int


@dataclass(frozen=True)
class TensorMap:
    box: Box
    at: Pointer

    def load(self, to: Pointer, row: Int, column: Int, done: Barrier, copies: int = 1) -> None:
        """Fetch a box, with zeros past the edges, into `copies` workgroups of the cluster."""
        destination = apply(
            "llvm.addrspacecast", to.address, type=llvm.PointerType.get(CLUSTER_SHARED)
        )
        nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp(
            destination.raw,
            self.at.generic().raw,
            self._coordinates(row, column),
            done.at.raw,
            [],
            multicastMask=as_val((1 << copies) - 1, "i16").raw if copies > 1 else None,
        )

    def load_locally(self, to: Pointer, row: Int, column: Int, done: Barrier) -> None:
        """Fetch a box into this workgroup only, as chips without multicast do.

        This needs PTX 8.6.
        """
        coordinates = self._coordinates(row, column)
        nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp(
            to.raw, self.at.generic().raw, coordinates, done.at.raw, [], isCTAOnly=True
        )

    def _coordinates(self, row: Int, column: Int) -> list[ir.Value]:
        stored_column = column // self.box.tensor.spec.stored_indexing[-1].block
        return [as_val(stored_column).raw, as_val(row).raw]

    def store(self, source: Pointer, row: Int, column: Int) -> None:
        """Start writing a box, less what lies past the edges."""
        coordinates = [as_val(column).raw, as_val(row).raw]
        nvvm.CpAsyncBulkTensorSharedCTAToGlobalOp(self.at.generic().raw, source.raw, coordinates)


@dataclass(frozen=True)
class MapTable:
    """The tensor maps that one warp builds, and the slots in which workgroups keep them."""

    boxes: Sequence[Box]
    #: The shared memory in which the maps are put together. Afterwards it holds the slot's number.
    drafts: Pointer
    locks: Pointer
    thread: Val

    @staticmethod
    def allocate(name: str, boxes: Sequence[Box], drafts: Pointer, thread: Val) -> MapTable:
        size = _SLOTS * (_LOCK_BYTES + len(boxes) * TENSOR_MAP_BYTES)
        return MapTable(boxes, drafts, allocate_global(f"{name}_tensor_maps", size), thread)

    def _maps(self, slot: Val) -> list[TensorMap]:
        start = self.locks + _SLOTS * _LOCK_BYTES + slot * (len(self.boxes) * TENSOR_MAP_BYTES)
        return [TensorMap(box, start + i * TENSOR_MAP_BYTES) for i, box in enumerate(self.boxes)]

    def _try_to_lock(self, slot: Val) -> tuple[Val, Val]:
        """Try to lock a slot. Give the slot, and whether another workgroup already had it."""
        return slot, nvidia.swap(self.locks + slot * _LOCK_BYTES, as_val(1)) > 0

    def build(self) -> None:
        """One warp, the owner, locks a slot and fills it. This takes about a microsecond."""
        lane = self.thread % nvidia.WARP
        drafts = [self.drafts + number * TENSOR_MAP_BYTES for number in range(len(self.boxes))]

        # The SM's own slot is free unless a workgroup that started here has been preempted.
        # Its lines come into L2 together with the lock's, which saves a trip to memory.
        first_choice = nvidia.sm_id() % _SLOTS
        for map in self._maps(first_choice):
            nvidia.prefetch_to_l2(map.at + lane * 4)

        def lock_and_describe() -> Val:
            attempt = self._try_to_lock(first_choice)
            for draft, box in zip(drafts, self.boxes, strict=True):
                _describe(draft, box)
            with loop_while(lambda state: state[1], carry=attempt) as retry:
                retry.carry = self._try_to_lock((retry.carry[0] + 1) % _SLOTS)
            return retry.carry[0]

        for draft in drafts:
            (draft + lane * 4).store(as_val(0))
        nvidia.sync_warp()
        own = branch(lane.equals(0), lock_and_describe, lambda: as_val(0))
        nvidia.sync_warp()
        slot = nvidia.uniform(own)
        maps = self._maps(slot)
        for map, draft in zip(maps, drafts, strict=True):
            _publish(map.at, draft)
        for map in maps:
            # This waits for the copy, and drops any version that an earlier launch left in the SM.
            size = as_val(TENSOR_MAP_BYTES).raw
            nvvm.FenceProxyAcquireOp(nvvm.MemScopeKind.GPU, map.at.generic().raw, size)
        with when(lane.equals(0)):
            self.drafts.store(slot)
        nvidia.sync_warp()

    def maps(self) -> list[TensorMap]:
        """The maps, for any whole warp that has synchronised with the owner since `build`."""
        return self._maps(nvidia.uniform(self.drafts.load("i32")))

    def unlock(self, after: Callable[[], None]) -> None:
        """The owner frees its slot. `after` waits until no copy can still be reading the maps."""
        lock = self.locks + self.drafts.load("i32") * _LOCK_BYTES
        after()
        with when((self.thread % nvidia.WARP).equals(0)):
            nvidia.store_relaxed(lock, as_val(0))


def _describe(draft: Pointer, box: Box) -> None:
    def put(field: str, value: Val, dimension: int | None = None) -> None:
        nvvm.TensormapReplaceOp(
            nvvm.TensormapField[field.upper()], draft.raw, new_value=value.raw, ord=dimension
        )

    def choose(field: str, word: str) -> None:
        choice = ir.Attribute.parse(f"#nvvm.tensormap_{field}<{word}>")
        nvvm.TensormapReplaceOp(
            nvvm.TensormapField[field.upper()], draft.raw, new_value_attr=choice
        )

    # TMA takes two nibbles as one element.
    tensor, packing = box.tensor, box.tensor.spec.packing
    size, columns = tensor.spec.bits * packing // 8, box.columns // packing
    extents = tensor.extent(1) // packing, tensor.stacked_rows
    put("global_address", tensor.start.integer("i64"))
    put("rank", as_val(1))  # one less than the rank
    put("global_stride", as_val(tensor.row_bytes, "i64"), 0)
    for dimension, span in enumerate((columns, box.rows)):
        put("global_dim", as_val(extents[dimension]), dimension)
        put("box_dim", as_val(span), dimension)
        put("element_stride", as_val(1), dimension)
    choose("elemtype", f"u{8 * size}")
    choose("interleave_layout", "no_interleave")
    choose("swizzle_mode", _SWIZZLES[columns * size])
    choose("fill_mode", "zero")


def _publish(destination: Pointer, draft: Pointer) -> None:
    nvidia.inline_ptx(
        "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
        f" [$0], [$1], {TENSOR_MAP_BYTES};",
        "l,r",
        destination.integer("i64"),
        draft.integer("i32"),
    )
