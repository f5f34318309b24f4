"""NVIDIA's ops for synchronising, copying, crossing lanes and converting."""

import re

import numpy as np

from fp8_iree.check.sim.barriers import by_key
from fp8_iree.check.sim.clocks import Queue
from fp8_iree.check.sim.decoder import Aggregate, Decoder, Op, Symbol, as_struct, decodes, joined
from fp8_iree.check.sim.errors import Fault
from fp8_iree.check.sim.instructions.memory import addresses_of
from fp8_iree.check.sim.instructions.structure import ignore
from fp8_iree.check.sim.machine import Machine
from fp8_iree.check.sim.threads import Lanes
from fp8_iree.check.sim.types import Array, reinterpret

WARP = 32
_BARRIERS = 16

# A warp's lanes are always in step here.
decodes("nvvm.bar.warp.sync", "nvvm.prefetch")(ignore)


@decodes("nvvm.griddepcontrol")
def _dependent_launch(decoder: Decoder, op: Op) -> None:
    def wait(machine: Machine) -> None:
        machine.memory.is_early[machine.lanes.waves] = False

    if "wait" in str(op.raw.attributes["kind"]):
        decoder.act(wait)


@decodes("nvvm.cp.async.bulk.prefetch")
def _prefetch_run(decoder: Decoder, op: Op) -> None:
    def prefetch(machine: Machine, start: Array, size: Array) -> None:
        lanes = machine.lanes
        addresses, sizes = (lanes.pick(value)[:, 0].astype(np.int64) for value in (start, size))
        if ((addresses | sizes) % 16).any() or not sizes.all():
            raise Fault("a bulk prefetch takes one or more aligned 16-byte chunks")
        machine.memory.prefetch(lanes.wave, addresses, sizes)

    decoder.act(prefetch, *op.operands)


@decodes("nvvm.barrier", "nvvm.barrier.arrive")
def _barrier(decoder: Decoder, op: Op) -> None:
    waits = op.name == "nvvm.barrier"
    lists = op.operand_groups() if waits else [op.operands[:-1], op.operands[-1:]]
    name, count = (given[0] if given else decoder.constant(0) for given in lists)
    _arrive(decoder, name, count, is_counted=bool(lists[1]))
    if waits:
        _wait_at_barrier(decoder)


def _wait_at_barrier(decoder: Decoder) -> None:
    decoder.wait(lambda machine: machine.barriers.try_to_pass(machine.lanes.waves))


