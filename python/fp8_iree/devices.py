"""Opens devices, and moves bytes to and from them."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from iree import runtime

from compiler_plugin import errors
from compiler_plugin.targets import Cpu, Target, find_target
from fp8_iree import hardware
from fp8_iree.errors import DeviceError
from fp8_iree.hardware import LocalGpu

_VENDORS = {"cuda": "NVIDIA", "hip": "AMD"}

#: The devices that were open when this process was forked. IREE's threads stayed in the parent.
_inherited: set["Device"] = set()


@cache
def vm_instance() -> runtime.VmInstance:
    # Devices live as long as the process, which is not a leak to report at exit.
    runtime._binding.disable_leak_checker()
    return runtime.VmInstance()


@contextmanager
def device_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        raise DeviceError(f"{doing} failed: {runtime_message(error)}") from None


def runtime_message(error: Exception) -> str:
    """An IREE status, less the C source position before it and the trace after it."""
    first_line = str(error).partition("\n")[0]
    return re.sub(r"^.*?\b[A-Z_]{7,}; ", "", first_line).partition("; ;")[0].strip("; ")


@dataclass(frozen=True, eq=False)
class Device:
    name: str
    hal: runtime.HalDevice
    gpu: LocalGpu | None

    def enter(self) -> None:
        """Before using the device: CUDA keeps a current context for each thread."""
        if self.gpu and self.gpu.driver == "cuda" and (driver := hardware.cuda_driver()):
            driver.cuCtxSetCurrent(_primary_context(self.gpu.index))

    def check_process(self) -> None:
        """Before running anything, which would otherwise wait for ever."""
        if self in _inherited:
            raise DeviceError(
                f"{self.name} was opened before this process was forked; "
                "start processes with multiprocessing's 'spawn' or 'forkserver'"
            )

    def wait_for_other_libraries(self) -> None:
        """IREE has a stream of its own, which does not wait for theirs."""
        if self.gpu and self.gpu.driver == "cuda" and (driver := hardware.cuda_driver()):
            self.enter()
            driver.cuCtxSynchronize()
        elif self.gpu and self.gpu.driver == "hip" and (hip := hardware.hip_runtime()):
            hip.hipSetDevice(self.gpu.index)
            hip.hipDeviceSynchronize()

    def allocate(self, size: int) -> runtime.HalBuffer:
        self.enter()
        with device_errors(f"allocating {size} bytes on {self.name}"):
            return self.hal.allocator.allocate_buffer(*self._kind(), max(size, 1))

    def upload(self, data: np.ndarray[Any, Any]) -> runtime.HalBuffer:
        """A copy of a contiguous array's bytes."""
        if data.size == 0:
            return self.allocate(0)
        self.enter()
        with device_errors(f"copying {data.nbytes} bytes to {self.name}"):
            raw = data.reshape(-1).view(np.uint8)
            return self.hal.allocator.allocate_buffer_copy(*self._kind(), self.hal, raw)

    def download(self, buffer: runtime.HalBuffer, size: int) -> np.ndarray[Any, Any]:
        """A copy of a buffer's first bytes."""
        if size == 0:
            return np.empty(0, np.uint8)
        self.enter()
        with device_errors(f"copying {size} bytes from {self.name}"):
            view = runtime.HalBufferView(
                buffer, [buffer.byte_length()], runtime.HalElementType.UINT_8
            )
            mapped = runtime.DeviceArray(self.hal, view).to_host()
            return np.array(mapped[:size])

    def _kind(self) -> tuple[int, int]:
        memory, usage = int(runtime.MemoryType.DEVICE_LOCAL), int(runtime.BufferUsage.DEFAULT)
        if self.gpu:
            return memory, usage
        visible, mapping = int(runtime.MemoryType.HOST_VISIBLE), int(runtime.BufferUsage.MAPPING)
        return memory | visible, usage | mapping


@cache
def _primary_context(index: int) -> ctypes.c_void_p:
    context, driver = ctypes.c_void_p(), hardware.cuda_driver()
    assert driver is not None
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), index)
    return context


def target_of(gpu: LocalGpu) -> Target | None:
    try:
        return find_target(gpu.architecture)
    except errors.CompileError:
        return None


def default_name() -> str:
    """The first GPU that there is a target for, or else the CPU."""
    gpus = [gpu for gpu in hardware.local_gpus() if target_of(gpu)]
    return f"{gpus[0].driver}:{gpus[0].index}" if gpus else "cpu"


def is_simulator(name: str | None) -> bool:
    return str(name).lower() == "sim"


def find_gpu(name: str) -> LocalGpu | None:
    """The GPU that a device name such as "cuda" or "hip:1" means; `None` for "cpu" and "sim"."""
    text = str(name).lower()  # it may be a `torch.device`
    if text in ("cpu", "local-task") or is_simulator(name):
        return None
    found = re.fullmatch(r"(cuda|hip)(?::(\d+))?", text)
    if not found:
        raise DeviceError(f"unknown device '{name}'; there are cpu, cuda[:N], hip[:N] and sim")
    gpus = [gpu for gpu in hardware.local_gpus() if gpu.driver == found[1]]
    if not gpus:
        raise DeviceError(
            f"no GPU: this machine has no {_VENDORS[found[1]]} GPU, or no driver for it; "
            "device 'sim' simulates one"
        )
    if int(found[2] or 0) >= len(gpus):
        raise DeviceError(f"there is no device '{name}': this machine has {len(gpus)} of that kind")
    return gpus[int(found[2] or 0)]


def get_device(name: str | None = None) -> Device:
    return _open(find_gpu(name or default_name()))


@cache
def _open(gpu: LocalGpu | None) -> Device:
    name = f"{gpu.driver}:{gpu.index}" if gpu else "cpu"
    vm_instance()
    with device_errors(f"opening {name}"):
        driver = runtime.get_driver(gpu.driver if gpu else Cpu.driver)
        if gpu is None:
            hal = driver.create_default_device()
        else:
            hal = driver.create_device(driver.query_available_devices()[gpu.index])
    device = Device(name, hal, gpu)
    os.register_at_fork(after_in_child=lambda: _inherited.add(device))
    return device
