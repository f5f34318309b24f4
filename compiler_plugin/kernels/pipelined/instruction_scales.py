"""Brings the block scales that the matrix instruction applies into shared memory, as stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product

from compiler_plugin.ir.control import branch, when
from compiler_plugin.ir.values import Int, Val, as_val, minimum
from compiler_plugin.kernels.pipelined.workgroup import Workgroup

#: The pieces of each word that a thread has on its way.
Held = tuple[tuple[Val, ...], ...]


@dataclass(frozen=True)
class _Word:
    """One of a thread's words of a stage: the `number`-th of a row of one operand's scales."""

    axis: str
    #: The index of its operand among those that share the axis.
    part: int
    row: Val
    number: Val
    #: Whether this thread has the word at all, when there are fewer words than threads can take.
    present: Val | None


@dataclass(frozen=True)
class ScaleLoader:
    """Loads the scales in step with the operands' loader, whose barriers serve it too.

    Past an edge it reads the nearest scale again. That multiplies zeros or is never stored, and is
    a NaN only if the row's result is one anyway.
    """

    workgroup: Workgroup

    def start(self) -> Held:
        self._write(0, self._read(0))
        return self._read(1)

    def release(self, step: Val, held: Held) -> Held:
        self._write(step + 1, held)
        return self._read(step + 2)

    def _words(self) -> Iterator[_Word]:
        thread, threads = self.workgroup.thread, self.workgroup.plan.threads
        for axis, words in self.workgroup.plan.scale_words.items():
            for part, first in product(range(words.parts), range(0, words.count, threads)):
                place = (thread + first) % words.rows, (thread + first) // words.rows
                left = words.count - first
                yield _Word(axis, part, *place, thread < left if left < threads else None)

    def _read(self, step: Int) -> Held:
        cuts, k = self.workgroup.plan.scale_words, self.workgroup.arguments.sizes["k"]

        def read() -> Held:
            return tuple(self._pieces(word, step) for word in self._words())

        def nothing() -> Held:
            return tuple((as_val(0),) * cuts[word.axis].pieces for word in self._words())

        return branch(k > 0, read, nothing) if cuts and isinstance(k, Val) else read()

    def _pieces(self, word: _Word, step: Int) -> tuple[Val, ...]:
        workgroup, axis = self.workgroup, word.axis
        words, tensor = (
            workgroup.plan.scale_words[axis],
            workgroup.arguments.sources(axis)[word.part].scale,
        )
        assert tensor is not None
        row = minimum(word.row + workgroup.corner[axis], tensor.sizes[axis] - 1)
        span = words.piece_bytes * words.block
        first = word.number * (4 * words.block) + workgroup.first_k(step)
        last = (tensor.sizes["k"] - 1) // span * span
        places = ({axis: row, "k": minimum(first + i * span, last)} for i in range(words.pieces))
        type = f"i{8 * words.piece_bytes}"
        return tuple(tensor.at(place).load(type, invariant=True).to("i32") for place in places)

    def _write(self, step: Int, held: Held) -> None:
        tiles = self.workgroup.scale_stage(step)
        for word, pieces in zip(self._words(), held, strict=True):
            words = self.workgroup.plan.scale_words[word.axis]
            shifted = (piece << 8 * words.piece_bytes * i for i, piece in enumerate(pieces))
            place = tiles[word.axis].at(word.row + word.part * words.rows, word.number)
            with when(word.present):
                place.store(reduce(Val.__or__, shifted))
