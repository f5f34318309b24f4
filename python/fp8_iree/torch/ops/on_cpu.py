"""Calls on the CPU that read PyTorch's tensors where they are."""

import ctypes
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from iree import runtime

from fp8_iree.runtime import arrays
from fp8_iree.runtime.devices import Device, get_device, vm_instance
from fp8_iree.runtime.dtypes import HAL_TYPES
from fp8_iree.runtime.invocation import Function, Loaded
from fp8_iree.runtime.program import Program
from fp8_iree.torch.dtypes import as_bits
from fp8_iree.torch.ops.bound import Bound, Results, stored_shapes

#: IREE takes over only memory that starts at a multiple of this, as PyTorch's own allocations do.
_ALIGNMENT = 64
#: The multiplications below which waking IREE's threads costs more than they save.
_LEAST_FOR_THREADS = 1 << 22
_BYTE = np.dtype(np.uint8)


class OnCpu(Bound):
    """A call that copies no operand, and that runs on the calling thread if it is small."""

    def __init__(self, views: Sequence[torch.Tensor], results: Results, program: Program) -> None:
        super().__init__(views, results)
        self._program, self._shapes = program, stored_shapes(results, program.signature())
        self._layouts = [
            (view.nbytes, tuple(view.shape), HAL_TYPES[type.dtype])
            for view, type in zip(views, program.signature().arguments, strict=True)
        ]
        self._is_dense = all(view.is_contiguous() for view in views)
        self._is_empty = not all(view.numel() for view in views)
        # A matmul's work is its rows times its weights, and no other op does more than that.
        rows = max(shape[0] if shape else 1 for shape in self._shapes)
        weights = max((view.numel() for view in views[1:]), default=0)
        has_threads = max(rows * weights, views[0].numel()) >= _LEAST_FOR_THREADS
        self._cpu = get_device("cpu") if has_threads else _calling_thread()
        self._function = _function(program, has_threads)

    def _alignment(self, view: torch.Tensor) -> int:
        return _ALIGNMENT

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._is_empty:  # such a tensor has no memory to take over
            return self._through_copies(tensors)
        self._cpu.check_process()
        if not self._is_dense or any(tensor.data_ptr() % _ALIGNMENT for tensor in tensors):
            tensors = self._readable(tensors)
        arguments = runtime.VmVariantList(len(tensors))
        for tensor, layout in zip(tensors, self._layouts, strict=True):
            arguments.push_ref(_view_at(tensor.data_ptr(), *layout))
        # IREE cannot write its results to memory that it has taken over.
        computed = self._function.call_unchecked(arguments)
        results = self._allocate()
        for number, result in enumerate(results):
            mapped = computed.get_as_object(number, runtime.HalBufferView).map()
            source = mapped.asarray([result.nbytes], _BYTE)
            ctypes.memmove(result.data_ptr(), source.ctypes.data, result.nbytes)
        return results

    def _through_copies(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        results, types = self._allocate(), self._program.signature().arguments
        inputs = [
            arrays.to_device(as_bits(view), "cpu").view(type.dtype)
            for view, type in zip(self._readable(tensors), types, strict=True)
        ]
        self._program(*inputs, out=list(map(torch.Tensor.view, results, self._shapes)))
        return results


@lru_cache(maxsize=1 << 14)
def _view_at(address: int, size: int, shape: tuple[int, ...], type: Any) -> runtime.HalBufferView:
    """IREE's view of some memory. It owns none, so it serves whichever tensor is there now."""
    memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
    buffer = _calling_thread().hal.from_dlpack_capsule(memory.__dlpack__()).get_buffer()
    return runtime.HalBufferView(buffer, shape, type)


@cache
def _function(program: Program, has_threads: bool) -> Function:
    device = get_device("cpu") if has_threads else _calling_thread()
    return Function(Loaded.on(device, program._module), program.signature())


@cache
def _calling_thread() -> Device:
    vm_instance()
    return Device("cpu", runtime.get_driver("local-sync").create_default_device(), None)
