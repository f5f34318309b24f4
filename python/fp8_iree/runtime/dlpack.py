"""Reads and relabels DLPack capsules. IREE's importer refuses FP8, so it is handed the bytes."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from fp8_iree.errors import ArgumentError
from fp8_iree.runtime.dtypes import NUMPY_TYPES

CPU, CUDA, ROCM = 1, 2, 10
DRIVERS = {CUDA: "cuda", ROCM: "hip"}

_UNSIGNED = 1
_PREFIXES = {0: "i", _UNSIGNED: "ui", 2: "f", 4: "bf"}
_NAMED = {
    6: "i1",
    9: "f8E4M3B11FNUZ",
    10: "f8E4M3FN",
    11: "f8E4M3FNUZ",
    12: "f8E5M2",
    13: "f8E5M2FNUZ",
    14: "f8E8M0FNU",
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@contextmanager
def _exporting() -> Iterator[None]:
    try:
        yield
    except (BufferError, RuntimeError, ValueError) as error:
        raise ArgumentError(f"the tensor cannot be read through DLPack: {error}") from None


def gpu_of(array: Any) -> str | None:
    """The name of the GPU that holds an array, if one does."""
    if not hasattr(array, "__dlpack_device__") or isinstance(array, np.ndarray):
        return None
    with _exporting():
        kind, index = array.__dlpack_device__()
    return f"{DRIVERS[kind]}:{index}" if kind in DRIVERS else None


@dataclass(frozen=True)
class Capsule:
    """A DLPack capsule, whose `DLTensor` can be read and relabelled in place."""

    handle: Any

    @staticmethod
    def of(tensor: Any) -> "Capsule":
        """Export a tensor.

        PyTorch refuses to export a parameter, so that is detached, and it would export a negated
        view without its sign, so that is an error.
        """
        if hasattr(tensor, "is_neg") and tensor.is_neg():
            raise ArgumentError("DLPack cannot describe a negated view; call resolve_neg() on it")
        with _exporting():
            plain = tensor.detach() if getattr(tensor, "requires_grad", False) else tensor
            return Capsule(plain.__dlpack__())

    @property
    def _tensor(self) -> _Tensor:
        return _Tensor.from_address(_get_pointer(self.handle, b"dltensor"))

    @property
    def address(self) -> int:
        return int((self._tensor.data or 0) + self._tensor.byte_offset)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape[: self._tensor.ndim])

    @property
    def is_contiguous(self) -> bool:
        tensor, step = self._tensor, 1
        for dimension in reversed(range(tensor.ndim if tensor.strides else 0)):
            if tensor.shape[dimension] > 1 and tensor.strides[dimension] != step:
                return 0 in self.shape
            step *= tensor.shape[dimension]
        return True

    @property
    def dtype(self) -> np.dtype[Any]:
        tensor = self._tensor
        name = _NAMED.get(tensor.code) or f"{_PREFIXES.get(tensor.code)}{tensor.bits}"
        if name not in NUMPY_TYPES:
            raise ArgumentError(f"DLPack type {tensor.code} of {tensor.bits} bits is not supported")
        return NUMPY_TYPES[name]

    def label_as_unsigned(self) -> None:
        tensor = self._tensor
        tensor.code, tensor.data, tensor.byte_offset = _UNSIGNED, self.address, 0

    def label_as(self, dtype: np.dtype[Any]) -> None:
        """Label the capsule with a type that IREE's exporter does not know."""
        codes = {NUMPY_TYPES[name]: code for code, name in _NAMED.items()}
        self._tensor.code = codes[dtype]

    @staticmethod
    def needs_label(dtype: np.dtype[Any]) -> bool:
        return any(NUMPY_TYPES[name] == dtype for name in _NAMED.values())

    def __dlpack__(self, **_: object) -> Any:
        return self.handle

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.device_type, self._tensor.device_id
