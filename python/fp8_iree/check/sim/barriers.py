"""Models barriers of every kind. Each counts arrivals, and passes on the arrivers' clocks."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from fp8_iree.check.sim.clocks import Clocks, Queue
from fp8_iree.check.sim.errors import Fault
from fp8_iree.check.sim.types import Array

K = TypeVar("K")


def by_key(keys: Iterable[K], numbers: Array) -> dict[K, list[int]]:
    """Sort numbers, such as those of waves, into lists by their keys."""
    lists = defaultdict(list)
    for key, number in zip(keys, numbers.tolist(), strict=True):
        lists[key].append(number)
    return lists


@dataclass(eq=False)
class Barrier:
    """A barrier that completes a phase when all its arrivals and expected bytes have come."""

    expected: int
    #: The vector clock of all that has been released to the barrier so far, and that clock as it
    #: was when the last phase ended.
    gathered: Array
    published: Array
    #: For an mbarrier, the agent of the transfers that it counts.
    agent: int | None = None
    phase: int = 0
    arrived: int = 0
    bytes_due: int = 0

    @staticmethod
    def new(clocks: Clocks, expected: int, agent: int | None = None) -> "Barrier":
        nothing = np.full_like(clocks.known[0], -1)
        return Barrier(expected, nothing, nothing, agent)

    def arrive(self, count: int, knowledge: Array) -> None:
        self.gathered = np.maximum(self.gathered, knowledge)
        self.arrived += count
        if self.arrived > self.expected:
            raise Fault(f"a barrier that expects {self.expected} arrivals gets {self.arrived}")
        self.expect_bytes(0)

    def expect_bytes(self, count: int) -> None:
        """Add to the bytes that the phase awaits. A negative count is of bytes delivered."""
        self.bytes_due += count
        if self.arrived == self.expected and self.bytes_due == 0:
            self.phase += 1
            self.arrived = 0
            self.published = self.gathered.copy()
            if self.agent is not None:
                self.published[self.agent] = self.phase


class WaveBarriers:
    """The barriers that count whole waves, and that a wave waits at after it has arrived."""

    def __init__(self, clocks: Clocks, exited: Array) -> None:
        self._clocks, self._exited = clocks, exited
        self._barriers: dict[Hashable, Barrier] = {}
        self._members: dict[Barrier, slice] = {}
        self._awaited: dict[int, tuple[Barrier, int]] = {}
        #: The phase that each wave last voted in, and the phases in which some wave voted true.
        self._voted_in: dict[int, tuple[Barrier, int]] = {}
        self._carried: set[tuple[Barrier, int]] = set()

    def arrive(
        self, name: Hashable, expected: int, waves: list[int], is_relaxed: bool = False
    ) -> Barrier:
        if name not in self._barriers:
            self._barriers[name] = Barrier.new(self._clocks, expected)
        barrier = self._barriers[name]
        if barrier.arrived and barrier.expected != expected:
            raise Fault("waves disagree on how many threads a barrier is for")
        barrier.expected = expected
        self._awaited.update(dict.fromkeys(waves, (barrier, barrier.phase)))
        if is_relaxed:
            knowledge = self._clocks.release_only(Queue.MBARRIER_INITS, waves, uncommitted=False)
        else:
            knowledge = self._clocks.release(waves)
        barrier.arrive(len(waves), knowledge)
        return barrier

    def arrive_in_teams(
        self, size: int, waves: Array, is_relaxed: bool = False, number: int = 0
    ) -> None:
        """Arrive at a barrier of each wave's workgroup or cluster, which has `size` waves.

        The barrier does not wait for waves that have exited.
        """
        for team, arriving in by_key((waves // size).tolist(), waves).items():
            barrier = self.arrive((team, number), size, arriving, is_relaxed)
            self._members[barrier] = slice(team * size, (team + 1) * size)

    def vote(self, waves: Array, in_favour: Array) -> None:
        """For waves that have just arrived at a barrier which also reduces a predicate."""
        self._voted_in.update((wave, self._awaited[wave]) for wave in waves.tolist())
        self._carried.update(self._awaited[wave] for wave in in_favour.tolist())

    def outcomes(self, waves: Array) -> Array:
        return np.array([self._voted_in[wave] in self._carried for wave in waves.tolist()])

    def try_to_pass(self, waves: Array) -> list[int]:
        """Release those of the waves whose barrier has completed its phase, and list them."""
        passing = []
        for awaited, waiting in by_key(map(self._awaited.get, waves.tolist()), waves).items():
            if awaited and self._has_ended(*awaited):
                self._clocks.acquire(waiting, awaited[0].published)
                passing += waiting
        for wave in passing:
            del self._awaited[wave]
        return passing

    def _has_ended(self, barrier: Barrier, phase: int) -> bool:
        if barrier.phase == phase and barrier in self._members:
            gone = int(self._exited[self._members[barrier]].sum())
            if barrier.arrived + gone >= barrier.expected:
                barrier.arrive(barrier.expected - barrier.arrived, barrier.gathered)
        return barrier.phase > phase
