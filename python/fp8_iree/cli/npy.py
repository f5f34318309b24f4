"""Reads and writes .npy files, which have no names for bf16 and the narrow floats."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from fp8_iree.errors import ArgumentError
from fp8_iree.runtime.arrays import Array, to_numpy
from fp8_iree.runtime.dtypes import MLIR_NAMES, NUMPY_TYPES

#: The `descr` labels that `numpy.save` gives to `ml_dtypes` types. Only these two identify a single
#: type.
_LABELLED = {b"f1": NUMPY_TYPES["f8E5M2"], b"V2": NUMPY_TYPES["bf16"]}
_LABEL = re.compile(rb"'descr': '([<>])([fV]\d)'")
#: The text after a file's data that introduces the element type's name. numpy and IREE's tools do
#: not read that far.
_TRAILER = b"\nelement type: "


def read(path: Path, wanted: np.dtype[Any]) -> Array:
    """Read an array in the type that its file states. Untyped bits get the `wanted` type."""
    try:
        header, newline, data = path.read_bytes().partition(b"\n")
        readable = re.sub(b"'[<>]f1'", b"'|V1'", header)  # numpy cannot load what it saved
        stream = io.BytesIO(readable + newline + data)
        array = to_numpy(np.lib.format.read_array(stream))
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError) as error:
        raise ArgumentError(f"{path} is not a whole .npy file of numbers: {error}") from None

    order, label = found.groups() if (found := _LABEL.search(header)) else (b"", b"")
    stated = _LABELLED.get(label, _type_in_trailer(stream.read()))
    if stated is not None and stated.itemsize == array.itemsize:
        if order == b">":
            array = array.view(f">u{array.itemsize}").astype(f"=u{array.itemsize}")
        return array.view(stated)
    is_bits = array.dtype.kind in "iu" and _has_no_name(wanted)
    is_untyped = array.dtype.kind == "V" and not array.dtype.names
    if not (is_bits or is_untyped) or array.itemsize != wanted.itemsize:
        return array
    if (label and wanted in (*_LABELLED.values(), np.bool_)) or _has_stray_bits(array, wanted):
        raise ArgumentError(f"{path} was saved from another format than {wanted}")
    return array.view(wanted)


def to_bytes(array: Array, state_type: bool = True) -> bytes:
    """Encode an array as a .npy file.

    Without `state_type` there is no trailer, so that another array may follow in the same stream.
    """
    buffer, is_bits = io.BytesIO(), _has_no_name(array.dtype)
    np.save(buffer, array.view(f"u{array.itemsize}") if is_bits else array)
    if is_bits and state_type:
        buffer.write(_TRAILER + MLIR_NAMES[array.dtype].encode())
    return buffer.getvalue()


def _type_in_trailer(rest: bytes) -> np.dtype[Any] | None:
    name = rest.removeprefix(_TRAILER).decode(errors="replace")
    return NUMPY_TYPES.get(name) if rest.startswith(_TRAILER) else None


def _has_stray_bits(array: Array, wanted: np.dtype[Any]) -> bool:
    """Whether bytes that should each hold a four- or six-bit code have higher bits set."""
    if not MLIR_NAMES[wanted].startswith(("f4", "f6E")):
        return False
    return bool((array.view(np.uint8) >> int(MLIR_NAMES[wanted][1])).any())


def _has_no_name(dtype: np.dtype[Any]) -> bool:
    """Whether the .npy format has no name for a type, so that it is saved as its bits."""
    return MLIR_NAMES[dtype].startswith(("f4", "f6E", "f8", "bf"))
