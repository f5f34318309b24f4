"""Compiles kernels before the first call, perhaps for another machine."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from compiler_plugin.layers import Layer
from fp8_iree.errors import ArgumentError, Error
from fp8_iree.torch.dtypes import FLOATS
from fp8_iree.torch.nn import expert_block, experts, gated, products
from fp8_iree.torch.nn.linear import BEFORE_FIRST_CALL, quantized_weight
from fp8_iree.torch.nn.stacks import Stack
from fp8_iree.torch.ops import calls

#: The least M of an example input for kernels that serve every M. One row may get its own.
_FEWEST_ROWS = 2


#: A layer to compile, its accumulation mode, and the device that will run it, if that is known.
_Job = tuple[Layer, str, torch.device | None]


class _Collecting(TorchDispatchMode):
    """Lists what each of our ops would launch on `device`, or else on its tensors' own."""

    def __init__(self, device: Any = None, specialise: bool = False) -> None:
        super().__init__()
        self._device, self._specialise = device, specialise
        #: Each job, and a call that needs it.
        self.jobs: dict[_Job, calls.Call] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch would otherwise import Dynamo, which takes a second."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if describe := calls.DESCRIPTIONS.get(op):
            call = describe(*args)
            devices = [tensor.device for tensor in call.inputs if not tensor.is_meta]
            layer = call.layer if self._specialise else call.usual_layer
            self._add((layer, call.accumulate, self._device or next(iter(devices), None)), call)
        return op(*args, **(kwargs or {}))

    def _add(self, job: _Job, call: calls.Call) -> None:
        self.jobs[job] = call


class Compiling(_Collecting):
    """Compiles what each of our ops would launch on `target`, before the op runs."""

    def __init__(self, target: str | None) -> None:
        super().__init__()
        self._target = target

    def _add(self, job: _Job, call: calls.Call) -> None:
        _compile(job, self._target)


def _compile(job: _Job, target: str | None, only: calls.Call | None = None) -> None:
    layer, accumulate, device = job
    calls.compile_for(layer, accumulate, target, device, only)


def compile_ahead(
    model: Callable[..., Any],
    *examples: Any,
    rows: Iterable[int] = (),
    dtype: torch.dtype | None = None,
    target: str | None = None,
) -> None:
    """Compile for every number of rows, so that no later call waits for the compiler.

    Without `examples`, this covers each of our layers in a module, for inputs of `dtype`, and each
    count in `rows` also gets kernels of its own. With them, it covers what `model(*examples)`
    calls. `target` defaults to the device that the weights are on.
    """
    counts = list(rows)
    if not all(isinstance(count, int) and count > 0 for count in counts) or (counts and examples):
        raise ArgumentError("rows must be positive integers, and cannot be given with examples")
    if not (examples or isinstance(model, torch.nn.Module)):
        raise ArgumentError("a function needs example arguments")
    if examples:
        with torch.no_grad(), Compiling(target):
            model(*examples)
        return
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(_compile, target=target), _jobs(model, dtype, counts)))


def compile_together(model: torch.nn.Module) -> None:
    """Have the first eager call of any of the model's layers compile them all, in parallel.

    The driver takes a fraction of a second to load a kernel, so those for that call's number of
    rows are loaded in parallel too.
    """
    reference = weakref.ref(model)

    def compile_all(x: torch.Tensor) -> None:
        if (model := reference()) is None:
            return
        rows = max(x.shape[:-1].numel(), _FEWEST_ROWS)
        # Any error comes again when its own layer is called, which may be never.
        with suppress(Error), ThreadPoolExecutor() as pool:
            for job, call in _jobs(model, x.dtype, (), rows).items():
                if job[2] is not None:
                    pool.submit(_compile, job, None, call)

    for module in model.modules():
        if quantized_weight(module) is not None:
            BEFORE_FIRST_CALL[module] = compile_all


def _jobs(
    model: torch.nn.Module,
    dtype: torch.dtype | None,
    counts: Iterable[int],
    rows: int = _FEWEST_ROWS,
) -> dict[_Job, calls.Call]:
    """What the model's layers launch for any number of rows, such as `rows`, and for `counts`."""
    for module in model.modules():  # whose first call then has nothing left to start
        BEFORE_FIRST_CALL.pop(module, None)
    jobs: dict[_Job, calls.Call] = {}
    seen = set()
    for module, weight, call in _hollow_calls(model):
        if (kind := _kind(module, weight)) in seen:
            continue
        seen.add(kind)
        device = None if weight.codes.is_meta else weight.codes.device
        for count in (None, *counts):
            shape = count or rows, weight.scheme.in_features
            x = torch.empty(shape, dtype=dtype or _input_type(model, weight), device="meta")
            with torch.no_grad(), _Collecting(device, bool(count)) as collecting:
                call(x)
            jobs |= collecting.jobs
    return jobs


def _kind(module: torch.nn.Module, weight: Any) -> Hashable:
    """A value that modules share only if they launch the same kernels."""
    if isinstance(module, gated.GatedMLP):
        return id(module)
    if experts.is_experts(module):
        return module.has_bias, *(_kind(one, one) for one in experts.stacks_of(module).values())
    bias, dtype = getattr(module, "bias", None), getattr(weight, "dtype", None)
    parts = [(name, part.dtype, part.shape) for name, part in weight.parts.items()]
    return weight.scheme, dtype, weight.codes.device, bias is None or bias.dtype, *parts


def _hollow_calls(module: torch.nn.Module) -> Iterator[tuple[Any, Any, Callable[..., Any]]]:
    """Each quantised layer, stack or fused MLP, its first weight, and its call on meta tensors."""
    if isinstance(module, gated.GatedMLP) and (layers := module.fusable_layers):
        gate, up, down = map(_hollow, layers)
        fused = partial(gated.fused, gate=gate, up=up, down=down, activation=module.activation)
        yield module, layers[0].weight, fused
        return
    if experts.is_experts(module) and expert_block.applies(module):
        yield module, module.up, partial(expert_block.hollow_call, module)
        return
    if quantized_weight(module) is not None:
        yield module, module.weight, lambda x: products.linear(x, **vars(_hollow(module)))
    if isinstance(module, Stack):
        yield module, module, module.hollow_call
    for child in module.children():
        yield from _hollow_calls(child)


def _hollow(layer: torch.nn.Module) -> SimpleNamespace:
    bias = None if layer.bias is None else layer.bias.to("meta")
    return SimpleNamespace(weight=layer.weight.map(lambda part: part.to("meta")), bias=bias)


def _input_type(model: torch.nn.Module, weight: Any) -> torch.dtype:
    """The type of the model's first plain float parameter, or else that which the weight shows."""
    plain = (p for p in model.parameters() if type(p) is torch.nn.Parameter and p.dtype in FLOATS)
    return getattr(next(plain, weight), "dtype", torch.bfloat16)
