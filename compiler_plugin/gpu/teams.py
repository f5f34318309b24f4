"""Combines a value across the threads that share a block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from iree.compiler.dialects import gpu

from compiler_plugin.gpu.isa import amd, nvidia
from compiler_plugin.ir.control import when
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Val, apply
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
        lane, wave = self.thread % size, self.thread // size
        value = self._in_wave(op, value, [bit for bit in bits if 1 << bit < size])
        count = sum(1 << bit >= size for bit in bits)
        if not count or self.scratch is None:
            return value
        assert 1 << max(bits) + 1 == size << count, "a team's waves are neighbours"
        slots, waves = next(self.scratch), 1 << count
        with when(lane.equals(0)):
            (slots + wave * 4).store(value)
        if self.target.driver == "hip":
            amd.sync_lds()
        else:
            gpu.barrier()
        theirs = (slots + (wave // waves * waves + lane % waves) * 4).load("f32")
        return self._in_wave(op, theirs, range(count))

    def any_in_warp(self, condition: Val) -> Val:
        """Make a rare branch's condition uniform in the warp, which helps ptxas."""
        return condition if self.target.driver == "hip" else nvidia.any_lane(condition)

    def _in_wave(self, op: str, value: Val, bits: Sequence[int]) -> Val:
        for bit in bits:
            if self.target.driver == "hip":
                other = amd.read_lane(value, self.thread % self.target.wave_size ^ 1 << bit)
            else:
                other = nvidia.exchange(value, 1 << bit)
            value = apply(op, value, other)
        return value
