"""The barriers through which producers and consumers hand slots of shared memory to each other."""

from dataclasses import dataclass

from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.isa.nvidia import Barrier
from compiler_plugin.ir.control import when
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val
from compiler_plugin.planning.parts.mma import WARP
from compiler_plugin.planning.tma import BARRIER_BYTES


@dataclass(frozen=True)
class Ring:
    """Slots that are filled and emptied in order. A position counts all the slots used so far."""

    barriers: Pointer
    size: int
    #: The number of arrivals that fill a slot, and of the consumer warps in each workgroup that
    #: must release it.
    fillers: int
    readers: int
    #: The number of workgroups whose producers write to a slot, and must all hear that it is free.
    sharers: int = 1
    #: Whether each lane of a warp releases a slot for itself, as it may if there is one sharer.
    by_lane: bool = False

    def slot(self, position: Val) -> Val:
        return position % self.size

    def _barrier(self, number: Int) -> Barrier:
        return Barrier(self.barriers + number * BARRIER_BYTES)

    def full(self, position: Val) -> Barrier:
        return self._barrier(self.slot(position))

    def free(self, position: Val) -> Barrier:
        return self._barrier(self.slot(position) + self.size)

    def initialise(self) -> None:
        """One thread initialises the barriers.

        Lanes with different addresses would each cost a fence.
        """
        releases = self.readers * (WARP if self.by_lane else self.sharers)
        for slot in range(self.size):
            self._barrier(slot).initialise(self.fillers)
            self._barrier(slot + self.size).initialise(releases)

    def wait_until_free(self, position: Val) -> None:
        self.free(position).wait((position // self.size + 1) & 1)

    def wait_until_full(self, position: Val) -> None:
        self.full(position).wait(position // self.size & 1)

    def is_full(self, position: Val) -> Val:
        """Whether a slot is already full. This test does not wait."""
        return self.full(position).has_ended(position // self.size & 1)

    def release(self, position: Val, lane: Val) -> None:
        """Mark a slot as free. Each consumer warp calls this once it has read the slot."""
        free = self.free(position)
        with when(None if self.by_lane else lane < self.sharers):
            (Barrier(nvidia.in_workgroup(free.at, lane)) if self.sharers > 1 else free).arrive()


@dataclass(frozen=True)
class Turns:
    """Makes two ping-pong warpgroups use the tensor cores alternately, a tile at a time."""

    barriers: Pointer

    def _barrier(self, ordinal: Int) -> Barrier:
        return Barrier(self.barriers + (ordinal & 1) * BARRIER_BYTES)

    def initialise(self) -> None:
        for ordinal in range(2):
            self._barrier(ordinal).initialise(arrivals=4)

    def wait_for(self, ordinal: Val) -> None:
        """Wait until the tile before the workgroup's `ordinal`-th has been issued."""
        self._barrier(ordinal).wait(((ordinal + 1) // 2 + 1) & 1)

    def pass_on(self, ordinal: Val, lane: Val) -> None:
        with when(lane.equals(0)):
            self._barrier(ordinal + 1).arrive()
