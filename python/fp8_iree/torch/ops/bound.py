"""A compiled call, bound to the shapes, strides and types of its tensors."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.guards import _empty_strided_cuda

from compiler_plugin.spec.formats import CHUNK_BYTES
from fp8_iree.errors import SlowPathWarning
from fp8_iree.runtime.signature import Signature
from fp8_iree.torch.dtypes import as_bits

#: The shape and the type of each result of a call.
Results = list[tuple[Any, torch.dtype]]


def stored_shapes(results: Results, signature: Signature) -> list[tuple[int, ...]]:
    """The results' shapes as the program has them."""
    shapes = []
    for (shape, _), type in zip(results, signature.results, strict=True):
        joined = len(shape) - len(type.shape or ()) + 1
        shapes.append((math.prod(shape[:joined]), *shape[joined:]) if joined > 1 else shape)
    return shapes


def allocator(shape: Any, dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """A function that gives a new tensor, in as little host time as PyTorch allows."""
    dense = torch.empty(shape, device="meta")
    layout = tuple(dense.shape), dense.stride()
    on_any_device = partial(torch.empty_strided, *layout, dtype=dtype, device=device)
    if device.type != "cuda":
        return on_any_device
    # Inductor's allocator skips the dispatcher.
    on_current_device = partial(_empty_strided_cuda, *layout, dtype)
    index, current = device.index, torch._C._cuda_getDevice
    return lambda: on_current_device() if current() == index else on_any_device()


class Bound(ABC):
    """A compiled call that serves any tensors of the same shapes, strides and types."""

    def __init__(self, views: Sequence[torch.Tensor], results: Results) -> None:
        self._device = views[0].device
        self._allocators = [allocator(*result, self._device) for result in results]
        self._views = [(view.shape, view.stride()) for view in views]

    @abstractmethod
    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]: ...

    def _allocate(self) -> list[torch.Tensor]:
        return [allocate() for allocate in self._allocators]

    def _readable(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """The inputs, with copies of those that a kernel cannot read in place."""
        views = [t.detach().as_strided(*v) for t, v in zip(tensors, self._views, strict=True)]
        for number, view in enumerate(views):
            if not view.is_contiguous() or view.data_ptr() % self._alignment(view):
                copy = as_bits(view).clone(memory_format=torch.contiguous_format)
                views[number] = copy.view(view.dtype)
                if view.is_cuda:
                    fault = "is not 16-byte aligned" if view.is_contiguous() else "has gaps"
                    message = f"a tensor of shape {tuple(tensors[number].shape)} {fault}"
                    warnings.warn(f"{message}, so it is copied", SlowPathWarning, stacklevel=2)
        return views

    def _alignment(self, view: torch.Tensor) -> int:
        return CHUNK_BYTES


class Empty(Bound):
    """A call whose result has no elements, though it may still have a scale."""

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        result, *scales = self._allocate()
        return [result, *(scale.fill_(1) for scale in scales)]
