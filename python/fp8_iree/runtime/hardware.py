"""The machine's CPU and GPUs, as the system and the vendors' libraries describe them."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path

from fp8_iree.errors import DeviceError
from fp8_iree.runtime import cuda_driver

_HIP_CU_COUNT = 63  # hipDeviceAttribute_t
#: A buffer size that is larger than `hipDeviceProp_t` in any release of HIP.
_HIP_PROPERTIES_BYTES = 8192
#: The variable that tells IREE where the HIP runtime is: folders and `file:` names, between
#: semicolons.
HIP_PATH_VARIABLE = "IREE_HIP_DYLIB_PATH"
_HIP_LIBRARY = "libamdhip64.so"

#: The CPU features that each x86-64 level adds to the one before, under Linux's names.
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
    #: The chip's architecture, such as "sm_90" or "gfx942".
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
    """The HIP libraries to try: those that the user has told IREE to load, or else the usual."""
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
    if not cuda_driver.is_available():
        return ()
    cuda, answer = cuda_driver.api(), partial(cuda_driver.checked, "listing NVIDIA's GPUs")

    def describe(index: int) -> LocalGpu:
        def attribute(name: str) -> int:
            number = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(answer(cuda.cuDeviceGetAttribute(number, index)))

        name = answer(cuda.cuDeviceGetName(256, index)).partition(b"\0")[0].decode()
        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        processors, version = attribute("MULTIPROCESSOR_COUNT"), answer(cuda.cuDriverGetVersion())
        return LocalGpu("cuda", index, name, f"sm_{major}{minor}", processors, version)

    return tuple(map(describe, range(answer(cuda.cuDeviceGetCount()))))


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


@contextmanager
def selected(gpu: LocalGpu) -> Iterator[None]:
    """Make a GPU this thread's current one, and then restore the caller's choice."""
    if gpu.driver == "cuda":
        cuda = cuda_driver.api()
        status, *_ = cuda.cuCtxPushCurrent(cuda_driver.primary_context(gpu.index))
        try:
            yield
        finally:
            if not status:
                cuda.cuCtxPopCurrent()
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
        if gpu.driver == "cuda":
            cuda_driver.checked(f"waiting for {gpu.device}", cuda_driver.api().cuCtxSynchronize())
        elif (runtime := hip_runtime()) and (status := runtime.hipDeviceSynchronize()):
            raise DeviceError(f"waiting for {gpu.device} failed with HIP error {status}")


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
