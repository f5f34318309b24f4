"""Combines values across the lanes of a wave, and across the waves of a workgroup."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from iree.compiler.dialects import gpu

from compiler_plugin.gpu.isa import amd, nvidia
from compiler_plugin.ir.control import when
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Val, apply, as_val
from compiler_plugin.targets import Gpu


@dataclass(frozen=True)
class Team:
    target: Gpu
    thread: Val
    #: For teams of several waves: fresh shared memory for each use, with a float for each wave.
    #: Without it, all of a block that is inside the matrix must lie in one wave.
    scratch: Iterator[Pointer] | None = None

    def combine(self, op: str, value: Val, bits: Sequence[int]) -> Val:
        """Reduce an f32 with `op` over the threads whose numbers differ only in `bits`.

        They all get the result.
        """
        size = self.target.wave_size
        value = self._in_wave(op, value, [bit for bit in bits if 1 << bit < size])
        count = sum(1 << bit >= size for bit in bits)
        if not count or self.scratch is None:
            return value
        assert 1 << max(bits) + 1 == size << count, "a team's waves are neighbours"
        return self._in_wave(op, self._of_each_wave(value, 1 << count), range(count))

    def _of_each_wave(self, value: Val, waves: int) -> Val:
        """Share a value among neighbouring waves. Lane `i` gets that of the `i`-th of them."""
        assert self.scratch
        slots, wave = next(self.scratch), self.thread // self.target.wave_size
        with when(self.lane.equals(0)):
            (slots + wave * 4).store(value)
        self.synchronise()
        return (slots + (wave // waves * waves + self.lane % waves) * 4).load(value.type)

    @property
    def lane(self) -> Val:
        return self.thread % self.target.wave_size

    def synchronise(self) -> None:
        """Wait for the workgroup, and see what it has written to shared memory."""
        (amd.sync_lds if self.target.driver == "hip" else gpu.barrier)()

    def scan(self, op: str, value: Val, lanes: int) -> tuple[Val, Val]:
        """Reduce an i32 over the earlier ones of so many neighbouring lanes, and over them all.

        `op` must have 0 as its identity.
        """
        before = as_val(0)
        for bit in range(lanes.bit_length() - 1):
            other = self._exchange(value, bit)
            before = (self.lane >> bit & 1).equals(0).select(before, apply(op, before, other))
            value = apply(op, value, other)
        return before, value

    def prefix_sums(self, value: Val, threads: int) -> tuple[Val, Val]:
        """The sum of an i32 over the workgroup's earlier threads, and over all its `threads`."""
        size = self.target.wave_size
        in_wave, own = self.scan("arith.addi", value, size)
        waves = threads // size
        before, total = self.scan("arith.addi", self._of_each_wave(own, waves), waves)
        return self.broadcast(before, self.thread // size) + in_wave, total

    def broadcast(self, value: Val, lane: Val) -> Val:
        """The value of one lane, which is the same one for the whole wave."""
        if self.target.driver == "hip":
            return amd.uniform(amd.read_lane(value, lane))
        return nvidia.uniform(value, lane)

    def count(self, condition: Val) -> Val:
        """The number of the wave's lanes in which `condition` holds."""
        if self.target.driver == "hip":
            return apply("math.ctpop", amd.ballot(condition, self.target.wave_size)).to("i32")
        return apply("math.ctpop", nvidia.ballot(condition))

    def any_in_warp(self, condition: Val) -> Val:
        """Make a rare branch's condition uniform in the warp, which helps ptxas."""
        return condition if self.target.driver == "hip" else nvidia.any_lane(condition)

    def _in_wave(self, op: str, value: Val, bits: Sequence[int]) -> Val:
        for bit in bits:
            value = apply(op, value, self._exchange(value, bit))
        return value

    def _exchange(self, value: Val, bit: int) -> Val:
        if self.target.driver == "hip":
            return amd.read_lane(value, self.lane ^ 1 << bit)
        return nvidia.exchange(value, 1 << bit)
