"""Replaces a graph's stretches by compiled calls, and hands the graph on to Inductor."""

import json
import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from fp8_iree.compiler import cache
from fp8_iree.compiler.request import Request
from fp8_iree.errors import CompileError, SlowPathWarning
from fp8_iree.torch.backend import cutting, guards, nodes
from fp8_iree.torch.backend.report import GraphReport
from fp8_iree.torch.backend.stretch import Stretch
from fp8_iree.torch.exporting import sources
from fp8_iree.torch.exporting.segments import Segment
from fp8_iree.torch.ops import calls, portable

_log = logging.getLogger("fp8_iree")

#: The options that go to our compiler. All others are Inductor's.
_OPTIONS = ("accumulate", "batch_invariant")
_NO_KERNEL = "it fits none of our kernels here"

#: A stretch's compiled function, or else the numbers of its nodes that no kernel takes.
_Outcome = calls.Compiled | list[int]


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    on_report: Callable[[GraphReport], None] = _log.info,
) -> Any:
    """The backend that `torch.compile` knows as "fp8_iree"."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    patches = torch._inductor.list_mode_options(mode or "default") | (options or {})
    patches = {name.replace("-", "_"): setting for name, setting in patches.items()}
    ours = {name: patches.pop(name) for name in _OPTIONS if name in patches}

    def compile_aten(module: fx.GraphModule, examples: Sequence[Any], **how: Any) -> Any:
        with torch._guards.detect_fake_mode(examples) or nullcontext():
            if not how.get("is_backward"):  # which is compiled too late to add guards
                guards.fix_n_and_k(module.graph)
            on_report(_replace_stretches(module.graph, ours))
        module.recompile()
        return compile_fx_inner(module, examples, **how)

    guards.fix_float_attributes(module)
    # AOTAutograd's cache would mistake our result for Inductor's own. Inductor's cache does not.
    uncached = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    with torch._functorch.config.patch(uncached):
        return compile_fx(module, examples, compile_aten, patches)


def _replace_stretches(graph: fx.Graph, options: dict[str, Any]) -> GraphReport:
    """Cut and compile, and cut again without the nodes that the compiler had no kernel for."""
    from torch._inductor.pattern_matcher import stable_topological_sort

    cutting.prepare(graph)
    refused: dict[Node, str] = {}
    jobs: dict[Hashable, Future[_Outcome]] = {}
    with ThreadPoolExecutor() as pool:

        def job(stretch: Stretch) -> Future[_Outcome]:
            key = stretch.function.key, stretch.device
            if key not in jobs:
                jobs[key] = _start(stretch, options, pool)
            return jobs[key]

        while True:
            stretches = list(map(Stretch, cutting.stretches(graph, refused)))
            started = list(map(job, stretches))
            refusals = list(map(_refusals, stretches, started))
            if not any(refusals):
                break
            refused |= {node: reason for found in refusals for node, reason in found.items()}
    compiled: dict[Stretch, Any] = dict(zip(stretches, map(Future.result, started), strict=True))
    report = GraphReport.of(graph, compiled, refused)
    for stretch, function in compiled.items():
        general = partial(_compile_plainly, stretch.function, stretch.device, options)
        stretch.install(function, general, options)
    stable_topological_sort(graph)
    return report


def _start(stretch: Stretch, options: dict[str, Any], pool: ThreadPoolExecutor) -> Future[_Outcome]:
    """Import a stretch in this thread, as PyTorch's tracing is not thread-safe, and compile it."""
    try:
        source = sources.source_of_segment(stretch.function)
    except CompileError as error:
        failed: Future[_Outcome] = Future()
        failed.set_exception(error)
        return failed
    spare = {
        number
        for number, node in enumerate(stretch.nodes, 1)
        if node.target not in nodes.ANCHORS and not nodes.is_item(node)
    }
    device = calls.device_name(stretch.device)
    request = portable.promising(Request.of(source, None, device, options), stretch.weights)
    return pool.submit(_compile, request, device, spare)


def _compile(request: Request, device: str, spare: set[int]) -> _Outcome:
    """Compile a stretch, unless some of the nodes that it can `spare` would be left to IREE."""

    def ask() -> bytes:
        lines, lowered = request.run("compiler_plugin.leftovers:find")
        return b"%s\n%s" % (json.dumps(lines).encode(), lowered)

    if request.options.target.name != "cpu":  # where all kernels are IREE's
        answer = cache.fetch(("leftovers", request.options), request.source, ask)
        lines, lowered = answer.split(b"\n", 1)
        if unfused := sorted({*json.loads(lines)} & spare):
            return unfused
        request = replace(request, source=lowered)
    return calls.compile_request(request, device)


def _compile_plainly(
    function: Segment, on: torch.device, options: dict[str, Any]
) -> calls.Compiled:
    """Compile a stretch that has compiled before, now with no promise about its weights."""
    source, device = sources.source_of_segment(function), calls.device_name(on)
    return calls.compile_request(Request.of(source, None, device, options), device)


def _refusals(stretch: Stretch, job: Future[_Outcome]) -> dict[Node, str]:
    """The nodes that a stretch must do without, each with the reason."""
    try:
        outcome = job.result()
        stretch.check_sizes()
    except CompileError as error:
        anchors = [node for node in stretch.nodes if node.target in nodes.ANCHORS]
        rest = [node for node in stretch.nodes if nodes.computes(node) and node not in anchors]
        warnings.warn(f"some ops are left to Inductor: {error}", SlowPathWarning, stacklevel=1)
        return dict.fromkeys(rest or anchors, f"its stretch does not compile: {error}")
    numbers = outcome if isinstance(outcome, list) else []
    return {stretch.nodes[number - 1]: _NO_KERNEL for number in numbers}
