"""The quantised matrices that all of a module's experts have for one projection."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fp8_iree.errors import ArgumentError
from fp8_iree.torch.dtypes import as_bits, converted_as_bits
from fp8_iree.torch.nn import products, state
from fp8_iree.torch.nn.products import Groups
from fp8_iree.torch.nn.schemes import Scheme, dequantized
from fp8_iree.torch.nn.weights import PARTS, QuantizedWeight
from fp8_iree.torch.ops import gradients


class Stack(Module):
    """G frozen matrices of one scheme. Each part of a `QuantizedWeight` is a buffer, G first."""

    def __init__(self, scheme: Scheme, parts: dict[str, Tensor]) -> None:
        super().__init__()
        self.scheme = scheme
        for name in PARTS:
            self.register_buffer(name, parts.get(name))

    @staticmethod
    def of(weights: Iterable[QuantizedWeight], count: int) -> "Stack":
        """Stack `count` weights. They are taken one at a time, so none needs to be kept."""
        stack = None
        for number, weight in enumerate(weights):
            if stack is None:
                parts = {name: p.new_empty(count, *p.shape) for name, p in weight.parts.items()}
                stack = Stack(weight.scheme, parts)
            if weight.scheme != stack.scheme or weight.parts.keys() != stack.parts.keys():
                raise ArgumentError(f"experts 0 and {number} are not quantised alike")
            for name, part in weight.parts.items():
                stack.parts[name][number] = part
        assert stack is not None
        return stack

    @property
    def parts(self) -> dict[str, Tensor]:
        return {name: part for name, part in self._buffers.items() if part is not None}

    def matrices(self) -> list[QuantizedWeight]:
        """Each expert's weight, which shares the stack's memory."""
        by_expert = zip(*self.parts.values(), strict=True)
        named = (dict(zip(self.parts, parts, strict=True)) for parts in by_expert)
        return [QuantizedWeight.of(self.scheme, parts, torch.float32) for parts in named]

    def forward(self, input: Tensor, groups: Groups) -> Tensor:
        """Each row of `input` times its own matrix, transposed."""
        x = products.checked_rows(products.autocast(input), self)
        if gradients.are_needed([x]):
            return _Grouped.apply(x, self, groups)
        return products.product(x, self, None, groups)

    def hollow_call(self, x: Tensor) -> Tensor:
        """A call on meta tensors, which launches what a real one does."""
        parts = {name: getattr(self, name) for name in PARTS}
        parts |= {name: part.to("meta") for name, part in self.parts.items()}
        ends = x.new_empty(len(self.codes), dtype=torch.int32)
        groups = Groups(ends, x.new_empty(len(x), dtype=torch.int64))
        return products.product(x, SimpleNamespace(scheme=self.scheme, **parts), None, groups)

    def extra_repr(self) -> str:
        n, k = self.scheme.shape
        return f"{len(self.codes)} x {n} x {k}, recipe={self.scheme.recipe}"

    def __getstate__(self) -> dict[str, Any]:
        """The parts are pickled as integers, since `pickle` cannot load PyTorch's FP8 tensors."""
        bits = {name: (as_bits(part), part.dtype) for name, part in self.parts.items()}
        return {**super().__getstate__(), "_buffers": bits}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        parts = {name: bits.view(dtype) for name, (bits, dtype) in attributes["_buffers"].items()}
        super().__setstate__(attributes | {"_buffers": dict.fromkeys(PARTS) | parts})

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(lambda part: converted_as_bits(part, convert), recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(state.record(self.scheme.recipe, prefix, self.codes.device))

    def _load_from_state_dict(self, entries: Any, prefix: str, *rest: Any) -> None:
        state.take_record(self.scheme.recipe, entries, prefix)
        super()._load_from_state_dict(entries, prefix, *rest)


class _Grouped(torch.autograd.Function):
    """The input's gradient is that of float experts that have the dequantised weights."""

    @staticmethod
    def forward(context: Any, x: Tensor, stack: Stack, groups: Groups) -> Tensor:
        context.stack, context.ends = stack, groups.ends
        return products.product(x, stack, None, groups).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        shares = gradient.tensor_split(context.ends[:-1].tolist())
        pairs = zip(shares, context.stack.matrices(), strict=True)
        rows = [share @ dequantized(weight).to(share.dtype) for share, weight in pairs]
        return torch.cat(rows), None, None
