"""Llama's layers, and the whole model, under `torch.compile`. PyTorch is imported when they run."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from fp8_iree.measure import timing
from fp8_iree.measure.tables import Row
from fp8_iree_bench.checking import checked_error
from fp8_iree_bench.graphs import captured, in_turns, replay_microseconds

_LLAMA_3_8B, _LAYERS, _VOCABULARY = (4096, 14336, 32, 8), 32, 128256
_PEERS = "serving", "bf16", "torchao"
#: The positions in the KV cache, all of which each step reads.
_CACHE_LENGTH = 1024
#: The most relative error against bf16 in what one layer adds. FP8 alone gives up to about 0.08.
_MOST_ERROR = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for layer, startup and generate").add_argument
    counts: dict[str, Any] = {"nargs": "*", "type": int, "metavar": "N"}
    add("--tokens", **counts, help="batches of single tokens (default: 1 16, and for layer 128)")
    add("--prefill", **counts, default=[4096], help="for layer: prompts' lengths (default: 4096)")
    add("--layers", type=int, metavar="N", help=f"default: 8, and for generate {_LAYERS}")
    widths = "the widths of the model and its MLP, its heads and KV heads (default: Llama 3 8B's)"
    add("--widths", nargs=4, type=int, metavar="N", default=_LLAMA_3_8B, help=widths)
    add("--recipes", nargs="*", default=["row", "block"], metavar="NAME", help="default: row block")
    peers = "default: serving for layer, and bf16 and torchao for the others"
    add("--peers", nargs="*", choices=_PEERS, help=peers)


def _contenders(arguments: argparse.Namespace, *peers: str) -> list[str]:
    return [*arguments.recipes, *(peers if arguments.peers is None else arguments.peers)]


def _compiled(function: Any, contender: str) -> Any:
    from fp8_iree.torch.backend.compiling import backend

    chosen = "inductor" if contender in _PEERS else backend
    return timing.import_torch().compile(function, backend=chosen, fullgraph=True, dynamic=False)


def _in_series(layers: Any, rotation: Any, x: Any) -> list[Any]:
    """Each layer's result. All take the same input, which stays in range for stored scales."""
    return [layer(x, position_embeddings=rotation) for layer in layers]


def _inputs(model: Any, batch: int, length: int) -> tuple[Any, Any]:
    """The rotary embedding and the hidden state that a layer takes."""
    torch = timing.import_torch()
    x = torch.randn(batch, length, model.config.hidden_size, device=model.device).bfloat16()
    return model.model.rotary_emb(x, torch.arange(1, length + 1, device=x.device)[None]), x


def layer_times(arguments: argparse.Namespace) -> Iterator[Row]:
    """Microseconds a layer, with each compiled alone and all in one CUDA graph; then by kernel."""
    torch = timing.torch_on_gpu()
    from fp8_iree_bench import llama

    count = arguments.layers or 8
    model = llama.float_model(arguments.widths, count, 8, "cuda")
    stacks = {
        name: llama.copy_for(model.model.layers, name) for name in _contenders(arguments, "serving")
    }
    batches = (1, 16, 128) if arguments.tokens is None else arguments.tokens
    kernels: list[Row] = []
    for shape in [*((n, 1) for n in batches), *((1, n) for n in arguments.prefill)]:
        label = {"tokens": "x".join(map(str, shape))}
        with torch.no_grad():
            rotation, x = _inputs(model, *shape)
            wanted = torch.stack(_in_series(model.model.layers, rotation, x)) - x
            graphs = {}
            for name, layers in stacks.items():
                torch.compiler.reset()
                compiled = [_compiled(layer, name) for layer in layers]
                graphs[name], results = captured(partial(_in_series, compiled, rotation), x)
                graphs[name].replay()
                checked_error(name, torch.stack(results) - x, wanted, _MOST_ERROR)
        times = _graph_times(graphs, count)
        peer = min((times[name] for name in times if name in _PEERS), default=None)
        speedups = {f"{name}_speedup": peer / times[name] for name in arguments.recipes if peer}
        yield label | times | speedups
        for name, graph in graphs.items():
            kernels += [{"layer": name} | label | row for row in _kernels(graph, count)]
    yield from kernels


