"""Split-K: several workgroups each sum a range of one tile's K, and the ranges are then added.

They are always added in the same order, so the result has the same bits on every run.
"""

from __future__ import annotations

from dataclasses import dataclass

from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val
from compiler_plugin.targets.layouts import LaneLayout

SUM_BYTES = 4


@dataclass(frozen=True)
class KRange:
    """The steps of K that one workgroup multiplies. A step is the K of one pipeline stage."""

    first: Int
    count: Int

    @staticmethod
    def of_split(steps: Int, split: Int, splits: int) -> KRange:
        """The `split`-th of `splits` ranges that divide `steps` as evenly as they can."""
        if splits == 1:
            return KRange(0, steps)
        first, end = (number * steps // splits for number in (split, split + 1))
        return KRange(first, end - first)


@dataclass(frozen=True)
class PartialSums:
    """Accesses an array of slots at some `start` in memory. Each slot holds one tile's sums.

    A slot keeps the order of the threads' registers, so that every access is coalesced.
    """

    #: Where this thread's first atom lies in a slot, and the bytes from each atom to its next.
    offset: Val
    stride: int

    @staticmethod
    def of(layout: LaneLayout, thread: Val, threads: int) -> PartialSums:
        """The slots as one `thread` sees them, of the `threads` that hold a tile."""
        atom_bytes = len(layout.registers) * SUM_BYTES
        return PartialSums(thread * atom_bytes, threads * atom_bytes)

    def places(self, start: Pointer, slot: Int, sums: Fragment) -> list[tuple[Pointer, Val]]:
        """Each atom of `sums`, with its address in a slot."""
        first = start + (self.offset + slot * (len(sums.atoms) * self.stride))
        return [(first + number * self.stride, atom) for number, atom in enumerate(sums.atoms)]

    def store(self, start: Pointer, slot: Int, sums: Fragment) -> None:
        for address, atom in self.places(start, slot, sums):
            address.store(atom)

    def add(self, start: Pointer, slot: Int, sums: Fragment) -> Fragment:
        """`sums` plus the sums in a slot."""
        places = self.places(start, slot, sums)
        return sums.with_atoms([atom + address.load(atom.type) for address, atom in places])
