"""AMD's ops for synchronising, loading to LDS, crossing lanes and converting."""

from typing import Any

import numpy as np

from fp8_iree.check.sim.clocks import Queue
from fp8_iree.check.sim.decoder import Aggregate, Decoder, Op, Symbol, as_struct, decodes
from fp8_iree.check.sim.instructions import buffers
from fp8_iree.check.sim.instructions.atomics import RELEASES
from fp8_iree.check.sim.instructions.memory import kind_of
from fp8_iree.check.sim.instructions.structure import ignore
from fp8_iree.check.sim.machine import Machine
from fp8_iree.check.sim.types import Array, reinterpret

# These only steer the order in which instructions issue.
decodes("rocdl.sched.*", "rocdl.s.setprio", "rocdl.iglp.opt", "rocdl.s.nop")(ignore)


def _finish_stores(decoder: Decoder) -> None:
    decoder.act(lambda machine: machine.clocks.finish_stores(machine.lanes.waves))


@decodes("llvm.fence")
def _fence(decoder: Decoder, op: Op) -> None:
    """LLVM makes a wait for the wave's stores to LDS of a release to the workgroup or beyond."""
    is_narrow = op.word("syncscope").strip('"').startswith(("wavefront", "singlethread"))
    if op.integer("ordering") in RELEASES and not is_narrow:
        _finish_stores(decoder)


@decodes("rocdl.s.barrier", "rocdl.barrier", "rocdl.s.barrier.signal", "rocdl.s.barrier.wait")
def _barrier(decoder: Decoder, op: Op) -> None:
    """Decode a workgroup's one barrier, or RDNA4's two halves of it.

    It only counts arrivals, so waves may reach it at different places in the code. Only
    `rocdl.barrier` brings its own fences.
    """
    if op.name.endswith(("signal", "wait")):
        decoder.chip.require("rdna4")
        op.require(op.integer("id") == -1, "a named barrier")
    if op.name == "rocdl.barrier":
        _finish_stores(decoder)
    if not op.name.endswith("wait"):
        decoder.act(lambda m: m.barriers.arrive_in_teams(m.batch.workgroup_waves, m.lanes.waves))
    if not op.name.endswith("signal"):
        decoder.wait(lambda machine: machine.barriers.try_to_pass(machine.lanes.waves))


@decodes("rocdl.raw.ptr.buffer.load.lds", "rocdl.raw.ptr.buffer.load.async.lds")
def _load_buffer_to_lds(decoder: Decoder, op: Op) -> None:
    resource, destination, size, offset, scalar_offset, immediate = op.operands
    op.require(decoder.known(immediate) == 0, "an immediate offset")
    source = decoder.compute(buffers.displace, resource, offset, scalar_offset)
    _copy_to_lds(decoder, op, source, destination, decoder.known(size), is_buffer=True)


@decodes("rocdl.load.to.lds", "rocdl.load.async.to.lds")
@decodes("rocdl.global.load.lds", "rocdl.global.load.async.lds")
def _load_to_lds(decoder: Decoder, op: Op) -> None:
    op.require(op.integer("offset") == 0, "an immediate offset")
    is_buffer = kind_of(decoder, op, op.operand_type(0)) == "buffer"
    _copy_to_lds(decoder, op, op.operands[0], op.operands[1], op.integer("size"), is_buffer)


def _copy_to_lds(
    decoder: Decoder, op: Op, source: Symbol, destination: Symbol, size: Any, is_buffer: bool
) -> None:
    """Emit a copy to LDS.

    Each lane names its source, but the wave's data lands in one piece, in lane order.
    """
    op.require(size in (4, 16), f"a copy of {size} bytes a lane")
    decoder.chip.require("cdna4", *["cdna3"] * (size == 4))

    def copy(machine: Machine, source: Array, destination: Array) -> None:
        lanes = machine.lanes
        lanes.uniform(destination, "the address in LDS")
        if is_buffer:
            data = buffers.read(machine, lanes.pick(source), size)
        else:
            data = machine.memory.read(lanes.wave, lanes.pick(source)[:, 0], size)
        addresses = lanes.pick(destination)[:, 0] + lanes.threads % machine.batch.wave_size * size
        machine.clocks.issue(Queue.COPIES, lanes.waves)
        machine.shared.write(lanes.wave, addresses, data, Queue.COPIES)

    decoder.act(copy, source, destination)