def _graph_times(graphs: Mapping[str, Any], count: int = 1) -> dict[str, float]:
    times = in_turns(list(graphs.values()), replay_microseconds)
    return {name: total / count for name, total in zip(graphs, times, strict=True)}


def _kernels(graph: Any, layers: int, replays: int = 3) -> Iterator[Row]:
    """A layer's kernels in order: how long each runs, and how much later it ends than the last."""
    torch = timing.torch_on_gpu()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(replays):
            graph.replay()
        torch.cuda.synchronize()
    events = timing.gpu_events(profile)
    count, lost = divmod(len(events), layers * replays)
    if lost:
        yield {"kernel": "the profiler lost track of some launches"}
        return
    ends = [event["ts"] + event["dur"] for event in events]
    for first in range(count):
        numbers = range(count + first, len(events), count)
        yield {
            "kernel": events[first]["name"][:56],
            "runs": statistics.median(events[n]["dur"] for n in numbers),
            "adds": statistics.median(ends[n] - ends[n - 1] for n in numbers),
        }


def startup_times(arguments: argparse.Namespace) -> Iterator[Row]:
    """The seconds to quantise some layers, for their first eager call, and for a compiled one."""
    torch = timing.torch_on_gpu()
    from fp8_iree_bench import llama

    def seconds(function: Callable[..., object], *given: Any) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        function(*given)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    model = llama.float_model(arguments.widths, arguments.layers or 8, 8, "cuda")
    with torch.no_grad():
        inputs = _inputs(model, (arguments.tokens or [16])[0], 1)
        _in_series(model.model.layers, *inputs)  # PyTorch's own first call is not ours to time
    for name in _contenders(arguments, "bf16", "torchao"):
        torch.compiler.reset()
        llama.copy_for(torch.nn.Sequential(torch.nn.Linear(128, 128)).to(inputs[1]), name)
        layers = llama.copy_for(model.model.layers, "bf16")
        row: Row = {"layers": name, "quantise_s": seconds(llama.quantise, layers, name)}
        with torch.no_grad():
            row["first_call_s"] = seconds(_in_series, layers, *inputs)
            compiled = [_compiled(layer, name) for layer in layers]
            row["first_compiled_call_s"] = seconds(_in_series, compiled, *inputs)
        yield row


def generation_times(arguments: argparse.Namespace) -> Iterator[Row]:
    """Tokens a second of greedy decoding, with a static KV cache and each step one CUDA graph."""
    torch = timing.torch_on_gpu()
    from fp8_iree_bench import llama

    model = llama.float_model(arguments.widths, arguments.layers or _LAYERS, _VOCABULARY, "cuda")
    names = _contenders(arguments, "bf16", "torchao")
    stacks = {name: llama.copy_for(model.model.layers, name) for name in names}
    for batch in arguments.tokens or (1, 16):
        tokens = torch.randint(_VOCABULARY, (batch, 1), device="cuda")
        graphs, errors = {}, {}
        with torch.no_grad():
            decoder = llama.Decoder(model, batch, _CACHE_LENGTH)
            wanted, _ = decoder.step(model.model.layers, lambda function: function)(tokens)
            for name, layers in stacks.items():
                torch.compiler.reset()
                step = decoder.step(layers, partial(_compiled, contender=name))
                graphs[name], (logits, _) = captured(step, tokens)
                graphs[name].replay()
                # With random weights, the layers' errors add up as a random walk.
                most = min(_MOST_ERROR * len(layers) ** 0.5, 0.7)
                errors[name] = checked_error(name, logits, wanted, most)
        for name, microseconds in _graph_times(graphs).items():
            speed = {"step": microseconds, "tokens_a_second": batch * 1e6 / microseconds}
            yield {"batch": batch, "model": name} | speed | {"error_against_bf16": errors[name]}
