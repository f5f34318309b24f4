"""The machine's CPU and GPUs, as the system and the vendors' libraries describe them."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

_SM_COUNT, _MAJOR, _MINOR = 16, 75, 76  # CUdevice_attribute
_HIP_CU_COUNT = 63  # hipDeviceAttribute_t
#: More than `hipDeviceProp_t` has taken in any release.
_HIP_PROPERTIES_BYTES = 8192
#: Where IREE looks for the HIP runtime: folders and `file:` names, between semicolons.
HIP_PATH_VARIABLE = "IREE_HIP_DYLIB_PATH"
_HIP_LIBRARY = "libamdhip64.so"

#: For each PTX version that a target uses, the first CUDA version and driver that assemble it.
_LEAST_DRIVERS = {"8.4": (12040, "r550"), "8.6": (12070, "r565"), "8.8": (12090, "r575")}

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
    #: The latest CUDA that an NVIDIA card's driver supports, such as 12040 for 12.4.
    cuda_version: int | None = None

    @property
    def device(self) -> str:
        return f"{self.driver}:{self.index}"

    def __str__(self) -> str:
        return f"{self.name} ({self.architecture})"


@cache
def cuda_driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if platform.system() == "Windows" else "libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


@cache
def hip_runtime() -> ctypes.CDLL | None:
    # A library that is already loaded comes first, as PyTorch's tensors belong to its own.
    for mode, name in product((os.RTLD_NOLOAD, ctypes.DEFAULT_MODE), _hip_library_names()):
        try:
            runtime = ctypes.CDLL(name, mode)
        except OSError:
            continue
        return runtime if runtime.hipInit(0) == 0 else None
    return None


def _hip_library_names() -> list[str]:
    """Those that the user has told IREE to load, or else the usual ones."""
    if chosen := os.environ.get(HIP_PATH_VARIABLE):
        return [
            entry.removeprefix("file:") if entry.startswith("file:") else f"{entry}/{_HIP_LIBRARY}"
            for entry in chosen.split(";")
        ]
    names = [_HIP_LIBRARY + version for version in ("", ".7", ".6")]
    installed = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
    return names + [str(installed / name) for name in names]


@cache
def local_gpus() -> tuple[LocalGpu, ...]:
    return _nvidia_gpus() + _amd_gpus()


def _nvidia_gpus() -> tuple[LocalGpu, ...]:
    driver, count = cuda_driver(), ctypes.c_int(0)
    if driver is None:
        return ()
    version = ctypes.c_int(0)
    driver.cuDeviceGetCount(ctypes.byref(count))
    driver.cuDriverGetVersion(ctypes.byref(version))

    def describe(index: int) -> LocalGpu:
        def attribute(number: int) -> int:
            value = ctypes.c_int(0)
            driver.cuDeviceGetAttribute(ctypes.byref(value), number, index)
            return value.value

        name = ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), index)
        architecture = f"sm_{attribute(_MAJOR)}{attribute(_MINOR)}"
        processors = attribute(_SM_COUNT)
        return LocalGpu("cuda", index, name.value.decode(), architecture, processors, version.value)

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


def why_driver_is_too_old(ptx_version: str, cuda_version: int) -> str | None:
    """Why an NVIDIA driver cannot assemble a version of PTX, if it cannot."""
    least, release = _LEAST_DRIVERS[ptx_version]
    if cuda_version >= least:
        return None
    needed, present = (f"{n // 1000}.{n % 1000 // 10}" for n in (least, cuda_version))
    return (
        f"PTX {ptx_version} needs NVIDIA driver {release} (CUDA {needed}) or later, "
        f"and this one supports CUDA {present}"
    )


@contextmanager
def selected(gpu: LocalGpu) -> Iterator[None]:
    """Make a GPU this thread's current one, and then restore the caller's choice."""
    if gpu.driver == "cuda" and (driver := cuda_driver()):
        status = driver.cuCtxPushCurrent_v2(_primary_context(gpu.index))
        try:
            yield
        finally:
            if status == 0:
                driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    elif gpu.driver == "hip" and (runtime := hip_runtime()):
        previous = ctypes.c_int(0)
        runtime.hipGetDevice(ctypes.byref(previous))
        runtime.hipSetDevice(gpu.index)
        try:
            yield
        finally:
            runtime.hipSetDevice(previous.value)
    else:
        yield


def synchronize(gpu: LocalGpu) -> None:
    """Wait for all the work that this process has given a GPU, on any stream."""
    with selected(gpu):
        library: Any = cuda_driver() if gpu.driver == "cuda" else hip_runtime()
        wait = library.cuCtxSynchronize if gpu.driver == "cuda" else library.hipDeviceSynchronize
        if status := wait():
            raise RuntimeError(f"{gpu.driver.upper()} error {status}")


@cache
def _primary_context(index: int) -> ctypes.c_void_p:
    context, driver = ctypes.c_void_p(), cuda_driver()
    assert driver is not None
    if status := driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), index):
        raise RuntimeError(f"CUDA error {status}")
    return context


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
