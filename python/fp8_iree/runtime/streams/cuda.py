"""Launches on CUDA streams, through NVIDIA's driver."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fp8_iree.errors import DeviceError
from fp8_iree.runtime import cuda_driver
from fp8_iree.runtime.cuda_driver import checked
from fp8_iree.runtime.streams.driver import Driver, Enqueue
from fp8_iree.runtime.streams.plan import Kernel, Launch

#: The flag of a stream that does not wait for the default one.
_NON_BLOCKING = 1


class CudaDriver(Driver):
    def __init__(self, index: int) -> None:
        self._cuda, self._context = cuda_driver.api(), cuda_driver.primary_context(index)
        self._name = f"cuda:{index}"
        self._launching = f"a launch on {self._name}"
        self._setting_up = f"setting up a program's constants on {self._name}"

    def enter(self) -> bool:
        is_foreign: bool = self._cuda.cuCtxGetCurrent()[-1] != self._context
        if is_foreign:
            self._cuda.cuCtxPushCurrent(self._context)
        return is_foreign

    def leave(self, entered: bool) -> None:
        if entered:
            self._cuda.cuCtxPopCurrent()

    def load(self, kernel: Kernel) -> Any:
        cuda, doing = self._cuda, f"loading {kernel.entry} on {self._name}"
        (ptx_version,) = re.findall(r"^\.version (\S+)", kernel.ptx, re.MULTILINE)
        cuda_version = checked(doing, cuda.cuDriverGetVersion())
        if reason := cuda_driver.why_too_old(ptx_version, cuda_version):
            raise DeviceError(f"{doing} failed: {reason}")
        checked(doing, cuda.cuCtxPushCurrent(self._context))
        try:
            module = checked(doing, cuda.cuModuleLoadData(kernel.ptx.encode() + b"\0"))
            function = checked(doing, cuda.cuModuleGetFunction(module, kernel.entry.encode()))
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(doing, cuda.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
        finally:
            cuda.cuCtxPopCurrent()
        return function

    @contextmanager
    def outside_capture(self) -> Iterator[int]:
        cuda, doing = self._cuda, self._setting_up
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with ExitStack() as stack:
            checked(doing, cuda.cuCtxPushCurrent(self._context))
            stack.callback(cuda.cuCtxPopCurrent)
            mode = checked(doing, cuda.cuThreadExchangeStreamCaptureMode(relaxed))
            stack.callback(cuda.cuThreadExchangeStreamCaptureMode, mode)
            stream = checked(doing, cuda.cuStreamCreate(_NON_BLOCKING))
            stack.callback(cuda.cuStreamDestroy, stream)
            yield int(stream)
            checked(doing, cuda.cuStreamSynchronize(stream))

    def allocate(self, size: int) -> int:
        return int(checked(self._setting_up, self._cuda.cuMemAlloc(size)))

    def launcher(self, launch: Launch, function: Any, parameters: int) -> Enqueue:
        cuda, doing, config = self._cuda, self._launching, self._configuration(launch)

        def enqueue(stream: int) -> None:
            config.hStream = stream
            checked(doing, cuda.cuLaunchKernelEx(config, function, parameters, 0))

        return enqueue

    def _configuration(self, launch: Launch) -> Any:
        cuda, kernel, config = self._cuda, launch.kernel, self._cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads
        config.sharedMemBytes = kernel.shared_bytes
        if kernel.overlaps:
            overlap = cuda.CUlaunchAttribute()
            overlap.id = (
                cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        return config

    def fill(self, address: int, value: int, width: int, count: int, stream: int) -> None:
        fill = getattr(self._cuda, f"cuMemsetD{8 * width}Async")
        checked(self._launching, fill(address, value, count, stream))

    def write(self, address: int, data: bytes, stream: int) -> None:
        checked(self._launching, self._cuda.cuMemcpyHtoDAsync(address, data, len(data), stream))

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        checked(self._launching, self._cuda.cuMemcpyDtoDAsync(to, source, size, stream))
