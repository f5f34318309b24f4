"""Reads a .gguf file's header. IREE's reader hides the types, and numbers them as GGML once did."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from compiler_plugin.rounding import round_up
from fp8_iree.runtime.archives.tensors import StoredTensor, read_exactly
from fp8_iree.runtime.dtypes import NUMPY_TYPES

#: The MLIR name of each of GGML's unquantised types, by type number.
_PLAIN = {0: "f32", 1: "f16", 24: "i8", 25: "i16", 26: "i32", 27: "i64", 28: "f64", 30: "bf16"}
#: The name of each of GGML's quantised types and its block's elements and bytes, by type number.
_QUANTISED = {
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    9: ("Q8_1", 32, 40),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    20: ("IQ4_NL", 32, 18),
    23: ("IQ4_XS", 256, 136),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
}
#: The `struct` code of each type of metadata value, by number. The other two are below.
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_DEFAULT_ALIGNMENT = 32


def list_tensors(path: Path, file: BinaryIO) -> Iterator[StoredTensor]:
    if file.read(4) != b"GGUF" or _number(file, "I") not in (2, 3):
        raise ValueError("it is not little-endian GGUF of version 2 or 3")
    tensor_count, value_count = _number(file, "Q"), _number(file, "Q")
    metadata = {_string(file): _value(file, _number(file, "I")) for _ in range(value_count)}
    entries = [_entry(file) for _ in range(tensor_count)]
    start = round_up(file.tell(), metadata.get(b"general.alignment") or _DEFAULT_ALIGNMENT)
    for key, shape, type, offset in entries:
        place, count = (path, key, start + offset), math.prod(shape)
        if type in _PLAIN:
            dtype = NUMPY_TYPES[_PLAIN[type]]
            yield StoredTensor(*place, count * dtype.itemsize, _PLAIN[type].upper(), shape, dtype)
        elif type in _QUANTISED:
            name, elements, size = _QUANTISED[type]
            yield StoredTensor(*place, count // elements * size, name, shape, is_packed=True)
        else:
            yield StoredTensor(*place, 0, f"GGML type {type}", shape)


def _entry(file: BinaryIO) -> tuple[str, tuple[int, ...], int, int]:
    """Read a tensor's key, shape, type and offset. GGUF lists the innermost size first."""
    key = _string(file).decode()
    sizes = [_number(file, "Q") for _ in range(_number(file, "I"))]
    return key, tuple(reversed(sizes)), _number(file, "I"), _number(file, "Q")


def _value(file: BinaryIO, type: int) -> Any:
    if type == _STRING:
        return _string(file)
    if type == _ARRAY:
        element = _number(file, "I")
        return [_value(file, element) for _ in range(_number(file, "Q"))]
    return _number(file, _SCALARS[type])


def _string(file: BinaryIO) -> bytes:
    return read_exactly(file, _number(file, "Q"))


def _number(file: BinaryIO, code: str) -> Any:
    return struct.unpack(f"<{code}", read_exactly(file, struct.calcsize(f"<{code}")))[0]
