"""AMD's instructions for moving data and synchronising, each wrapped once."""

from __future__ import annotations

from dataclasses import dataclass

from iree.compiler.dialects import amdgpu, llvm, rocdl

from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val, apply, as_val, vector_type
from compiler_plugin.spec.formats import CHUNK_BYTES

_RESOURCE_SPACE = 8
#: A resource's last word. Raw accesses ignore its data format, but format 0 means "unbound".
_RAW_FLAGS = 0x27000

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
    def over(start: Pointer, size: Int) -> Buffer:
        fields = as_val(0, "i16"), as_val(size, "i64"), as_val(_RAW_FLAGS)
        type = llvm.PointerType.get(_RESOURCE_SPACE)
        return Buffer(Val(rocdl.MakeBufferRsrcOp(type, start.raw, *(f.raw for f in fields)).result))

    def load_chunk(self, offset: Val, shift: Int) -> Val:
        type = vector_type(CHUNK_BYTES // 4, "i32")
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


def uniform(value: Val) -> Val:
    """The first lane's `value`, in a scalar register."""
    return Val(rocdl.ReadfirstlaneOp(value.type, value.raw).result)


def read_lane(value: Val, lane: Val) -> Val:
    """Another lane's f32. The instruction names a lane by a byte address, but uses no memory."""
    return apply("rocdl.ds_bpermute", lane * 4, value.bitcast("i32")).bitcast("f32")
