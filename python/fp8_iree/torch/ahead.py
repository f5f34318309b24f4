"""Compiles kernels before the first call, perhaps for another machine."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fp8_iree.errors import ArgumentError
from fp8_iree.torch.dtypes import FLOATS
from fp8_iree.torch.nn import fusion, gated, products
from fp8_iree.torch.nn.linear import quantized_weight
from fp8_iree.torch.ops import calls

#: The M of the example input. Any would do, since the kernels are built for every M.
_SOME_ROWS = 2


class Compiling(TorchDispatchMode):
    """Compiles what each of our ops would launch on `target`, or else on `device`."""

    def __init__(self, target: str | None, device: Any = None, specialise: bool = False) -> None:
        super().__init__()
        self._target, self._device, self._specialise = target, device, specialise

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if describe := calls.DESCRIPTIONS.get(op):
            call = describe(*args)
            devices = [tensor.device for tensor in call.inputs if not tensor.is_meta]
            device = self._device or next(iter(devices), None)
            calls.compile_for(call, self._target, device, self._specialise)
        return op(*args, **(kwargs or {}))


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
    with torch.no_grad():
        if examples:
            with Compiling(target):
                model(*examples)
            return
        for weight, call in _hollow_calls(model):
            device = None if weight.is_meta else weight.device
            for count in (None, *counts):
                shape = count or _SOME_ROWS, weight.scheme.in_features
                x = torch.empty(shape, dtype=dtype or _input_type(model, weight), device="meta")
                with Compiling(target, device, bool(count)):
                    call(x)


def _hollow_calls(module: torch.nn.Module) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """For each quantised layer or fused MLP: its first weight, and its call on meta tensors."""
    if parts := fusion.fused_parts(module):
        gate, up, down = map(_hollow, parts[:3])
        fused = partial(gated.fused, gate=gate, up=up, down=down, activation=parts[3])
        yield parts[0].weight, fused
        return
    if (weight := quantized_weight(module)) is not None:
        yield weight, partial(products.linear, **vars(_hollow(module)))
    for child in module.children():
        yield from _hollow_calls(child)


def _hollow(layer: torch.nn.Module) -> SimpleNamespace:
    bias = None if layer.bias is None else layer.bias.to("meta")
    return SimpleNamespace(weight=layer.weight.map(lambda part: part.to("meta")), bias=bias)


def _input_type(model: torch.nn.Module, weight: torch.Tensor) -> torch.dtype:
    """The type of the model's first plain float parameter, or else that which the weight shows."""
    plain = (p for p in model.parameters() if type(p) is torch.nn.Parameter and p.dtype in FLOATS)
    return next(plain, weight).dtype
