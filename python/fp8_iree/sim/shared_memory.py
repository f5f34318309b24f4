"""The shared memory (LDS) of a batch's workgroups, with a record of who last touched each part."""

import numpy as np

from fp8_iree.sim.clocks import NOBODY, Clocks, Queue
from fp8_iree.sim.errors import Fault
from fp8_iree.sim.threads import Batch
from fp8_iree.sim.types import Array, reinterpret, windows

#: Above these bits an address holds 0 for the workgroup's own memory, or one more than a rank.
RANK_SHIFT = 24
OFFSET_MASK = (1 << RANK_SHIFT) - 1


class SharedMemory:
    """Accesses come as arrays: for each, the wave that makes it and its address."""

    def __init__(self, batch: Batch, clocks: Clocks, extent: range) -> None:
        self._batch, self._clocks, self._extent = batch, clocks, extent
        self._stride = -(-extent.stop // 16) * 16
        self._bytes = np.zeros(len(batch.workgroups) * self._stride, np.uint8)
        # A record covers 2**_grain bytes. It is split when a write covers only a part of one.
        self._grain = 4
        self._writer = np.zeros(len(self._bytes) >> self._grain, np.int32)
        self._write_time = np.zeros_like(self._writer)
        # For each queue that has read: by record and by wave of the workgroup, the last time.
        self._read_times: dict[Queue, Array] = {}

    def read(self, waves: Array, addresses: Array, size: int, queue: Queue = Queue.LANES) -> Array:
        places = self.locate(waves, addresses, size)
        if self._batch.cluster > 1 and (self.owner(places) != self._workgroups(waves)).any():
            raise Fault("reads of another workgroup's shared memory are unknown to the simulator")
        records = self._records(places, size)
        agents, times = self._check_writers(waves, records, "reads")
        if queue != Queue.LANES:
            fenced = self._clocks.fenced
            clusters = waves // self._batch.cluster_waves
            unfenced = times > fenced.take(agents + (clusters * fenced.shape[1])[:, None])
            if unfenced.any():
                row, column = np.argwhere(unfenced)[0]
                reason = "with no proxy fence since it was written"
                raise self._fault(waves[row], "reads", records[row, column], reason)
        count = self._batch.workgroup_waves
        if queue not in self._read_times:
            self._read_times[queue] = np.zeros((len(self._writer), count), np.int32)
        slots = records * count + (waves % count)[:, None]
        self._read_times[queue].reshape(-1)[slots] = self._clocks.now[queue][waves, None]
        return windows(self._bytes, size)[places].view(np.uint8).reshape(-1, size)

    def write(
        self, waves: Array, addresses: Array, data: Array, queue: Queue = Queue.LANES
    ) -> None:
        stamp = self._clocks.agent[queue][waves, None], self._clocks.now[queue][waves, None]
        self.write_as(*stamp, waves, addresses, data)

    def write_as(
        self, agents: Array | int, times: Array | int, waves: Array, addresses: Array, data: Array
    ) -> None:
        size = data.shape[1] * data.itemsize
        places = self.locate(waves, addresses, size)
        self._split_records(_alignment(places, size))
        records = self._records(places, size)
        self._check_writers(waves, records, "writes")
        self._check_readers(waves, places, records)
        self._writer[records] = agents
        self._write_time[records] = times
        if (self._writer[records] != agents).any():  # two waves, in this very op
            self._check_writers(waves, records, "writes")
        windows(self._bytes, size)[places] = reinterpret(data, f"V{size}")[:, 0]

    def locate(self, waves: Array, addresses: Array, size: int) -> Array:
        """Addresses as indices into the whole batch's memory."""
        offsets, workgroups = addresses & 0xFFFF_FFFF, self._workgroups(waves)
        if offsets.max() > OFFSET_MASK:
            cluster, ranks = self._batch.cluster, offsets >> RANK_SHIFT
            is_remote = (ranks > 0) & (ranks <= cluster)
            workgroups = np.where(
                is_remote, workgroups // cluster * cluster + ranks - 1, workgroups
            )
            offsets = np.where(is_remote, offsets & OFFSET_MASK, offsets)
        start, stop = self._extent.start, self._extent.stop
        if offsets.min() < start or offsets.max() > stop - size:
            first = ((offsets < start) | (offsets > stop - size)).argmax()
            raise Fault(
                f"{self._batch.describe(waves[first])} is out of bounds: {size} bytes at "
                f"{offsets[first] - start} in shared memory, which has {stop - start}"
            )
        return np.asarray(workgroups * self._stride + offsets)

    def owner(self, places: Array) -> Array:
        return places // self._stride

    def _workgroups(self, waves: Array) -> Array:
        return waves // self._batch.workgroup_waves

    def _records(self, places: Array, size: int) -> Array:
        """A row for each access."""
        step = min(_alignment(places, size), 1 << self._grain)
        return (places[:, None] + np.arange(0, size, step)) >> self._grain

    def _split_records(self, size: int) -> None:
        if (parts := (1 << self._grain) // size) > 1:
            self._grain = size.bit_length() - 1
            self._writer = self._writer.repeat(parts)
            self._write_time = self._write_time.repeat(parts)
            self._read_times = {q: each.repeat(parts, 0) for q, each in self._read_times.items()}

    def _check_writers(self, waves: Array, records: Array, verb: str) -> tuple[Array, Array]:
        """Gives the agents and the times of the last writes."""
        known, agents = self._clocks.known, self._writer.take(records)
        times = self._write_time.take(records)
        unseen = times > known.take(agents + (waves * known.shape[1])[:, None])
        if verb == "writes":
            unseen &= agents != NOBODY
        if unseen.any():
            row, column = np.argwhere(unseen)[0]
            reason = self._clocks.explain(
                waves[row], agents[row, column], times[row, column], "wrote"
            )
            raise self._fault(waves[row], verb, records[row, column], reason)
        return agents, times

    def _check_readers(self, waves: Array, places: Array, records: Array) -> None:
        count, known = self._batch.workgroup_waves, self._clocks.known
        for queue, read_times in self._read_times.items():
            first_agents = self._clocks.agent[queue][self.owner(places) * count]
            seen = windows(reinterpret(known, np.uint8).reshape(-1), count * known.itemsize)
            seen = seen[(waves * known.shape[1] + first_agents) * known.itemsize]
            times = read_times.take(records, axis=0)
            unseen = times > seen.view(known.dtype).reshape(-1, 1, count)
            if unseen.any():
                row, column, reader = np.argwhere(unseen)[0]
                agent, time = first_agents[row] + reader, times[row, column, reader]
                reason = self._clocks.explain(waves[row], agent, time, "read")
                raise self._fault(waves[row], "writes", records[row, column], reason)

    def _fault(self, wave: int, verb: str, record: int, reason: str) -> Fault:
        offset = (record << self._grain) % self._stride - self._extent.start
        return Fault(f"{self._batch.describe(wave)} {verb} shared memory at {offset}, {reason}")


def _alignment(places: Array, size: int) -> int:
    """The largest power of two that divides the size and every place."""
    bits = int(np.bitwise_or.reduce(places)) | size
    return bits & -bits
