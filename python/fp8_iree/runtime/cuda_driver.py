"""Calls NVIDIA's driver, through cuda-bindings."""

import ctypes
from functools import cache
from typing import Any

from fp8_iree.errors import DeviceError

#: For each PTX version that a target uses, the first CUDA version and driver that assemble it.
_LEAST_DRIVERS = {"8.4": (12040, "r550"), "8.6": (12070, "r565"), "8.8": (12090, "r575")}


@cache
def is_available() -> bool:
    """Whether this machine has a working driver. With none, the bindings are never imported."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return not api().cuInit(0)[0]


@cache
def api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DeviceError("an NVIDIA GPU needs the package cuda-bindings") from None
    return driver


def checked(doing: str, returned: tuple[Any, ...]) -> Any:
    """Unpack what a driver call returned: raise if its status is an error, else give its value."""
    if returned[0]:
        raise DeviceError(f"{doing} failed: {returned[0].name}")
    return returned[-1]


@cache
def primary_context(index: int) -> Any:
    """The context that IREE and PyTorch both use for a card."""
    checked("starting CUDA", api().cuInit(0))
    return checked(f"opening cuda:{index}", api().cuDevicePrimaryCtxRetain(index))


def why_too_old(ptx_version: str, cuda_version: int) -> str | None:
    """Why a driver for this version of CUDA cannot assemble a version of PTX, if it cannot."""
    least, release = _LEAST_DRIVERS[ptx_version]
    if cuda_version >= least:
        return None
    needed, present = (f"{n // 1000}.{n % 1000 // 10}" for n in (least, cuda_version))
    return (
        f"PTX {ptx_version} needs NVIDIA driver {release} (CUDA {needed}) or later, "
        f"and this one supports CUDA {present}"
    )
