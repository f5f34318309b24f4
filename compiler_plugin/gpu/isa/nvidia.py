"""NVIDIA's instructions for moving data and synchronising, each wrapped once."""

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from compiler_plugin.ir import ops
from compiler_plugin.ir.control import spin_until
from compiler_plugin.ir.memory import CLUSTER_SHARED, GLOBAL, Pointer
from compiler_plugin.ir.values import Int, Val, apply, as_val

WARP = 32
_ALL_LANES = -1


def inline_ptx(
    text: str, constraints: str, *operands: Val, result: ir.Type | None = None
) -> ir.Operation:
    """Emit an instruction that has no MLIR op. It keeps its order among memory accesses."""
    return llvm.InlineAsmOp(
        result,
        [operand.raw for operand in operands],
        text,
        f"{constraints},~{{memory}}",
        has_side_effects=True,
    ).operation


def pinned(value: Val) -> Val:
    """Pass `value` through empty inline PTX, so LLVM moves neither its definition nor its uses."""
    tied = "=f,0" if value.is_float else "=r,0"
    return Val(llvm.InlineAsmOp(value.type, [value.raw], "", tied, has_side_effects=True).result)


def opaque(pointer: Pointer) -> Pointer:
    """Hide where a global pointer came from, so that LLVM cannot find that it is never written."""
    address = pointer.integer("i64")
    hidden = llvm.InlineAsmOp(address.type, [address.raw], "", "=l,0").result
    return Pointer.from_integer(Val(hidden), GLOBAL)


def and_xor(value: Val, mask: int, flips: int) -> Val:
    """`value & mask ^ flips`. Left to itself, ptxas spends an instruction on each constant."""
    operands = [as_val(operand).raw for operand in (value, mask, flips)]
    text = "lop3.b32 $0, $1, $2, $3, 0x6a;"
    return Val(llvm.InlineAsmOp(value.type, operands, text, "=r,r,r,r").result)


def sm_id() -> Val:
    """The SM that the thread is on at this moment. Preemption may move it to another."""
    return apply("nvvm.read.ptx.sreg.smid", type=ops.type_named("i32"))


def sync_warp() -> None:
    nvvm.bar_warp_sync(as_val(_ALL_LANES).raw)


def sync_threads(barrier: Int, threads: int) -> None:
    """Wait at a named barrier for `threads` threads. Barrier 0 is the whole workgroup's."""
    nvvm.BarrierOp(barrierId=as_val(barrier).raw, numberOfThreads=as_val(threads).raw)


def sync_and_vote(barrier: Val, threads: int, condition: Val) -> Val:
    """A named barrier that tells each thread whether `condition` held in any of them."""
    text = f"barrier.cta.red.or.aligned.pred $0, $1, {threads}, $2;"
    return Val(inline_ptx(text, "=b,r,b", barrier, condition, result=condition.type).result)


def arrive_threads(barrier: Int, threads: int) -> None:
    """Count towards a named barrier, without waiting for it."""
    nvvm.BarrierArriveOp(as_val(threads).raw, barrierId=as_val(barrier).raw)


def arrive_cluster() -> None:
    """Arrive at the cluster's barrier.

    This orders no ordinary memory accesses, which would cost a fence of about a microsecond.
    """
    nvvm.ClusterArriveRelaxedOp()


def wait_cluster() -> None:
    nvvm.ClusterWaitOp()


def elect_one() -> Val:
    """True in one lane of a converged warp, and in the same one each time."""
    return Val(nvvm.ElectSyncOp().result)


def any_lane(condition: Val) -> Val:
    """Whether `condition` holds in any lane of the warp."""
    return Val(nvvm.VoteSyncOp(as_val(_ALL_LANES).raw, condition.raw, nvvm.VoteSyncKind.any).result)


def ballot(condition: Val) -> Val:
    """A bit for each of the warp's lanes, which is set if `condition` holds in it."""
    kind = nvvm.VoteSyncKind.ballot
    return Val(nvvm.VoteSyncOp(as_val(_ALL_LANES).raw, condition.raw, kind).result)


def uniform(value: Val, lane: Int = 0) -> Val:
    """One lane's `value`. This tells ptxas that it may live in a uniform register."""
    mask, source, clamp = (as_val(operand).raw for operand in (_ALL_LANES, lane, 31))
    return Val(nvvm.ShflOp(mask, value.raw, source, clamp, nvvm.ShflKind.idx).result)


def exchange(value: Val, distance: int) -> Val:
    """The `value` of the lane whose number is this one's XOR `distance`."""
    mask, lanes, clamp = (as_val(operand).raw for operand in (_ALL_LANES, distance, 31))
    return Val(nvvm.ShflOp(mask, value.raw, lanes, clamp, nvvm.ShflKind.bfly).result)


def in_workgroup(pointer: Pointer, rank: Int) -> Pointer:
    """The same place in the shared memory of another workgroup of the cluster."""
    type = llvm.PointerType.get(CLUSTER_SHARED)
    return Pointer(Val(nvvm.mapa(type, pointer.raw, as_val(rank).raw)))


def fence_shared_for_async() -> None:
    """Make this thread's view of shared memory the one that TMA and wgmma see."""
    nvvm.FenceProxyOp(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)


