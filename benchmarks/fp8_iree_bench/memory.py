"""Whether memory stays flat over many calls, for each way of calling."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from compiler_plugin.targets import Cpu, find_target
from fp8_iree import api
from fp8_iree.check import examples
from fp8_iree.check.reference import Accumulation, Reference, compare
from fp8_iree.compiler.layers import layer_source
from fp8_iree.errors import DeviceError, Error, from_compiler
from fp8_iree.measure.tables import Row
from fp8_iree.runtime import arrays, cuda_driver, devices, hardware
from fp8_iree.runtime.program import Program
from fp8_iree_bench import peers
from fp8_iree_bench.cases import Case
from fp8_iree_bench.gpu_sections import Section
from fp8_iree_bench.operands import Operands
from fp8_iree_bench.torch_sections import OpCase

_CASE = Case((64, 64, 128), "tensor-precise")


@dataclass(frozen=True)
class ThroughIree:
    on_gpu: bool
    #: Pass device arguments and `out=`. Otherwise each call uploads, allocates and downloads.
    in_place: bool = False

    def compile(self, target: str | None) -> tuple[Program, Reference]:
        source = layer_source(_CASE.layer)
        # Code for this CPU's own level would not be found in a cache that is copied elsewhere.
        program = (
            _CASE.compile(target) if self.on_gpu else api.compile(source, "cpu", cpu="generic")
        )
        return program, Reference(source)

    def measure(self, target: str | None, counts: Sequence[int]) -> Row:
        program, reference = self.compile(target)
        device = devices.get_device(None if self.on_gpu else "cpu")
        inputs = examples.arguments(program.signature(), 0)
        call = partial(program, *inputs)
        if self.in_place:
            (type,) = program.signature().results
            out = arrays.to_device(np.full(_CASE.shape[:2], np.nan, type.dtype), device.name)
            call = partial(program, *(arrays.to_device(x, device.name) for x in inputs), out=out)
        row, result = _after_calls(call, device, counts)
        (expected,) = reference("main", inputs, Accumulation.of(program.target))
        if not (comparison := compare(result, expected)).passed:
            raise Error(f"the last of {counts[-1]} results {comparison.summary}")
        return {"device": device.name, "call": "out=" if self.in_place else "numpy"} | row


@dataclass(frozen=True)
class ThroughTorch:
    def compile(self, target: str | None) -> None:
        OpCase(_CASE).compile(target)

    def measure(self, target: str | None, counts: Sequence[int]) -> Row:
        label = {"device": devices.default_name(), "call": "PyTorch op"}
        try:
            operands = Operands(_CASE)
        except DeviceError as error:
            print(f"the PyTorch op is left out: {error}", file=sys.stderr)
            return label
        from fp8_iree.torch import scaled_mm

        call = partial(scaled_mm, *peers.scaled_mm_arguments(operands))
        row, result = _after_calls(call, devices.get_device(), counts)
        operands.check(result, "fp8_iree")
        return label | row


@dataclass(frozen=True)
class Memory(Section):
    """MiB in use after so many calls: by the process on the host, and by anyone on the GPU."""

    counts: Sequence[int] = 1000, 10_000
    needs_torch_on_gpu = False

    def trials(self) -> Sequence[tuple[ThroughIree | ThroughTorch]]:
        ways: list[ThroughIree | ThroughTorch] = [ThroughIree(on_gpu=False)]
        with from_compiler():
            is_cpu = self.target and isinstance(find_target(self.target), Cpu)
        if not is_cpu and (self.target or devices.default_name() != "cpu"):
            ways += [ThroughIree(on_gpu=True), ThroughIree(on_gpu=True, in_place=True)]
            if find_spec("torch"):
                ways.append(ThroughTorch())
        return [(way,) for way in ways]

    def measure(self, *cases: ThroughIree | ThroughTorch) -> Row:
        """Measure in a new process, since a leak could grow unseen into what this one has freed."""
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(cases[0].measure, self.target, self.counts).result()


def _after_calls(
    call: Callable[[], Any], device: devices.Device, counts: Sequence[int]
) -> tuple[Row, Any]:
    """The memory in use after each count of calls, and the last call's result."""
    on_host, on_gpu = {}, {}
    for done in range(1, counts[-1] + 1):
        result = call()
        if done in counts:
            if device.gpu:
                on_gpu[f"gpu_mib_{done}"] = _gpu_bytes(device) / 2**20
            on_host[f"host_mib_{done}"] = _resident_bytes() / 2**20
    return on_host | on_gpu, result


def _resident_bytes() -> int:
    """The process's resident memory now. The peak would hide any growth that stays under it."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _gpu_bytes(device: devices.Device) -> int:
    """The card's used memory, by the driver's count, which includes every allocator's pools."""
    device.wait_for_other_libraries()
    doing = f"asking for the free memory of {device.name}"
    with device.selected():
        if hip := device.name.startswith("hip") and hardware.hip_runtime():
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            if status := hip.hipMemGetInfo(ctypes.byref(free), ctypes.byref(total)):
                raise DeviceError(f"{doing} failed with status {status}")
            return total.value - free.value
        returned = cuda_driver.api().cuMemGetInfo()
        return int(cuda_driver.checked(doing, returned) - returned[1])
