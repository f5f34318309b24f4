"""TMA's descriptors. IREE passes only pointers and integers, so the kernel builds its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from compiler_plugin.ir.control import when
from compiler_plugin.ir.memory import CLUSTER_SHARED, Pointer, allocate_global
from compiler_plugin.ir.values import Int, Val, apply, as_val
from compiler_plugin.kernels import nvidia
from compiler_plugin.kernels.arguments import GlobalTensor
from compiler_plugin.kernels.hopper.workgroup import Workgroup
from compiler_plugin.kernels.nvidia import Barrier
from compiler_plugin.planning.hopper_plan import TENSOR_MAP_BYTES

_MAX_SMS = 256
_SWIZZLES = {16: "no_swizzling", 32: "b32", 64: "b64", 128: "b128"}


@dataclass(frozen=True)
class Box:
    """What one TMA instruction moves of a matrix. Its rows are swizzled in shared memory.

    To TMA a stack is one tall matrix, so past one matrix's last row comes the next one's first.
    """

    tensor: GlobalTensor
    rows: int
    columns: int


@dataclass(frozen=True)
class TensorMap:
    box: Box
    at: Pointer
    #: Where it is put together, in shared memory.
    draft: Pointer

    def load(self, to: Pointer, row: Int, column: Int, done: Barrier, copies: int = 1) -> None:
        """Fetch a box, with zeros past the edges, into `copies` workgroups of the cluster."""
        destination = apply(
            "llvm.addrspacecast", to.address, type=llvm.PointerType.get(CLUSTER_SHARED)
        )
        nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp(
            destination.raw,
            self.at.generic().raw,
            [as_val(column // self.box.tensor.spec.stored_indexing[-1].block).raw, as_val(row).raw],
            done.at.raw,
            [],
            multicastMask=as_val((1 << copies) - 1, "i16").raw if copies > 1 else None,
        )

    def store(self, source: Pointer, row: Int, column: Int) -> None:
        """Start writing a box, less what lies past the edges."""
        coordinates = [as_val(column).raw, as_val(row).raw]
        nvvm.CpAsyncBulkTensorSharedCTAToGlobalOp(self.at.generic().raw, source.raw, coordinates)


def allocate_maps(group: Workgroup, boxes: Sequence[Box]) -> list[TensorMap]:
    if not boxes:
        return []
    size = len(boxes) * TENSOR_MAP_BYTES
    # A workgroup has its SM to itself, so launches that overlap never share a place here.
    ours = allocate_global("tensor_maps", _MAX_SMS * size) + nvidia.sm_id() * size
    drafts = group.region("tensor_maps")
    offsets = range(0, size, TENSOR_MAP_BYTES)
    return [TensorMap(box, ours + i, drafts + i) for box, i in zip(boxes, offsets, strict=True)]


def build_maps(maps: Sequence[TensorMap], lane: Val) -> None:
    """By one warp. This takes about a microsecond, most of it waiting for memory."""
    for map in maps:
        (map.draft + lane * 4).store(as_val(0))
    nvidia.sync_warp()
    with when(lane.equals(0)):
        for map in maps:
            _describe(map.draft, map.box)
    nvidia.sync_warp()
    for map in maps:
        _publish(map.at, map.draft)
    for map in maps:
        # This waits for the copy, and drops any version that an earlier launch left in the SM.
        size = as_val(TENSOR_MAP_BYTES).raw
        nvvm.FenceProxyAcquireOp(nvvm.MemScopeKind.GPU, map.at.generic().raw, size)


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
