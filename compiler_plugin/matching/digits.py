"""Tensor indices as mixed-radix digits of loop counters, in which form reshapes change nothing.

An element of a 256x512 tensor is at digits (m) (k). The same tensor expanded to 256x4x128 has it at
(m) (k/128) (k%128), and a block scale is whatever is read at (m) (k/128) alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.tensors import Dim, Indexing


@dataclass(frozen=True, eq=False)
class Loop:
    """One loop of a nest. Its extent is `None` if it is dynamic, and it is compared by identity."""

    extent: int | None
    #: A tensor and the dimension of it that has a dynamic extent, where that is known.
    span: tuple[Any, int] | None = None

    @property
    def digits(self) -> Digits:
        """The digits of the whole counter. A loop of one step has none, and so vanishes."""
        return () if self.extent == 1 else (Digit(self, 1, self.extent),)


@dataclass(frozen=True)
class Digit:
    """The digit `loop // step % extent`. Only a loop's leading digit can have a dynamic extent."""

    loop: Loop
    step: int
    extent: int | None
    #: (i, n) if this is the i-th of n parts that a digit was cut into, at sizes not known until run
    #: time.
    piece: tuple[int, int] | None = None

    @property
    def is_leading(self) -> bool:
        """Whether the digit is plain `loop // step`, over exactly that range."""
        whole = self.loop.extent
        return not self.piece and self.extent == (whole and ceil_div(whole, self.step))


#: The index along one dimension, most significant digit first.
Digits = tuple[Digit, ...]
#: The index of a tensor's element, with the digits of each dimension.
Index = tuple[Digits, ...]


def flatten(index: Iterable[Digits]) -> Digits:
    """The row-major offset of `index`, with neighbouring digits of one loop joined."""
    joined: list[Digit] = []
    for digit in (digit for digits in index for digit in digits):
        joined.append(digit)
        if digit.piece:
            count = digit.piece[1]
            if joined[-count:] == _cut(replace(digit, piece=None), count):
                joined[-count:] = [replace(digit, piece=None)]
        elif len(joined) > 1 and digit.extent is not None:
            high = joined[-2]
            if (
                high.loop is digit.loop
                and not high.piece
                and high.step == digit.step * digit.extent
            ):
                extent = high.extent and high.extent * digit.extent
                joined[-2:] = [Digit(digit.loop, digit.step, extent)]
    return tuple(joined)


def _cut(digit: Digit, count: int) -> list[Digit]:
    return [replace(digit, piece=(number, count)) for number in range(count)]


def _split(digits: Digits, size: int) -> tuple[Digits, Digits] | None:
    """The digits of `offset // size` and of `offset % size`."""
    high, low = list(digits), list[Digit]()
    while size != 1:
        if not high or high[-1].piece or 0 in (size, high[-1].extent):
            return None
        digit = high.pop()
        if digit.extent is not None and size % digit.extent == 0:
            low.insert(0, digit)
            size //= digit.extent
        elif digit.extent is None or digit.extent % size == 0:
            high.append(Digit(digit.loop, digit.step * size, digit.extent and digit.extent // size))
            low.insert(0, Digit(digit.loop, digit.step, size))
            size = 1
        else:
            return None
    return tuple(high), tuple(low)


def regroup(digits: Digits, shape: Sequence[int | None]) -> Index | None:
    """Spread an offset over the dimensions of `shape`, if the digits can be cut to fit."""
    sizes, trailing = list(shape), list[Digits]()
    while sizes and sizes[-1] is not None:
        parts = _split(digits, sizes.pop() or 0)
        if parts is None:
            return None
        digits, low = parts
        trailing.insert(0, low)
    count = sum(size != 1 for size in sizes)
    if count > 1 and (len(digits) != 1 or digits[0].piece or digits[0].extent is not None):
        return None
    leading = iter([(piece,) for piece in _cut(digits[0], count)] if count > 1 else [digits])
    return (*(() if size == 1 else next(leading) for size in sizes), *trailing)


def divide(digits: Digits, block: int, extent: int | None) -> Digits | None:
    """The digits of `offset // block`, as an index into a dimension of size `extent`."""
    if extent == 1:
        return ()
    if len(digits) == 1 and digits[0].is_leading:
        loop, step = digits[0].loop, digits[0].step * block
        if extent is None and loop.extent is not None:
            extent = ceil_div(loop.extent, step)
        return (Digit(loop, step, extent if loop.extent is not None else None),)
    parts = _split(digits, block)
    return parts[0] if parts else None


def remainder(digits: Digits, block: int) -> Digits | None:
    """The digits of `offset % block`."""
    if len(digits) == 1 and digits[0].is_leading and (digits[0].extent or block) >= block > 1:
        return (Digit(digits[0].loop, digits[0].step, block),)
    parts = _split(digits, block)
    return parts[1] if parts else None


@dataclass(frozen=True)
class Axes:
    """The loops that make up each of M, N and K, and any G, most significant first."""

    loops: Mapping[str, tuple[Loop, ...]]
    #: Whether a tensor may be read at the last digit of an axis alone.
    has_periods: bool = False

    def axis_of(self, loop: Loop) -> str | None:
        return next((axis for axis, loops in self.loops.items() if loop in loops), None)

    def indexing(self, index: Index) -> Indexing | None:
        """The indexing of a tensor read at `index`, once reshaped to one dimension an axis."""
        for digits in index:
            mixed = len({self.axis_of(digit.loop) for digit in digits}) > 1
            if mixed and any(digit.extent is None for digit in digits):
                return None
        dims: list[Dim] = []
        rest = flatten(index)
        while rest:
            axis = self.axis_of(rest[0].loop)
            if axis is None or any(axis in (dim.axis, "g") for dim in dims):
                return None
            loops = self.loops[axis]
            run = tuple(digit for digit in rest if digit.loop in loops)
            *whole, last = run
            is_last_digit = rest[0].step == 1 and not (rest[0].is_leading or rest[0].piece)
            if self.has_periods and is_last_digit and not whole and len(loops) == 1:
                dims.append(Dim(axis, period=last.extent))
                rest = rest[1:]
                continue
            unread = [loop.extent for loop in loops[len(run) :]]
            if (
                run != rest[: len(run)]
                or tuple(digit.loop for digit in run) != loops[: len(run)]
                or not all(digit.is_leading for digit in run)
                or any(digit.step != 1 for digit in whole)
                or not all(unread)
                # A short last block would start the next outer step in the middle of a block.
                or (whole and last.step > 1 and (last.loop.extent or 1) % last.step)
            ):
                return None
            dims.append(Dim(axis, last.step * math.prod(filter(None, unread))))
            rest = rest[len(run) :]
        return tuple(dims)
