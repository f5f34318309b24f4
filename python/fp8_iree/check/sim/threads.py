"""The threads of the workgroups that are simulated together, and subsets of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fp8_iree.check.sim.errors import Fault
from fp8_iree.check.sim.types import Array


@dataclass(frozen=True)
class Batch:
    """Consecutive workgroups of a launch. Their waves, and their threads, are numbered from 0."""

    #: The numbers that the workgroups have in the launch. They make up whole clusters.
    workgroups: range
    workgroup_threads: int
    wave_size: int
    cluster: int
    _subsets: dict[bytes, Lanes] = field(default_factory=dict, repr=False)

    @cached_property
    def workgroup_waves(self) -> int:
        return -(-self.workgroup_threads // self.wave_size)

    @cached_property
    def cluster_waves(self) -> int:
        return self.cluster * self.workgroup_waves

    @cached_property
    def waves(self) -> int:
        return len(self.workgroups) * self.workgroup_waves

    @cached_property
    def threads(self) -> int:
        return self.waves * self.wave_size

    @cached_property
    def thread_ids(self) -> Array:
        """Each thread's number in its workgroup."""
        return np.arange(self.threads) % (self.workgroup_waves * self.wave_size)

    @cached_property
    def workgroup_ids(self) -> Array:
        return np.repeat(self.workgroups, self.workgroup_waves * self.wave_size)

    def lanes(self, mask: Array) -> Lanes:
        key = mask.tobytes()
        if key not in self._subsets:
            if len(self._subsets) > 256:
                self._subsets.clear()
            self._subsets[key] = Lanes(self, mask)
        return self._subsets[key]

    def describe(self, wave: int) -> str:
        workgroup, number = divmod(int(wave), self.workgroup_waves)
        return f"wave {number} of workgroup {self.workgroups[workgroup]}"


class Lanes:
    """The threads that execute an op."""

    def __init__(self, batch: Batch, mask: Array) -> None:
        self.batch, self.mask = batch, mask
        self.threads = np.flatnonzero(mask)
        self.count = len(self.threads)
        #: The wave of each thread; each wave once; and the first thread of each.
        self.wave = self.threads // batch.wave_size
        self.waves, firsts = np.unique(self.wave, return_index=True)
        self.leaders = self.threads[firsts]

    def pick(self, value: Array) -> Array:
        """Select the row of `value` for each of these threads."""
        if len(value) == 1:
            return value.repeat(self.count, axis=0)
        return value if self.count == len(value) else value.take(self.threads, axis=0)

    def spread(self, rows: Array) -> Array:
        """Put rows for these threads into a value for the whole batch: the reverse of `pick`."""
        if self.count == self.batch.threads:
            return rows
        value = np.zeros((self.batch.threads, rows.shape[1]), rows.dtype)
        value[self.threads] = rows
        return value

    def first(self, value: Array) -> Array:
        """The row of each wave's first thread."""
        return value[self.leaders if len(value) > 1 else np.zeros_like(self.leaders)]

    def uniform(self, value: Array, what: str) -> Array:
        """Like `first`, but fault unless a wave's lanes agree, as they must on a scalar operand."""
        firsts = self.first(value)
        if len(value) > 1:
            differs = self.pick(value) != firsts[np.searchsorted(self.waves, self.wave)]
            self.forbid(differs, f"has lanes that disagree on {what}")
        return firsts

    def scalars(self, *values: Array) -> Iterator[tuple[int, ...]]:
        """For each thread, its wave and its values as Python integers."""
        columns = [self.pick(value)[:, 0].tolist() for value in values]
        return zip(self.wave.tolist(), *columns, strict=True)

    def where(self, condition: Array) -> Lanes:
        """The subset of these threads for which `condition`, with an item for each, holds."""
        return self if condition.all() else self.batch.lanes(self.spread(condition[:, None])[:, 0])

    def ballot(self, condition: Array) -> Array:
        """For each thread, a bit for each lane of its wave, which is set where `condition` is."""
        self.require_whole_waves()
        size = self.batch.wave_size
        votes = np.broadcast_to(condition, (self.batch.threads, 1)).reshape(-1, size)
        bits = (votes.astype(np.uint64) << np.arange(size, dtype=np.uint64)).sum(axis=1)
        return np.asarray(bits.astype(f"u{size // 8}").repeat(size)[:, None])

    def require_whole_waves(self) -> None:
        if self.count != len(self.waves) * self.batch.wave_size:
            counts = np.bincount(self.wave)[self.wave]
            self.forbid(counts < self.batch.wave_size, "runs this with only some of its lanes")

    def forbid(self, condition: Any, deed: str) -> None:
        """Fault if `condition`, which has an item or a row for each thread, holds anywhere."""
        if condition.any():
            raise Fault(f"{self.batch.describe(self.wave[np.argwhere(condition)[0, 0]])} {deed}")
