"""AMD's instructions for moving data and synchronising, each wrapped once."""

from __future__ import annotations

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import amdgpu, llvm, rocdl

from compiler_plugin.ir import ops
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val, apply, as_val, vector_type
from compiler_plugin.spec.formats import CHUNK_BYTES
from compiler_plugin.targets import Gpu

_RESOURCE_SPACE = 8

#: An offset that is outside every `Buffer`.
NOWHERE = 1 << 31


@dataclass(frozen=True)
class Buffer:
    """Up to 2 GiB of global memory. The hardware checks each read, and gives zeros outside.

    A read is at `offset + shift`, where `shift` is the same in all lanes and costs no register.
    The check may ignore `shift`, so that must never be what takes a read outside.
    """

    resource: Val

    @staticmethod
    def over(start: Pointer, size: Int, target: Gpu) -> Buffer:
        fields = as_val(0, "i16"), as_val(size, "i64"), as_val(target.buffer_flags)
        type = llvm.PointerType.get(_RESOURCE_SPACE)
        return Buffer(Val(rocdl.MakeBufferRsrcOp(type, start.raw, *(f.raw for f in fields)).result))

    def load_chunk(self, offset: Val, shift: Int) -> Val:
        return self.load(vector_type(CHUNK_BYTES // 4, "i32"), offset, shift)

    def load(self, type: ir.Type | str, offset: Val, shift: Int = 0) -> Val:
        type = ops.type_named(type) if isinstance(type, str) else type
        op = rocdl.RawPtrBufferLoadOp(type, self.resource.raw, offset.raw, as_val(shift).raw)
        return Val(op.result)

    def copy_chunks_async(self, destination: Pointer, offset: Val, shift: Int) -> None:
        """Copy chunks straight to LDS.

        Lane `l`'s chunk lands `16 * l` bytes after `destination`.
        """
        operands = (as_val(value).raw for value in (CHUNK_BYTES, offset, shift, 0))
        rocdl.RawPtrBufferLoadAsyncLdsOp(self.resource.raw, destination.raw, *operands)


def commit_copies() -> None:
    """End a group of `copy_chunks_async`."""
    rocdl.AsyncmarkOp()


def wait_for_copies(pending: int) -> None:
    """Wait until this wave has at most `pending` groups of copies in flight."""
    rocdl.WaitAsyncmarkOp(pending)


def sync_lds() -> None:
    """Synchronise the workgroup, and leave loads from global memory in flight."""
    amdgpu.lds_barrier()


def keep_order() -> None:
    """Forbid LLVM to move any instruction across this point."""
    _schedule_barrier("none")


def keep_loads_here() -> None:
    """Forbid LLVM to move loads from global memory across this point."""
    _schedule_barrier("valu|salu|mfma_wmma|all_ds")


def _schedule_barrier(may_cross: str) -> None:
    rocdl.SchedBarrier(ir.Attribute.parse(f"#rocdl.sched_group_mask<{may_cross}>"))


def set_priority(priority: int) -> None:
    """Of a SIMD's waves that are ready, the one with the highest priority issues first."""
    rocdl.SetPrioOp(priority)


def moved(value: Val) -> Val:
    """A copy of a register, made here. LLVM would make it at a loop's end, and wait for a load."""
    if str(value.type) == "i64":
        low, high = (moved(half.to("i32")).to("i64") for half in (value, value >> 32))
        return low | high << 32
    word = value.to("i32")
    op = llvm.InlineAsmOp(word.type, [word.raw], "v_mov_b32 $0, $1", "=v,v", has_side_effects=True)
    return Val(op.result).to(str(value.type))


def uniform(value: Val) -> Val:
    """The first lane's `value`, in a scalar register."""
    return Val(rocdl.ReadfirstlaneOp(value.type, value.raw).result)


def read_lane(value: Val, lane: Val) -> Val:
    """Another lane's word. The instruction names a lane by a byte address, but uses no memory."""
    return apply("rocdl.ds_bpermute", lane * 4, value.bitcast("i32")).bitcast(str(value.type))


def ballot(condition: Val, lanes: int) -> Val:
    """A bit for each of the wave's lanes, which is set if `condition` holds in it."""
    return apply("rocdl.ballot", condition, type=ops.type_named(f"i{lanes}"))
