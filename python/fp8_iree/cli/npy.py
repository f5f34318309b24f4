"""Reads and writes .npy files, which have no names for bf16 and FP8."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from fp8_iree.arrays import Array, to_numpy
from fp8_iree.dtypes import MLIR_NAMES, NUMPY_TYPES
from fp8_iree.errors import ArgumentError

_E5M2 = NUMPY_TYPES["f8E5M2"]
#: What `numpy.save` calls the types of `ml_dtypes`. Only these two have a label to themselves.
_LABELLED = {b"<f1": _E5M2, b"<V2": NUMPY_TYPES["bf16"]}
_OTHER_BYTE_FORMAT = b"<V1"


def read(path: Path, wanted: np.dtype[Any]) -> Array:
    """The file's array. Bits that it gives no type for are taken to be of the wanted one."""
    try:
        header, newline, data = path.read_bytes().partition(b"\n")
        readable = header.replace(b"'<f1'", b"'|V1'")  # numpy cannot load what it saved
        array = to_numpy(np.lib.format.read_array(io.BytesIO(readable + newline + data)))
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError) as error:
        raise ArgumentError(f"{path} is not a whole .npy file of numbers: {error}") from None

    label = found[1] if (found := re.search(rb"'descr': '(...)'", header)) else b""
    if label == _OTHER_BYTE_FORMAT and wanted == _E5M2:
        raise ArgumentError(f"{path} was saved from another format than {wanted}")
    if label in _LABELLED and wanted.kind not in "iu":
        return array.view(_LABELLED[label])
    is_raw = array.dtype.kind == "V" or (array.dtype.kind in "iu" and _has_no_name(wanted))
    return array.view(wanted) if is_raw and array.itemsize == wanted.itemsize else array


def to_bytes(array: Array) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array.view(f"u{array.itemsize}") if _has_no_name(array.dtype) else array)
    return buffer.getvalue()


def _has_no_name(dtype: np.dtype[Any]) -> bool:
    return MLIR_NAMES[dtype].startswith(("f8", "bf"))
