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
    calls: Sequence[Callable[[], object]], launches: int = 11, cold: bool = True, span: bool = False
) -> list[float]:
    """The median GPU time of each call: the sum of its kernels', or with `span`, start to end.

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

    # The first kernel is the flush, so its name marks where each call's kernels begin.
    events = gpu_events(profile)
    runs: list[list[dict[str, Any]]] = []
    for event in events:
        if event["name"] == events[0]["name"]:
            runs.append([])
        else:
            runs[-1].append(event)
    times = [_span(run) if span and run else sum(event["dur"] for event in run) for run in runs]
    if len(times) != len(calls) * launches or not all(times):
        raise DeviceError("the profiler lost track of some launches")
    return [statistics.median(times[number :: len(calls)]) for number in range(len(calls))]


def _span(events: Sequence[dict[str, Any]]) -> float:
    return float(max(event["ts"] + event["dur"] for event in events) - events[0]["ts"])


def microseconds_by_name(
    calls: Mapping[str, Callable[[], object]], span: bool = False
) -> dict[str, float]:
    return dict(zip(calls, kernel_microseconds(list(calls.values()), span=span), strict=True))


def gpu_events(profile: Any) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as directory:
        trace = Path(directory) / "trace.json"
        profile.export_chrome_trace(str(trace))
        events = json.loads(trace.read_bytes())["traceEvents"]
    on_gpu = [
        event for event in events if event.get("cat") in ("kernel", "gpu_memset", "gpu_memcpy")
    ]
    return sorted(on_gpu, key=lambda event: event["ts"])
