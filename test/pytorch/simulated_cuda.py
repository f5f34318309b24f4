"""Stands in for the CUDA driver."""

import re
from functools import partialmethod

from cuda.bindings import driver
from simulated_gpu import SIDE_STREAM, SimulatedGpu

from fp8_iree.runtime import cuda_driver


def _succeeding(method, *fixed):
    """A method as the bindings have it, which give a status and then the value."""
    return partialmethod(lambda self, *arguments: (0, method(self, *arguments)), *fixed)


class SimulatedCuda(SimulatedGpu):
    CUfunction_attribute = driver.CUfunction_attribute
    CUstreamCaptureMode = driver.CUstreamCaptureMode
    CUlaunchConfig, CUlaunchAttribute = driver.CUlaunchConfig, driver.CUlaunchAttribute
    CUlaunchAttributeID = driver.CUlaunchAttributeID

    def __init__(self, target, monkeypatch):
        super().__init__(target, monkeypatch)
        monkeypatch.setattr(cuda_driver, "api", lambda: self)
        monkeypatch.setattr(cuda_driver, "primary_context", lambda _: None)

    cuCtxPushCurrent = cuCtxPopCurrent = cuCtxGetCurrent = _succeeding(lambda *_: None)
    cuFuncSetAttribute = cuStreamDestroy = cuCtxPushCurrent
    cuDriverGetVersion = _succeeding(lambda _: 12090)
    cuStreamCreate = _succeeding(lambda *_: SIDE_STREAM)
    cuStreamSynchronize = _succeeding(SimulatedGpu._synchronize)
    cuThreadExchangeStreamCaptureMode = _succeeding(SimulatedGpu._exchange_mode)
    cuMemAlloc = _succeeding(SimulatedGpu._allocate)
    cuMemcpyHtoDAsync = _succeeding(SimulatedGpu._write)
    cuMemcpyDtoDAsync = _succeeding(SimulatedGpu._copy)
    cuMemsetD8Async = _succeeding(SimulatedGpu._fill, 1)
    cuMemsetD16Async = _succeeding(SimulatedGpu._fill, 2)
    cuMemsetD32Async = _succeeding(SimulatedGpu._fill, 4)

    def cuModuleLoadData(self, ptx):
        return 0, ptx.decode().removesuffix("\0")

    def cuModuleGetFunction(self, ptx, name):
        (parameters,) = re.findall(rf"\.entry {name.decode()}\(([^)]*)\)", ptx)
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[bu](\d+)", parameters)]
        return 0, (self._load(ptx), sizes)

    def cuLaunchKernelEx(self, config, function, parameters, _):
        kernel, sizes = function
        assert config.sharedMemBytes == len(kernel._shared)
        assert config.numAttrs == kernel.overlaps
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        block = config.blockDimX, config.blockDimY, config.blockDimZ
        return 0, self._launch(kernel, sizes, grid, block, int(config.hStream), parameters)
