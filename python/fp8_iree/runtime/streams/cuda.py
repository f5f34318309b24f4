"""Enqueues a schedule's commands with the CUDA driver. Nothing here waits for the GPU."""

import ctypes
import re
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from fp8_iree.errors import DeviceError
from fp8_iree.runtime import cuda_driver
from fp8_iree.runtime.cuda_driver import checked
from fp8_iree.runtime.streams.plan import Command, Copy, Fill, Kernel, Schedule

#: A function that enqueues one command on a stream, and gives the driver's status.
_Enqueue = Callable[[int], tuple[Any, ...]]


@cache
def load(kernel: Kernel, device: int) -> Any:
    """Have the driver assemble and load a kernel.

    It is never unloaded, since a CUDA graph may refer to it.
    """
    cuda, doing = cuda_driver.api(), f"loading {kernel.entry} on cuda:{device}"
    (ptx_version,) = re.findall(r"^\.version (\S+)", kernel.ptx, re.MULTILINE)
    cuda_version = checked(doing, cuda.cuDriverGetVersion())
    if reason := cuda_driver.why_too_old(ptx_version, cuda_version):
        raise DeviceError(f"{doing} failed: {reason}")
    checked(doing, cuda.cuCtxPushCurrent(cuda_driver.primary_context(device)))
    try:
        module = checked(doing, cuda.cuModuleLoadData(kernel.ptx.encode() + b"\0"))
        function = checked(doing, cuda.cuModuleGetFunction(module, kernel.entry.encode()))
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(doing, cuda.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
    finally:
        cuda.cuCtxPopCurrent()
    return function


class Launcher:
    """A schedule with its kernels' arguments laid out, so that a call only writes in addresses."""

    def __init__(self, schedule: Schedule, device: int) -> None:
        self._device, self._context, self._cuda = (
            device,
            cuda_driver.primary_context(device),
            cuda_driver.api(),
        )
        self._places = sorted({place for command in schedule.commands for place in command.places})
        self._addresses = (ctypes.c_uint64 * len(self._places))()
        self._write = partial(struct.Struct(f"{len(self._places)}Q").pack_into, self._addresses, 0)
        #: The argument tables, kept alive here because the driver is given pointers to them.
        self._tables: list[object] = []
        self._commands = list(map(self._prepare, schedule.commands))
        # The driver reads `_addresses` after it has released the interpreter's lock.
        self._lock = threading.Lock()

    def __call__(self, buffers: Sequence[int], stream: int) -> None:
        """Enqueue the schedule. `buffers` has the addresses of arguments, results and scratch."""
        with self._lock:
            self._write(*[buffers[buffer] + offset for buffer, offset in self._places])
            # The thread's current device may be another, or it may have none yet.
            self._cuda.cuCtxPushCurrent(self._context)
            try:
                for enqueue in self._commands:
                    if status := enqueue(stream)[0]:
                        raise DeviceError(f"a launch on cuda:{self._device} failed: {status.name}")
            finally:
                self._cuda.cuCtxPopCurrent()

    def _prepare(self, command: Command) -> _Enqueue:
        cuda, addresses = self._cuda, self._addresses
        slots = list(map(self._places.index, command.places))
        if isinstance(command, Fill):
            fill = getattr(cuda, f"cuMemsetD{8 * command.width}Async")
            count = command.size // command.width
            return lambda stream: fill(addresses[slots[0]], command.value, count, stream)
        if isinstance(command, Copy):
            to, source = slots
            copy = cuda.cuMemcpyDtoDAsync
            return lambda stream: copy(addresses[to], addresses[source], command.size, stream)

        words = (ctypes.c_uint32 * len(command.words))(*command.words)
        pointers = [ctypes.addressof(addresses) + 8 * slot for slot in slots]
        pointers += [ctypes.addressof(words) + 4 * number for number in range(len(words))]
        table = (ctypes.c_void_p * len(pointers))(*pointers)
        self._tables += words, table
        kernel, parameters = command.kernel, ctypes.addressof(table)
        shape = *command.grid, *kernel.threads, kernel.shared_bytes
        launch = partial(cuda.cuLaunchKernel, load(kernel, self._device), *shape)
        return lambda stream: launch(stream, parameters, 0)
