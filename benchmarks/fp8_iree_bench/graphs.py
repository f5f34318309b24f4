"""Captures calls as CUDA graphs, and times contenders in turns."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from fp8_iree.measure.timing import torch_on_gpu

_ROUNDS = 15


def in_turns(contenders: Sequence[Any], time_one: Callable[[Any], float]) -> list[float]:
    """Each contender's median time. A round times them all, so that noise hits all alike."""
    rounds = [[time_one(contender) for contender in contenders] for _ in range(_ROUNDS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def captured(function: Callable[[Any], Any], x: Any) -> tuple[Any, Any]:
    """A graph of one call, and where it puts its result."""
    torch = torch_on_gpu()
    function(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function(x)
    for tensor in result if isinstance(result, list | tuple) else [result]:
        tensor.fill_(float("nan") if tensor.is_floating_point() else -1)
    return graph, result


def replay_microseconds(graph: Any, replays: int = 4) -> float:
    start, end = (torch_on_gpu().cuda.Event(enable_timing=True) for _ in "12")
    graph.replay()  # which the later ones queue behind, so the host's time is hidden
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / replays * 1e3
