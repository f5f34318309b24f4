"""Asks the machine what it has, without starting a device."""

import ctypes
import os
import platform
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_SM_COUNT, _MAJOR, _MINOR = 16, 75, 76  # CUdevice_attribute
_HIP_CU_COUNT = 63  # hipDeviceAttribute_t
#: More than `hipDeviceProp_t` has taken in any release.
_HIP_PROPERTIES_BYTES = 8192

#: What each x86-64 level adds to the one before, under Linux's names.
X86_LEVELS = {
    "x86-64-v2": {"cx16", "lahf_lm", "popcnt", "sse4_1", "sse4_2", "ssse3"},
    "x86-64-v3": {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"},
    "x86-64-v4": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
}


@dataclass(frozen=True)
class LocalGpu:
    driver: str
    index: int
    name: str
    #: Such as "sm_90" or "gfx942".
    architecture: str
    processors: int


@cache
def cuda_driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if platform.system() == "Windows" else "libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


@cache
def hip_runtime() -> ctypes.CDLL | None:
    installed = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", "libamdhip64.so")
    for name in ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", str(installed)):
        try:
            runtime = ctypes.CDLL(name)
        except OSError:
            continue
        return runtime if runtime.hipInit(0) == 0 else None
    return None


@cache
def local_gpus() -> tuple[LocalGpu, ...]:
    return _nvidia_gpus() + _amd_gpus()


def _nvidia_gpus() -> tuple[LocalGpu, ...]:
    driver, count = cuda_driver(), ctypes.c_int(0)
    if driver is None:
        return ()
    driver.cuDeviceGetCount(ctypes.byref(count))

    def describe(index: int) -> LocalGpu:
        def attribute(number: int) -> int:
            value = ctypes.c_int(0)
            driver.cuDeviceGetAttribute(ctypes.byref(value), number, index)
            return value.value

        name = ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), index)
        architecture = f"sm_{attribute(_MAJOR)}{attribute(_MINOR)}"
        return LocalGpu("cuda", index, name.value.decode(), architecture, attribute(_SM_COUNT))

    return tuple(map(describe, range(count.value)))


def _amd_gpus() -> tuple[LocalGpu, ...]:
    runtime, count = hip_runtime(), ctypes.c_int(0)
    if runtime is None or runtime.hipGetDeviceCount(ctypes.byref(count)) != 0:
        return ()

    def describe(index: int) -> LocalGpu:
        # The name comes first, but the place of the architecture's name varies with the release.
        properties = ctypes.create_string_buffer(_HIP_PROPERTIES_BYTES)
        runtime.hipGetDeviceProperties(properties, index)
        found = re.search(rb"gfx[0-9a-f]+", properties.raw)
        processors = ctypes.c_int(0)
        runtime.hipDeviceGetAttribute(ctypes.byref(processors), _HIP_CU_COUNT, index)
        architecture = found[0].decode() if found else "unknown"
        return LocalGpu("hip", index, properties.value.decode(), architecture, processors.value)

    return tuple(map(describe, range(count.value)))


@cache
def cpu_models() -> tuple[str, ...]:
    """The LLVM CPU names whose code this machine runs, the most capable last."""
    models = ["generic"]
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    flags = next((set(line.split()) for line in lines if line.startswith("flags")), set())
    for level, needs in X86_LEVELS.items():
        if not needs <= flags:
            break
        models.append(level)
    return tuple(models)
