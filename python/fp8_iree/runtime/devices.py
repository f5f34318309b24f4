"""Opens devices, and moves bytes to and from them."""

import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from iree import runtime

from compiler_plugin.targets import Cpu
from fp8_iree.errors import DeviceError, SlowPathWarning
from fp8_iree.runtime import compatibility, hardware
from fp8_iree.runtime.hardware import LocalGpu

_VENDORS = {"cuda": "NVIDIA", "hip": "AMD"}

#: The devices that were open when this process was forked. IREE's threads stayed in the parent.
_inherited: set["Device"] = set()
#: Held while opening a device. With `cache` alone, threads that start together would each open a
#: device of their own.
_opening = threading.RLock()


def vm_instance() -> runtime.VmInstance:
    with _opening:
        return _vm_instance()


@cache
def _vm_instance() -> runtime.VmInstance:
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
    """The message of an IREE status, without the C source position and the trace around it."""
    first_line = str(error).partition("\n")[0]
    return re.sub(r"^.*?\b[A-Z_]{7,}; ", "", first_line).partition("; ;")[0].strip("; ")


@dataclass(frozen=True, eq=False)
class Device:
    """An open IREE device. `gpu` is `None` for the CPU."""

    name: str
    hal: runtime.HalDevice
    gpu: LocalGpu | None

    def selected(self) -> AbstractContextManager[None]:
        """Make this the current device for a while. IREE needs that, even to free memory."""
        return hardware.selected(self.gpu) if self.gpu else nullcontext()

    def check_process(self) -> None:
        """Raise if the device was opened before a fork, since a call on it would hang."""
        if self in _inherited:
            raise DeviceError(
                f"{self.name} was opened before this process was forked; "
                "start processes with multiprocessing's 'spawn' or 'forkserver'"
            )

    def wait_for_other_libraries(self) -> None:
        """Wait for other libraries' GPU work, since IREE's stream does not wait for theirs."""
        if self.gpu:
            hardware.synchronize(self.gpu)

    def allocate(self, size: int) -> runtime.HalBuffer:
        with self.selected(), device_errors(f"allocating {size} bytes on {self.name}"):
            return self.hal.allocator.allocate_buffer(*self._kind(), max(size, 1))

    def upload(self, data: np.ndarray[Any, Any]) -> runtime.HalBuffer:
        """Copy a contiguous array's bytes to a new buffer on this device."""
        if data.size == 0:
            return self.allocate(0)
        with self.selected(), device_errors(f"copying {data.nbytes} bytes to {self.name}"):
            raw = data.reshape(-1).view(np.uint8)
            return self.hal.allocator.allocate_buffer_copy(*self._kind(), self.hal, raw)

    def download(self, buffer: runtime.HalBuffer, size: int) -> np.ndarray[Any, Any]:
        """Copy a buffer's first `size` bytes to the host."""
        if size == 0:
            return np.empty(0, np.uint8)
        with self.selected(), device_errors(f"copying {size} bytes from {self.name}"):
            view = runtime.HalBufferView(
                buffer, [buffer.byte_length()], runtime.HalElementType.UINT_8
            )
            mapped = runtime.DeviceArray(self.hal, view).to_host()
            return np.array(mapped[:size])

    def copy(self, source: runtime.HalBuffer) -> runtime.HalBuffer:
        """Copy a buffer to a new one on this device."""
        size = source.byte_length()
        target = self.allocate(size)
        with self.selected(), device_errors(f"copying {size} bytes on {self.name}"):
            semaphore = self.hal.create_semaphore(0)
            start, done = (runtime.HalFence.create_at(semaphore, step) for step in (0, 1))
            self.hal.queue_copy(source, target, wait_semaphores=start, signal_semaphores=done)
            done.wait()
        return target

    def _kind(self) -> tuple[int, int]:
        memory, usage = int(runtime.MemoryType.DEVICE_LOCAL), int(runtime.BufferUsage.DEFAULT)
        if self.gpu:
            return memory, usage
        visible, mapping = int(runtime.MemoryType.HOST_VISIBLE), int(runtime.BufferUsage.MAPPING)
        return memory | visible, usage | mapping


def default_name() -> str:
    """The name of the default device: the first GPU that runs a target's code, or else the CPU."""
    gpus = hardware.local_gpus()
    if usable := next(filter(compatibility.target_of, gpus), None):
        return usable.device
    if gpus:
        message = f"{compatibility.why_no_own_target(gpus[0])}, so the CPU is used"
        warnings.warn(message, SlowPathWarning, stacklevel=2)
    return "cpu"


def is_simulator(name: str | None) -> bool:
    return str(name).lower() == "sim"


def parse_name(name: str) -> tuple[str, int] | None:
    """The driver and index in a name such as "cuda" or "hip:1"; `None` for "cpu" and "sim"."""
    text = str(name).lower()  # it may be a `torch.device`
    if text in ("cpu", "local-task") or is_simulator(name):
        return None
    found = re.fullmatch(r"(cuda|hip)(?::(\d+))?", text)
    if not found:
        raise DeviceError(f"unknown device '{name}'; there are cpu, cuda[:N], hip[:N] and sim")
    return found[1], int(found[2] or 0)


def find_gpu(name: str) -> LocalGpu | None:
    """The GPU that a device name means; `None` for "cpu" and "sim"."""
    if (parsed := parse_name(name)) is None:
        return None
    driver, index = parsed
    gpus = [gpu for gpu in hardware.local_gpus() if gpu.driver == driver]
    if not gpus:
        raise DeviceError(
            f"no GPU: this machine has no {_VENDORS[driver]} GPU, or no driver for it; "
            "device 'sim' simulates one"
        )
    if index >= len(gpus):
        raise DeviceError(f"there is no device '{name}': this machine has {len(gpus)} of that kind")
    return gpus[index]


def get_device(name: str | None = None) -> Device:
    gpu = find_gpu(name or default_name())
    with _opening:
        return _open(gpu)


@cache
def _open(gpu: LocalGpu | None) -> Device:
    name = gpu.device if gpu else "cpu"
    vm_instance()
    with device_errors(f"opening {name}"):
        if gpu is None:
            hal = runtime.get_driver(Cpu.driver).create_default_device()
        else:
            with hardware.selected(gpu):
                driver = _iree_driver(gpu.driver)
                hal = driver.create_device(driver.query_available_devices()[gpu.index])
    device = Device(name, hal, gpu)
    os.register_at_fork(after_in_child=lambda: _inherited.add(device))
    return device


def _iree_driver(name: str) -> runtime.HalDriver:
    """Open an IREE driver, and point it at the HIP library that we found.

    Left alone, IREE looks only for the unversioned one, which many installs lack.
    """
    hip = hardware.hip_runtime() if name == "hip" else None
    if hip is None or os.environ.get(hardware.HIP_PATH_VARIABLE):
        return runtime.get_driver(name)
    os.environ[hardware.HIP_PATH_VARIABLE] = f"file:{hip._name}"
    try:
        return runtime.get_driver(name)
    finally:
        os.environ.pop(hardware.HIP_PATH_VARIABLE, None)