def copy_async(destination: Pointer, source: Pointer, size: int, valid: Val | None) -> None:
    """Start a `cp.async`. Where `valid` is false, it reads nothing and writes zeros."""
    # Only 16-byte copies can bypass L1.
    cache = nvvm.LoadCacheModifierKind.CG if size == 16 else nvvm.LoadCacheModifierKind.CA
    read = None if valid is None else valid.select(size, 0).raw
    nvvm.CpAsyncOp(destination.raw, source.raw, size, cache, cpSize=read)


def prefetch_to_l2(pointer: Pointer) -> None:
    nvvm.PrefetchOp(pointer.raw, cacheLevel=nvvm.PrefetchCacheLevel.L2)


def prefetch_run_to_l2(start: Pointer, size: Int) -> None:
    """Have TMA bring whole 16-byte chunks into L2."""
    nvvm.CpAsyncBulkPrefetchOp(start.raw, as_val(size).raw)


def let_next_kernel_start() -> None:
    """Once every workgroup has said so, a kernel that may overlap this one is launched."""
    nvvm.GriddepcontrolOp(nvvm.GridDepActionKind.launch_dependents)


def wait_for_last_kernel() -> None:
    """Wait until the kernel before this one has ended, and its writes can be seen."""
    nvvm.GriddepcontrolOp(nvvm.GridDepActionKind.wait)


def wait_for_all_copies() -> None:
    nvvm.cp_async_commit_group()
    nvvm.cp_async_wait_group(0)


def increment_wrapping(counter: Pointer, period: Int) -> Val:
    """Atomically count on, modulo `period`, and give the old value."""
    operation, order = llvm.AtomicBinOp.uinc_wrap, llvm.AtomicOrdering.monotonic
    return Val(
        llvm.atomicrmw(operation, counter.raw, as_val(period - 1).raw, order, syncscope="device")
    )


def swap(word: Pointer, value: Val) -> Val:
    """Atomically store `value`, and give the old one. It orders no other access."""
    operation, order = llvm.AtomicBinOp.xchg, llvm.AtomicOrdering.monotonic
    return Val(llvm.atomicrmw(operation, word.raw, value.raw, order, syncscope="device"))


def store_relaxed(flag: Pointer, value: Val) -> None:
    order = llvm.AtomicOrdering.monotonic
    llvm.store(value.raw, flag.raw, alignment=4, ordering=order, syncscope="device")


def load_matrices(row: Pointer, count: int, transposed: bool = False) -> list[Val]:
    """`ldmatrix`: the inverse of `store_matrices`, for two or four registers."""
    shape = ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>")
    layout = nvvm.MMALayout.col if transposed else nvvm.MMALayout.row
    op = nvvm.LdMatrixOp(row.raw, count, layout, shape, nvvm.LdStMatrixEltType.B16)
    return [Val(llvm.extractvalue(ops.type_named("i32"), op.result, [i])) for i in range(count)]


def store_matrices(row: Pointer, registers: Sequence[Val], transposed: bool = False) -> None:
    """`stmatrix`: an 8x8 16-bit matrix a register. Lane `8i + r` names row r of the i-th."""
    shape = ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>")
    sources = [register.reinterpret(ops.type_named("i32")).raw for register in registers]
    layout = nvvm.MMALayout.col if transposed else nvvm.MMALayout.row
    nvvm.StMatrixOp(row.raw, sources, layout, shape, nvvm.LdStMatrixEltType.B16)


@dataclass(frozen=True)
class Barrier:
    """An mbarrier in shared memory. Its phase flips when all arrivals and bytes are in."""

    at: Pointer

    def initialise(self, arrivals: int) -> None:
        nvvm.MBarrierInitOp(self.at.raw, as_val(arrivals).raw)

    def arrive(self) -> None:
        local = self.at.address.type.address_space != CLUSTER_SHARED
        nvvm.MBarrierArriveOp(self.at.raw, results=[ops.type_named("i64")] * local)

    def arrive_expecting(self, size: int) -> None:
        """Arrive, and hold the phase open until TMA has delivered `size` bytes."""
        nvvm.MBarrierArriveExpectTxOp(
            self.at.raw, as_val(size).raw, results=[ops.type_named("i64")]
        )

    def send(self, value: Val, to: Pointer) -> None:
        """Store four floats in another workgroup, whose barrier this is, and count them on it."""
        inline_ptx(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
            " [$0], {$1, $2, $3, $4}, [$5];",
            "r,f,f,f,f,r",
            to.integer("i32"),
            *value.elements(),
            self.at.integer("i32"),
        )

    def arrive_after_copies(self) -> None:
        """Arrive once this thread's earlier `copy_async`s have landed."""
        nvvm.CpAsyncMBarrierArriveOp(self.at.raw, noinc=True)

    def _poll(self, op: str, parity: Val) -> Val:
        return apply(op, self.at.address, parity, type=ops.type_named("i1"))

    def has_ended(self, parity: Val) -> Val:
        """Whether a phase of this parity has ended. A new barrier has just ended an odd one."""
        return self._poll("nvvm.mbarrier.test.wait", parity)

    def wait(self, parity: Val) -> None:
        spin_until(lambda: self._poll("nvvm.mbarrier.try_wait", parity))
