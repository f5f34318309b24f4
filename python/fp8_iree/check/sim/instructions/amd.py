"""AMD's ops for synchronising, loading to LDS, crossing lanes and converting."""

from typing import Any

import numpy as np

from fp8_iree.check.sim.clocks import Queue
from fp8_iree.check.sim.decoder import Decoder, Op, Symbol, decodes
from fp8_iree.check.sim.instructions import buffers
from fp8_iree.check.sim.instructions.memory import kind_of
from fp8_iree.check.sim.instructions.structure import ignore
from fp8_iree.check.sim.machine import Machine
from fp8_iree.check.sim.types import Array, reinterpret

decodes("llvm.fence", "rocdl.sched.*", "rocdl.s.setprio", "rocdl.iglp.opt", "rocdl.s.nop")(ignore)


@decodes("rocdl.s.barrier", "rocdl.barrier")
def _barrier(decoder: Decoder, op: Op) -> None:
    decoder.act(lambda m: m.barriers.arrive_in_teams(m.batch.workgroup_waves, m.lanes.waves))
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
    bits = op.integer("bitfield")
    count = bits & 0xF | (bits >> 14 & 3) << 4
    decoder.act(lambda m: m.clocks.wait_for_all_but(Queue.COPIES, m.lanes.waves, count))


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


@decodes("rocdl.ds_bpermute")
def _gather_from_lanes(decoder: Decoder, op: Op) -> Symbol:
    """In `ds_bpermute`, each lane reads the lane whose number is bits 2 to 7 of its address."""

    def gather(machine: Machine, address: Array, value: Array) -> Array:
        machine.lanes.require_whole_waves()
        sources = np.arange(machine.batch.threads) // 64 * 64 + address[:, 0] // 4 % 64
        return value[sources] if len(value) > 1 else value

    return decoder.act(gather, *op.operands)


@decodes("rocdl.mbcnt.lo", "rocdl.mbcnt.hi")
def _count_lower_lanes(decoder: Decoder, op: Op) -> Symbol:
    shift = 32 * op.name.endswith("hi")

    def count(machine: Machine, mask: Array, start: Array) -> Array:
        below = (1 << (machine.batch.thread_ids[:, None] % 64 - shift).clip(0, 32)) - 1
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