def _arrive(decoder: Decoder, name: Symbol, count: Symbol, is_counted: bool) -> None:
    def arrive(machine: Machine, name: Array, count: Array) -> None:
        lanes, size = machine.lanes, machine.batch.workgroup_waves
        lanes.require_whole_waves()
        names, counts = (lanes.uniform(value, "the barrier")[:, 0] for value in (name, count))
        keys = zip((lanes.waves // size).tolist(), names.tolist(), counts.tolist(), strict=True)
        for (workgroup, number, threads), waves in by_key(keys, lanes.waves).items():
            who = machine.batch.describe(waves[0])
            if number >= _BARRIERS:
                raise Fault(f"{who} names barrier {number} of {_BARRIERS}")
            if threads % WARP:
                raise Fault(f"{who} counts {threads} threads, which are not whole warps")
            if is_counted:
                machine.barriers.arrive((workgroup, number), threads // WARP, waves)
            else:
                machine.barriers.arrive_in_teams(size, np.array(waves), number=number)

    decoder.act(arrive, name, count)


def reduce_at_barrier(decoder: Decoder, op: Op, found: re.Match[str]) -> Symbol:
    """`barrier.red.or`: each thread learns whether the predicate held in any that arrived."""
    name, predicate = op.operands

    def vote(machine: Machine, predicate: Array) -> None:
        lanes = machine.lanes
        machine.barriers.vote(lanes.waves, lanes.wave[lanes.pick(predicate)[:, 0]])

    def outcome(machine: Machine) -> Array:
        lanes = machine.lanes
        by_wave = machine.barriers.outcomes(lanes.waves)
        return lanes.spread(by_wave[np.searchsorted(lanes.waves, lanes.wave), None])

    _arrive(decoder, name, decoder.constant(int(found["threads"])), is_counted=True)
    decoder.act(vote, predicate)
    _wait_at_barrier(decoder)
    return decoder.act(outcome)


@decodes("nvvm.cp.async.shared.global")
def _copy_async(decoder: Decoder, op: Op) -> None:
    name, size = op.name, op.integer("size")

    def copy(machine: Machine, destination: Array, source: Array, wanted: Array) -> None:
        lanes = machine.lanes
        targets, sources = (
            addresses_of(lanes, pointers, size) for pointers in (destination, source)
        )
        counts = lanes.pick(wanted)[:, 0]
        lanes.forbid(counts > size, "reads more than it copies")
        data = np.zeros((lanes.count, size), np.uint8)
        for count in set(counts.tolist()) - {0}:
            chosen = counts == count
            data[chosen, :count] = machine.memory.read(lanes.wave[chosen], sources[chosen], count)
        machine.count_conflicts(name, "write", lanes, targets, size)
        machine.clocks.issue(Queue.COPIES, lanes.waves)
        machine.shared.write(lanes.wave, targets, data, Queue.COPIES)

    decoder.act(copy, *[*op.operands, decoder.constant(size)][:3])


def queue_ops(queue: Queue, commit: str, wait: str, attribute: str) -> None:
    """Register the ops that close a queue's commit group, and that wait for older ones."""

    @decodes(commit)
    def _commit(decoder: Decoder, op: Op) -> None:
        decoder.act(lambda m: m.clocks.commit(queue, m.lanes.waves))

    @decodes(wait)
    def _wait(decoder: Decoder, op: Op) -> None:
        count = op.integer(attribute)
        decoder.act(lambda m: m.clocks.wait(queue, m.lanes.waves, count))


queue_ops(Queue.COPIES, "nvvm.cp.async.commit.group", "nvvm.cp.async.wait.group", "n")


def _matrix_rows(machine: Machine, op: str, pointers: Array, count: int) -> tuple[Lanes, Array]:
    """The lanes that give `ldmatrix` or `stmatrix` its rows, and the rows' addresses.

    Lane `8i + r` names row r of the i-th 8x8 matrix. The other lanes' pointers are ignored.
    """
    machine.lanes.require_whole_waves()
    lanes = machine.lanes.where(machine.lanes.threads % WARP < 8 * count)
    addresses = addresses_of(lanes, pointers, 16)
    machine.count_conflicts(op, "read", lanes, addresses, 16)
    return lanes, addresses


def _is_transposed(op: Op) -> bool:
    op.require((op.word("shape"), op.word("eltType")) == ("m = 8, n = 8", "b16"), "this shape")
    return op.word("layout") == "col"


@decodes("nvvm.ldmatrix")
def _load_matrices(decoder: Decoder, op: Op) -> Symbol | Aggregate:
    """Lane `4r + c` gets elements `2c` and `2c + 1` of row r, in a register for each matrix."""
    name, count, is_transposed = op.name, op.integer("num"), _is_transposed(op)

    def load(machine: Machine, pointers: Array) -> Array:
        lanes, addresses = _matrix_rows(machine, name, pointers, count)
        matrices = machine.shared.read(lanes.wave, addresses, 16).view(np.uint16)
        matrices = matrices.reshape(-1, count, 8, 8)
        words = reinterpret(matrices.swapaxes(2, 3) if is_transposed else matrices, np.uint32)
        return machine.lanes.spread(
            words.reshape(-1, count, WARP).swapaxes(1, 2).reshape(-1, count)
        )

    result = decoder.act(load, *op.operands)
    return result if count == 1 else as_struct(result, count)


@decodes("nvvm.stmatrix")
def _store_matrices(decoder: Decoder, op: Op) -> None:
    name, (pointers, *registers) = op.name, op.operands
    count, is_transposed = len(registers), _is_transposed(op)

    def store(machine: Machine, pointers: Array, words: Array) -> None:
        lanes, addresses = _matrix_rows(machine, name, pointers, count)
        rows = machine.lanes.pick(words).reshape(-1, WARP, count).swapaxes(1, 2).reshape(-1, 4)
        if is_transposed:
            matrices = reinterpret(rows, np.uint16).reshape(-1, 8, 8)
            rows = reinterpret(matrices.swapaxes(1, 2), np.uint32).reshape(-1, 4)
        machine.shared.write(lanes.wave, addresses, rows)

    decoder.act(store, pointers, joined(registers))


@decodes("nvvm.elect.sync")
def _elect(decoder: Decoder, op: Op) -> Symbol:
    def elect(machine: Machine) -> Array:
        machine.lanes.require_whole_waves()
        return np.asarray(machine.batch.thread_ids[:, None] % WARP == 0)

    return decoder.act(elect)


@decodes("nvvm.vote.sync")
def _vote(decoder: Decoder, op: Op) -> Symbol:
    mask, condition = op.operands
    kind = op.word("kind")
    op.require(decoder.known(mask) == -1 and kind in ("any", "ballot"), "this vote")

    def vote(machine: Machine, condition: Array) -> Array:
        machine.lanes.require_whole_waves()
        if kind == "ballot":
            return machine.lanes.ballot(condition)
        if len(condition) == 1:
            return condition
        return np.asarray(condition.reshape(-1, WARP).any(axis=1).repeat(WARP)[:, None])

    return decoder.act(vote, condition)


@decodes("nvvm.shfl.sync")
def _shuffle(decoder: Decoder, op: Op) -> Symbol:
    kind = op.word("kind")
    op.require(kind in ("idx", "bfly"), "this shuffle")

    def shuffle(machine: Machine, mask: Array, value: Array, operand: Array, clamp: Array) -> Array:
        machine.lanes.require_whole_waves()
        if (mask != 0xFFFF_FFFF).any() or (clamp != WARP - 1).any():
            raise Fault("a shuffle in part of a warp is unknown to the simulator")
        threads, lane = np.arange(machine.batch.threads), operand[:, 0] % WARP
        sources = threads ^ lane if kind == "bfly" else threads // WARP * WARP + lane
        return value[sources] if len(value) > 1 else value

    return decoder.act(shuffle, *op.operands)


@decodes("nvvm.convert.f32x2.to.f8x2")
def _convert_pair(decoder: Decoder, op: Op) -> Symbol:
    """Convert two f32 to a pair of FP8 codes. The first operand goes to the upper byte."""
    formats = {"f8E4M3FN": (decoder.chip.e4m3, 448), "f8E5M2": (decoder.chip.e5m2, 57344)}
    is_plain = (op.word("rnd"), op.word("sat"), op.has("relu")) == ("rn", "satfinite", False)
    op.require(op.word("dstTy") in formats and is_plain, "this conversion")
    (dtype, largest), result = formats[op.word("dstTy")], op.type.dtype

    def convert(high: Array, low: Array) -> Array:
        pair = np.hstack(np.broadcast_arrays(low, high))
        codes = pair.clip(-largest, largest).astype(dtype).view(np.uint8)
        return reinterpret(np.where(np.isnan(pair), np.uint8(0x7F), codes), result)

    return decoder.compute(convert, *op.operands)


@decodes("nvvm.convert.f8x2.to.f16x2")
def _widen_pair(decoder: Decoder, op: Op) -> Symbol:
    formats = {"f8E4M3FN": decoder.chip.e4m3, "f8E5M2": decoder.chip.e5m2}
    op.require(op.word("srcType") in formats and not op.has("relu"), "this conversion")
    dtype = formats[op.word("srcType")]
    return decoder.compute(lambda codes: reinterpret(codes, dtype).astype(np.float16), *op.operands)
