"""Times kernels with CUPTI, each launch starting from a cold L2."""

import json
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from fp8_iree.errors import DeviceError

_FLUSH_BYTES = 256 << 20
#: Part of the name of the kernel that flushes L2. In a trace, it marks where each timed call's
#: kernels begin.
_FLUSH_KERNEL = "sum_functor<float, float, float>"


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise DeviceError("timing kernels needs PyTorch, built for your GPU") from None
    return torch


@cache
def torch_on_gpu() -> Any:
    torch = import_torch()
    if not torch.cuda.is_available():
        raise DeviceError("no GPU: PyTorch finds none to time kernels on")
    return torch


@cache
def _flush_buffer() -> Any:
    torch = torch_on_gpu()
    return torch.ones(_FLUSH_BYTES // 4, dtype=torch.float32, device="cuda").view(-1, 16384)


def kernel_microseconds(
    calls: Sequence[Callable[[], object]], launches: int = 11, cold: bool = True
) -> list[float]:
    """The median GPU time of each call, which is the time in which any of its kernels runs.

    The calls take turns, so all see the same clocks and temperature.
    """
    torch = torch_on_gpu()
    for call in calls:
        call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in list(calls) * launches:
            # Flushing by writing would leave dirty lines for the timed kernel to evict.
            _flush_buffer()[: None if cold else 2, : None if cold else 2].sum(dim=1)
            torch.cuda.synchronize()
            call()
            torch.cuda.synchronize()

    runs: list[list[dict[str, Any]]] = []
    for event in gpu_events(profile):
        if _FLUSH_KERNEL in event["name"]:
            runs.append([])
        elif runs:
            runs[-1].append(event)
    times = list(map(_busy, runs))
    if len(times) != len(calls) * launches or not all(times):
        raise DeviceError("the profiler lost track of some launches")
    return [statistics.median(times[number :: len(calls)]) for number in range(len(calls))]


def _busy(events: Sequence[dict[str, Any]]) -> float:
    """The time that some events cover. Kernels may overlap, and the host may leave gaps."""
    total = reached = 0.0
    for event in events:
        end = event["ts"] + event["dur"]
        total += min(event["dur"], max(0.0, end - reached))
        reached = max(reached, end)
    return total


def microseconds_by_name(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    return dict(zip(calls, kernel_microseconds(list(calls.values())), strict=True))


def gpu_events(profile: Any) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as directory:
        trace = Path(directory) / "trace.json"
        profile.export_chrome_trace(str(trace))
        events = json.loads(trace.read_bytes())["traceEvents"]
    on_gpu = [
        event for event in events if event.get("cat") in ("kernel", "gpu_memset", "gpu_memcpy")
    ]
    return sorted(on_gpu, key=lambda event: event["ts"])
