"""Checks that a workgroup reads what another cluster left in a workspace only after an acquire."""

from collections import defaultdict

import numpy as np

from fp8_iree.check.sim.clocks import Clocks, Queue
from fp8_iree.check.sim.errors import Fault
from fp8_iree.check.sim.threads import Batch
from fp8_iree.check.sim.types import Array

_WORD = 4


class Handovers:
    """Vector clocks for global memory.

    They are like those of shared memory, but work across clusters, and track plain writes alone.
    """

    def __init__(self, batch: Batch, clocks: Clocks) -> None:
        self._batch, self._clocks = batch, clocks
        # By variable, for each word: the wave that last wrote to it, and its time.
        self._writes: dict[str, Array] = {}
        # The vector clock that each flag holds, by its address, and that each workgroup has
        # acquired.
        self._released: dict[int, Array] = defaultdict(lambda: np.zeros(batch.waves, np.int32))
        self._acquired = np.zeros((len(batch.workgroups), batch.waves), np.int32)

    def release(self, waves: Array, flags: Array) -> None:
        count = self._batch.cluster_waves
        for wave, flag in zip(waves.tolist(), flags.tolist(), strict=True):
            cluster = slice(wave - wave % count, wave - wave % count + count)
            times = self._clocks.release([wave])[self._clocks.agent[Queue.LANES, cluster]]
            self._released[flag][cluster] = np.maximum(self._released[flag][cluster], times)

    def acquire(self, waves: Array, flags: Array) -> None:
        workgroups = waves // self._batch.workgroup_waves
        for workgroup, flag in set(zip(workgroups.tolist(), flags.tolist(), strict=True)):
            self._acquired[workgroup] = np.maximum(self._acquired[workgroup], self._released[flag])

    def note_write(
        self, variable: str, length: int, waves: Array, offsets: Array, size: int
    ) -> None:
        if variable not in self._writes:
            self._writes[variable] = np.zeros((length // _WORD + 1, 2), np.int32)
        waves, words = _by_word(waves, offsets, size)
        self._writes[variable][words] = np.stack([waves, self._clocks.now[Queue.LANES][waves]], 1)

    def check_read(self, variable: str, waves: Array, offsets: Array, size: int) -> None:
        if variable in self._writes:
            waves, words = _by_word(waves, offsets, size)
            batch, (writers, times) = self._batch, self._writes[variable][words].T
            unseen = times > self._acquired[waves // batch.workgroup_waves, writers]
            unseen &= writers // batch.cluster_waves != waves // batch.cluster_waves
            if unseen.any():
                reader, writer = (batch.describe(e[unseen.argmax()]) for e in (waves, writers))
                raise Fault(
                    f"{reader} reads {variable} in a race with {writer}, which wrote it with no "
                    "release and acquire between them"
                )


def _by_word(waves: Array, offsets: Array, size: int) -> tuple[Array, Array]:
    """Split accesses into one for each of their words, as waves and word numbers."""
    words = (offsets[:, None] + np.arange(0, size, _WORD)) // _WORD
    return waves.repeat(words.shape[1]), words.reshape(-1)
