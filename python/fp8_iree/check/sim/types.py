"""LLVM's types, and the arrays that hold their values.

A value is a 2-D array: a row for each thread, or one row for all, and a column for each element.
Integers are unsigned, and ops that care for the sign take a view.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from fp8_iree.check.sim.errors import Fault

Array = np.ndarray[Any, Any]
#: The path to a member of nested structs and arrays.
Position = tuple[int, ...]

_SCALARS: dict[str, Any] = {
    "i1": np.bool_,
    "i8": np.uint8,
    "i16": np.uint16,
    "i32": np.uint32,
    "i64": np.uint64,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
}


@dataclass(frozen=True)
class Type:
    """A scalar, a vector or a pointer."""

    dtype: np.dtype[Any]
    count: int = 1
    #: A pointer's address space.
    space: int | None = None

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.count


@cache
def parse(text: str) -> Type:
    if text in _SCALARS:
        return Type(np.dtype(_SCALARS[text]))
    if found := re.fullmatch(r"vector<(\d*[02468])xi4>", text):  # only ever cast to and from
        return Type(np.dtype(np.uint8), int(found[1]) // 2)
    if found := re.fullmatch(r"vector<(\d+)x(\w+)>", text):
        return Type(parse(found[2]).dtype, int(found[1]))
    if found := re.fullmatch(r"(?:!llvm\.)?ptr(?:<(\d+)>)?", text):
        return Type(np.dtype(np.int64), space=int(found[1] or 0))
    raise Fault(f"the type {text} is unknown to the simulator")


def array_of(text: str) -> tuple[int, str] | None:
    """The length and the element type of an array type."""
    found = re.fullmatch(r"(?:!llvm\.)?array<(\d+) x (.*)>", text)
    return (int(found[1]), found[2]) if found else None


def size_of(text: str) -> int:
    array = array_of(text)
    return array[0] * size_of(array[1]) if array else parse(text).size


@cache
def leaves(text: str) -> dict[Position, Type]:
    """The members of a type, however deeply they are nested."""
    if array := array_of(text):
        members = [array[1]] * array[0]
    elif found := re.fullmatch(r"(?:!llvm\.)?struct<\((.*)\)>", text):
        members = []
        for piece in found[1].split(", "):
            if members and members[-1].count("<") > members[-1].count(">"):
                members[-1] += f", {piece}"
            else:
                members.append(piece)
    else:
        return {(): parse(text)}
    return {
        (index, *position): type
        for index, member in enumerate(members)
        for position, type in leaves(member).items()
    }


def signed(value: Array) -> Array:
    return -value.view(np.int8) if value.dtype == np.bool_ else value.view(f"i{value.itemsize}")


def reinterpret(value: Array, dtype: Any) -> Array:
    view: Array = np.ascontiguousarray(value).view(dtype)
    return view


def windows(memory: Array, size: int) -> Array:
    """A view whose i-th item is the `size` bytes from byte i on, to gather whole accesses."""
    return np.ndarray((max(len(memory) - size + 1, 0),), f"V{size}", memory, strides=(1,))
