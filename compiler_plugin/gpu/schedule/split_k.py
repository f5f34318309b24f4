"""Split-K: several workgroups each sum a range of one tile's K, and the ranges are then added.

They are always added in the same order, so the result has the same bits on every run.
"""

from __future__ import annotations

from dataclasses import dataclass

from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val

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
    """An array of slots in memory, each of which holds one tile's sums.

    A slot keeps the order of the threads' registers, so that every access is coalesced.
    """

    start: Pointer
    #: This thread's number among the `threads` that hold the tile.
    thread: Val
    threads: int

    def places(self, slot: Int, sums: Fragment) -> list[tuple[Pointer, Val]]:
        """Each atom of `sums`, with its address in a slot."""
        atom_bytes = len(sums.layout.registers) * SUM_BYTES
        stride = self.threads * atom_bytes
        first = self.start + (self.thread * atom_bytes + slot * (len(sums.atoms) * stride))
        return [(first + number * stride, atom) for number, atom in enumerate(sums.atoms)]

    def store(self, slot: Int, sums: Fragment) -> None:
        for address, atom in self.places(slot, sums):
            address.store(atom)

    def add(self, slot: Int, sums: Fragment) -> Fragment:
        """`sums` plus the sums in a slot."""
        places = self.places(slot, sums)
        return sums.with_atoms([atom + address.load(atom.type) for address, atom in places])
