"""Fetches the epilogue's scalars and vectors during the main loop, which hides their latency."""

from dataclasses import dataclass
from functools import cache

from compiler_plugin.formats import storage_type
from compiler_plugin.ir.control import when
from compiler_plugin.ir.expressions import Load
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Val, as_val, minimum, vector_type
from compiler_plugin.kernels.arguments import GlobalTensor
from compiler_plugin.kernels.epilogue import Reader
from compiler_plugin.kernels.fragments import first_element
from compiler_plugin.kernels.hopper.schedulers import Work
from compiler_plugin.kernels.hopper.workgroup import Workgroup
from compiler_plugin.planning.hopper_plan import WARPGROUP
from compiler_plugin.planning.problem import TensorSpec
from compiler_plugin.rounding import round_up


@dataclass(frozen=True)
class EarlyInputs:
    """Each thread holds an element or two of a vector, and then shares them through memory."""

    group: Workgroup
    held: dict[Load, list[Val]]

    @staticmethod
    def fetch(group: Workgroup, work: Work) -> "EarlyInputs":
        corner = {"m": work.row + group.group_row, "n": work.column}
        arguments, held = group.arguments.within(work.group), {}
        for read in arguments.matmul.inputs:
            tensor = arguments.operands[read]
            if isinstance(tensor, GlobalTensor) and len(tensor.spec.indexing) < 2:
                starts = range(0, group.plan.vector_length(tensor.spec) or 1, WARPGROUP)
                positions = [
                    {
                        a: minimum(corner[a] + group.group_thread + i, tensor.sizes[a] - 1)
                        for a in tensor.spec.axes
                    }
                    for i in starts
                ]
                held[read] = [
                    tensor.at(each).load(storage_type(tensor.spec.element)) for each in positions
                ]
        return EarlyInputs(group, held)

    def share(self) -> dict[Load, Reader]:
        """After the main loop: a reader for each input."""
        group, plan = self.group, self.group.plan
        readers = {
            read: _constant(value)
            for read, (value, *_) in self.held.items()
            if not group.arguments.tensor(read).spec.indexing
        }
        if not plan.vector_bytes:
            return readers
        group.sync_consumer()  # the last tile's readers have finished
        start = group.region("vectors") + group.consumer * plan.vector_bytes
        for read, values in self.held.items():
            spec = group.arguments.tensor(read).spec
            if length := plan.vector_length(spec):
                for first, value in zip(range(0, length, WARPGROUP), values, strict=True):
                    index = group.group_thread + first
                    with when(None if first + WARPGROUP <= length else index < length):
                        (start + index * spec.element_bytes).store(value)
                readers[read] = self._reader(start, spec)
                start += round_up(length * spec.element_bytes, 16)
        group.sync_consumer()
        return readers

    def _reader(self, start: Pointer, spec: TensorSpec) -> Reader:
        layout, axis = self.group.plan.instruction.accumulator, "mn".index(spec.axes[0])
        own = (
            start
            + as_val(first_element(layout, self.group.group_thread)[axis]) * spec.element_bytes
        )
        width = layout.run(axis)

        @cache
        def load(first: int) -> list[Val]:
            type = vector_type(width, storage_type(spec.element))
            return (own + first * spec.element_bytes).load(type).elements()

        return lambda offset: load(offset[axis] // width * width)[offset[axis] % width]


def _constant(value: Val) -> Reader:
    return lambda offset: value
