"""Compiles kernels before the first call, perhaps for another machine."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fp8_iree.errors import ArgumentError
from fp8_iree.torch import calls
from fp8_iree.torch.dtypes import FLOATS
from fp8_iree.torch.gated import GatedMLP
from fp8_iree.torch.linear import Linear

#: Any M would do, since the kernels are then built for all.
_SOME_ROWS = 2


class Compiling(TorchDispatchMode):
    """Compiles what each of our ops would launch on `target`, or else on `device`."""

    def __init__(self, target: str | None, device: Any = None, specialise: bool = False) -> None:
        super().__init__()
        self._target, self._device, self._specialise = target, device, specialise

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if describe := calls.DESCRIPTIONS.get(op):
            call = describe(*args)
            devices = [each.device for each in call.inputs if not each.is_meta]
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
    if not all(isinstance(each, int) and each > 0 for each in counts) or (counts and examples):
        raise ArgumentError("rows must be positive integers, and cannot be given with examples")
    if not (examples or isinstance(model, torch.nn.Module)):
        raise ArgumentError("a function needs example arguments")
    with torch.no_grad():
        if examples:
            with Compiling(target):
                model(*examples)
            return
        for layer in _our_layers(model):
            device = next(layer.buffers()).device
            hollow = {name: each.to("meta") for name, each in layer.named_buffers()}
            for count in (None, *counts):
                shape = count or _SOME_ROWS, layer.in_features
                x = torch.empty(shape, dtype=dtype or _input_type(model), device="meta")
                with Compiling(target, None if device.type == "meta" else device, bool(count)):
                    torch.func.functional_call(layer, hollow, x)


def _our_layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if isinstance(module, Linear | GatedMLP):
        yield module
    else:
        for child in module.children():
            yield from _our_layers(child)


def _input_type(model: torch.nn.Module) -> torch.dtype:
    """That of the model's float parameters."""
    biases = [each.bias for each in model.modules() if isinstance(each, Linear)]
    for each in (*model.parameters(), *biases):
        if each is not None and each.dtype in FLOATS:
            return each.dtype
    raise ArgumentError("the model has no float parameter to tell its inputs' type by; give dtype")