@decodes("rocdl.s.waitcnt")
def _wait_count(decoder: Decoder, op: Op) -> None:
    """Decode `s_waitcnt`.

    Its `vmcnt` also counts plain loads, but LLVM may move those, so nothing may rely on them.
    """
    decoder.chip.require("cdna3", "cdna4")
    bits = op.integer("bitfield")
    count = bits & 0xF | (bits >> 14 & 3) << 4
    decoder.act(lambda m: m.clocks.wait_for_all_but(Queue.COPIES, m.lanes.waves, count))
    if bits >> 8 & 0xF == 0:  # lgkmcnt
        _finish_stores(decoder)


@decodes("rocdl.s.wait.dscnt", "rocdl.s.wait.loadcnt", "rocdl.s.wait.storecnt")
def _wait_for_counter(decoder: Decoder, op: Op) -> None:
    """Decode RDNA4's waits. It has no loads to LDS, and LLVM waits for those to registers."""
    decoder.chip.require("rdna4")
    if op.name.endswith("dscnt") and op.integer("count") == 0:
        _finish_stores(decoder)


@decodes("rocdl.asyncmark")
def _mark(decoder: Decoder, op: Op) -> None:
    decoder.act(lambda m: m.clocks.commit(Queue.COPIES, m.lanes.waves))


@decodes("rocdl.wait.asyncmark")
def _wait_for_mark(decoder: Decoder, op: Op) -> None:
    count = op.integer("count")
    decoder.act(lambda m: m.clocks.wait(Queue.COPIES, m.lanes.waves, count))


@decodes("rocdl.readfirstlane")
def _read_first_lane(decoder: Decoder, op: Op) -> Symbol:
    def read(machine: Machine, value: Array) -> Array:
        lanes = machine.lanes
        return lanes.spread(lanes.first(value)[np.searchsorted(lanes.waves, lanes.wave)])

    return decoder.act(read, *op.operands)


@decodes("rocdl.ballot")
def _ballot(decoder: Decoder, op: Op) -> Symbol:
    return decoder.act(lambda machine, condition: machine.lanes.ballot(condition), *op.operands)


@decodes("rocdl.ds_bpermute")
def _gather_from_lanes(decoder: Decoder, op: Op) -> Symbol:
    """In `ds_bpermute`, each lane reads the lane whose number is a quarter of its address."""

    def gather(machine: Machine, address: Array, value: Array) -> Array:
        machine.lanes.require_whole_waves()
        size = machine.batch.wave_size
        sources = np.arange(machine.batch.threads) // size * size + address[:, 0] // 4 % size
        return value[sources] if len(value) > 1 else value

    return decoder.act(gather, *op.operands)


@decodes("rocdl.permlane16.swap", "rocdl.permlane32.swap")
def _swap_lanes(decoder: Decoder, op: Op) -> Aggregate:
    """`v_permlane16_swap` and `v_permlane32_swap`, on runs of 16 or 32 lanes.

    Each odd run of the first operand changes places with the run before it of the second.
    """
    decoder.chip.require("cdna4")
    width = 16 if "16" in op.name else 32

    def swap(machine: Machine, first: Array, second: Array) -> Array:
        lanes = machine.lanes
        lanes.require_whole_waves()
        runs = np.hstack([lanes.pick(first), lanes.pick(second)]).reshape(-1, 2, width, 2)
        return lanes.spread(runs.swapaxes(1, 3).reshape(-1, 2))

    return as_struct(decoder.act(swap, *op.operands[:2]), 2)


@decodes("rocdl.mbcnt.lo", "rocdl.mbcnt.hi")
def _count_lower_lanes(decoder: Decoder, op: Op) -> Symbol:
    shift = 32 * op.name.endswith("hi")

    def count(machine: Machine, mask: Array, start: Array) -> Array:
        lane = machine.batch.thread_ids[:, None] % machine.batch.wave_size
        below = (1 << (lane - shift).clip(0, 32)) - 1
        return np.asarray(start + np.bitwise_count(mask & below))

    return decoder.act(count, *op.operands)


@decodes("rocdl.cvt.pk.fp8.f32", "rocdl.cvt.pk.bf8.f32")
def _convert_pair(decoder: Decoder, op: Op) -> Symbol:
    """Convert two f32 to FP8, into one half of a word. The instruction does not saturate."""
    dtype = decoder.chip.e4m3 if "fp8" in op.name else decoder.chip.e5m2
    shift = 16 * op.has("wordSel")

    def convert(low: Array, high: Array, old: Array) -> Array:
        pair = reinterpret(np.hstack(np.broadcast_arrays(low, high)).astype(dtype), np.uint16)
        return np.asarray(old & (0xFFFF_0000 >> shift) | pair.astype(np.uint32) << shift)

    return decoder.compute(convert, *op.operands)
