"""What the ops share: from tensors to a compiled layer, and from there to a launch.

An op is a function that checks its arguments and describes a `Call`. It runs once for each set of
shapes, strides and types. A repeated call only looks that up, allocates the results and launches.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from compiler_plugin.layers import Experts, Layer
from compiler_plugin.targets import Gpu
from fp8_iree import api
from fp8_iree.compiler.layers import layer_source
from fp8_iree.compiler.plans import compile_plan
from fp8_iree.compiler.request import Request
from fp8_iree.errors import ArgumentError
from fp8_iree.runtime.program import Program
from fp8_iree.runtime.streams import launching
from fp8_iree.runtime.streams.plan import Kernel, Launch, Plan
from fp8_iree.torch.dtypes import dtype_of
from fp8_iree.torch.ops import portable
from fp8_iree.torch.ops.bound import Bound, Empty, Results, stored_shapes
from fp8_iree.torch.ops.kept import KeptCalls, key_of
from fp8_iree.torch.ops.on_cpu import OnCpu
from fp8_iree.torch.ops.on_stream import OnStream

LIBRARY = torch.library.Library("fp8_iree", "DEF")

#: A compiled program: a launch plan for a GPU, or else a module for IREE's runtime.
Compiled = Plan | Program

_PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter, type(None)))


@dataclass(frozen=True)
class Call:
    """One call of an op, described as a layer and the tensors that it takes."""

    #: The layer to compile, with the M of this call.
    layer: Layer
    #: A view of each of the op's tensors, as the layer takes it.
    inputs: Sequence[torch.Tensor]
    accumulate: str = "precise"

    @property
    def usual_layer(self) -> Layer:
        """The layer for any M. One token's experts are too few to fill a GPU as others' do."""
        layer, first = self.layer, self.layer.steps[0]
        if isinstance(first, Experts) and layer.m == 1 and self.inputs[0].device.type != "cpu":
            return layer
        dynamic: dict[str, Any] = dict.fromkeys(first.dynamic)
        return replace(layer, **dynamic)

    @property
    def results(self) -> Results:
        specs = self.layer.results.values()
        return [(tuple(self.layer.shape(spec)), dtype_of(spec.element)) for spec in specs]


#: A function from an op's tensors, of which some may be `None`, and its other arguments to a call.
Describe = Callable[..., Call]

#: For each registered op, the function that describes its calls.
DESCRIPTIONS: dict[Any, Describe] = {}

kept = KeptCalls()
#: The layers that were compiled ahead for one M.
_specialised: set[tuple[Layer, str]] = set()


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    how: Describe,
    tags: Sequence[torch.Tag] = (),
) -> Any:
    """Register an op. `torch.library.custom_op` would cost more host time than a launch does."""

    def without_data(first: torch.Tensor, *rest: Any) -> Any:
        """Give a meta result for meta weights, not uninitialised memory on the input's device."""
        is_meta = any(isinstance(argument, torch.Tensor) and argument.is_meta for argument in rest)
        return fake(first.to("meta") if is_meta else first, *rest)

    name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag, *tags])
    for key in ("CPU", "CUDA"):
        LIBRARY.impl(name, kernel, key)
    torch.library.register_fake(f"{LIBRARY.ns}::{name}", without_data, lib=LIBRARY)
    op = getattr(torch.ops.fp8_iree, name).default
    DESCRIPTIONS[op] = how
    return op


def run(describe: Describe, tensors: Sequence[Any], *options: Any) -> list[torch.Tensor]:
    """Launch an op, compiling it first if it has not met such tensors before."""
    key = key_of((describe, options), tensors)
    bound = kept.get(key, lambda: _bind(describe(*tensors, *options)))
    return bound([tensor for tensor in tensors if tensor is not None])


def repeat(describe: Describe, tensors: Sequence[Any], *options: Any) -> list[torch.Tensor] | None:
    """Launch without PyTorch's dispatcher, which takes a third of a call's time.

    This gives `None` unless `run` has met such tensors, and nothing would observe the op.
    """
    return None if is_observed(tensors) else kept.repeat((describe, options), tensors)


def is_observed(tensors: Sequence[Any]) -> bool:
    """Whether a trace, a mode, a transform, the profiler or a subclass would see an op on these."""
    return bool(
        torch.compiler.is_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
    )


def compile_for(
    layer: Layer,
    accumulate: str,
    target: str | None,
    device: torch.device | None,
    only: Call | None = None,
) -> None:
    """Fill the cache, and load the kernels, or just those that the call `only` would launch.

    A layer with a static M then serves that M.
    """
    name = None if target or device is None else device_name(device)
    compiled = _compiled(layer, accumulate, target, name)
    if isinstance(compiled, Plan) and not target and device and device.type == "cuda":
        for kernel in _launched(compiled, only) if only else compiled.kernels.values():
            launching.load(kernel, launching.driver_for(compiled.signature.target, device.index))
    if layer.m is not None:
        _specialised.add((layer, accumulate))
        kept.clear()


def _launched(plan: Plan, call: Call) -> list[Kernel]:
    shapes = [tuple(view.shape) for view in call.inputs]
    schedule = plan.schedule(shapes, stored_shapes(call.results, plan.signature))
    return [command.kernel for command in schedule.commands if isinstance(command, Launch)]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{'hip' if torch.version.hip else 'cuda'}:{device.index or 0}"
    return str(device.type)


@cache
def _compiled(layer: Layer, mode: str, target: str | None, device: str | None) -> Compiled:
    source = layer_source(replace(layer, has_weights=False))
    request = Request.of(source, target, device, {"accumulate": mode})
    return compile_request(portable.promising(request, layer.weights), device)


def compile_request(request: Request, device: str | None) -> Compiled:
    if not isinstance(request.options.target, Gpu):
        program = api.compile_request(request, device)
        program.warn_of_slow_paths()
        return program
    plan = compile_plan(request)
    plan.signature.warn_of_slow_paths()
    return plan


def _bind(call: Call) -> Bound:
    device, *others = dict.fromkeys(view.device for view in call.inputs)
    if others:
        raise ArgumentError(f"the tensors must be on one device, not {device} and {others[0]}")
    if 0 in call.results[0][0]:
        return Empty(call.inputs, call.results)
    layer = call.layer if (call.layer, call.accumulate) in _specialised else call.usual_layer

    def compile(has_weights: bool) -> Compiled:
        own = replace(layer, has_weights=has_weights)
        return _compiled(own, call.accumulate, None, device_name(device))

    compiled, general = compile(layer.has_weights), partial(compile, False)
    return bind_compiled(compiled, call.inputs, call.results, layer.weights, general)


def bind_compiled(
    compiled: Compiled,
    views: Sequence[torch.Tensor],
    results: Results,
    weights: Sequence[int],
    general: Callable[[], Any],
) -> Bound:
    """A call of a program that takes such views. It may have its results' leading sizes as one.

    `general` compiles the program with no promise about the arguments numbered in `weights`.
    """
    if not isinstance(compiled, Plan):
        return OnCpu(views, results, compiled)
    if promised := portable.promised(compiled, weights):
        return portable.WithPortableWeights(views, results, compiled, promised, general)
    return OnStream(views, results, compiled)
