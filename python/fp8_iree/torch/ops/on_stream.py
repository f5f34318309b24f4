"""Calls on a GPU, which a launch plan enqueues."""

import operator
from collections.abc import Sequence

import torch

from compiler_plugin.spec.formats import CHUNK_BYTES
from fp8_iree.runtime import compatibility
from fp8_iree.runtime.streams import launching
from fp8_iree.runtime.streams.plan import Plan
from fp8_iree.torch.ops.bound import Bound, Results, allocator, stored_shapes


class OnStream(Bound):
    """A call on the current stream. PyTorch allocates its scratch, as it knows of graphs."""

    def __init__(self, views: Sequence[torch.Tensor], results: Results, plan: Plan) -> None:
        super().__init__(views, results)
        shapes = [tuple(view.shape) for view in views]
        schedule = plan.schedule(shapes, stored_shapes(results, plan.signature))
        if schedule.scratch_bytes:
            self._allocators.append(allocator([schedule.scratch_bytes], torch.uint8, self._device))
        self._count, self._index = len(results), self._device.index
        compatibility.warn_if_unverified(plan.signature.target)
        driver = launching.driver_for(plan.signature.target, self._index)
        self._launch = launching.Launcher(schedule, driver)
        self._is_dense = all(view.is_contiguous() and view.numel() for view in views)
        self._low_bits = [self._alignment(view) - 1 for view in views]

    def _alignment(self, view: torch.Tensor) -> int:
        """A scalar needs no wide alignment, as it is often one element of a longer tensor."""
        return CHUNK_BYTES if view.dim() else int(view.itemsize)

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        results = self._allocate()
        addresses = list(map(torch.Tensor.data_ptr, tensors + results))
        if not self._is_dense or any(map(operator.and_, addresses, self._low_bits)):
            tensors = self._readable(tensors)
            # An empty tensor has no address, and kernels may form one that they do not read.
            addresses = [tensor.data_ptr() or addresses[-1] for tensor in tensors + results]
        self._launch(addresses, torch._C._cuda_getCurrentRawStream(self._index))
        return results[: self._count]
