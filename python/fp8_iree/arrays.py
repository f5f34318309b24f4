"""Arrays that stay on a device between calls."""

import math
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
from iree import runtime
from numpy.typing import DTypeLike

from fp8_iree import dlpack
from fp8_iree.devices import Device, device_errors, get_device
from fp8_iree.dtypes import HAL_TYPES
from fp8_iree.errors import ArgumentError

Array = np.ndarray[Any, Any]

#: Kernels use 16-byte accesses.
_ALIGNMENT = 16


class DeviceArray:
    """A dense row-major array in a device's memory. `to_device` and `empty` make them."""

    def __init__(
        self,
        device: Device,
        buffer: runtime.HalBuffer,
        shape: Sequence[int],
        dtype: np.dtype[Any],
        address: int | None = None,
    ) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.nbytes = math.prod(self.shape) * dtype.itemsize
        self._device = device
        #: All that a call checks.
        self._kind = self.shape, dtype, device
        self._buffer = buffer
        self._view = runtime.HalBufferView(buffer, self.shape, HAL_TYPES[dtype])
        #: Known for memory that another library owns.
        self._address = address

    @property
    def device(self) -> str:
        return self._device.name

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        """The same memory as another type of the same width."""
        dtype = _supported(dtype)
        if dtype.itemsize != self.dtype.itemsize:
            raise ArgumentError(f"cannot view {self.dtype} as {dtype}, which has another width")
        return DeviceArray(self._device, self._buffer, self.shape, dtype, self._address)

    def to_host(self) -> Array:
        """A copy as a numpy array."""
        return self._device.download(self._buffer, self.nbytes).view(self.dtype).reshape(self.shape)

    def overlaps(self, other: "DeviceArray") -> bool:
        if self._address is None or other._address is None:
            return self._buffer is other._buffer
        return (
            self._address < other._address + other.nbytes
            and other._address < self._address + self.nbytes
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.to_host(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = self._device.gpu
        kinds = {driver: kind for kind, driver in dlpack.DRIVERS.items()}
        return (kinds[gpu.driver], gpu.index) if gpu else (dlpack.CPU, 0)

    def __dlpack__(self, **_: object) -> Any:
        """Share the memory. IREE cannot export results that it allocated itself on a GPU."""
        relabel = dlpack.Capsule.needs_label(self.dtype)
        view = self.view(np.uint8)._view if relabel else self._view
        with device_errors("exporting an array (results are shareable when passed as out=)"):
            handle = self._device.hal.create_dlpack_capsule(view, *self.__dlpack_device__())
        if relabel:
            dlpack.Capsule(handle).label_as(self.dtype)
        return handle

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device='{self.device}')"


def empty(shape: int | Sequence[int], dtype: DTypeLike, device: str | None = None) -> DeviceArray:
    """Uninitialised storage, for a program's `out`. The device defaults to the local GPU."""
    opened, dtype = get_device(device), _supported(dtype)
    sizes = np.atleast_1d(np.asarray(shape, object)).tolist()
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise ArgumentError(f"a shape must be whole numbers, not {shape}")
    sizes = list(map(int, sizes))
    return DeviceArray(opened, opened.allocate(math.prod(sizes) * dtype.itemsize), sizes, dtype)


def _supported(dtype: DTypeLike) -> np.dtype[Any]:
    with suppress(TypeError):
        if np.dtype(dtype) in HAL_TYPES:
            return np.dtype(dtype)
    raise ArgumentError(f"arrays of {dtype} are not supported")


def to_device(array: Any, device: str | None = None) -> DeviceArray:
    """Copy a host array to a device, or wrap another library's GPU tensor with no copy.

    Wrapping waits for the GPU's pending work. If that library writes to the tensor again, it must
    synchronise before the next call that reads it.
    """
    if isinstance(array, DeviceArray):
        wrapped = array
    elif is_on_gpu(array):
        wrapped = _wrap(array)
    else:
        host = to_numpy(array)
        opened, dtype = get_device(device), _supported(host.dtype)
        return DeviceArray(opened, opened.upload(np.ascontiguousarray(host)), host.shape, dtype)
    if device is not None and get_device(device) is not wrapped._device:
        raise ArgumentError(f"the array is on {wrapped.device}, not on {get_device(device).name}")
    return wrapped


def is_on_gpu(array: Any) -> bool:
    return dlpack.gpu_of(array) is not None


def to_numpy(array: Any) -> Array:
    """A host array in native byte order, also of the bf16 and FP8 that numpy cannot import."""
    if not isinstance(array, np.ndarray | DeviceArray) and hasattr(array, "__dlpack__"):
        capsule = dlpack.Capsule.of(array)
        dtype = capsule.dtype
        capsule.label_as_unsigned()
        return _writable(np.from_dlpack(capsule)).view(dtype)
    try:
        host = np.asarray(array)
    except ValueError as error:
        raise ArgumentError(f"the {type(array).__name__} is not an array: {error}") from None
    return host if host.dtype.isnative else host.astype(host.dtype.newbyteorder("="))


def _writable(array: Array) -> Array:
    """numpy takes an unversioned DLPack capsule to be read-only, which would rule out an `out`."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def _wrap(tensor: Any) -> DeviceArray:
    device, capsule = get_device(dlpack.gpu_of(tensor)), dlpack.Capsule.of(tensor)
    shape, dtype, address = capsule.shape, capsule.dtype, capsule.address
    if not capsule.is_contiguous:
        raise ArgumentError("a GPU tensor must be contiguous and row-major")
    if address % _ALIGNMENT:
        raise ArgumentError(f"a GPU tensor must start at a multiple of {_ALIGNMENT} bytes")
    if 0 in shape:
        return empty(shape, dtype, device.name)
    device.wait_for_other_libraries()
    capsule.label_as_unsigned()
    with device_errors("importing a tensor"):
        buffer = device.hal.from_dlpack_capsule(capsule.handle).get_buffer()
    return DeviceArray(device, buffer, shape, dtype, address)
