"""Fetches the epilogue's scalars and vectors during the main loop, which hides their latency."""

from dataclasses import dataclass, replace
from functools import cache

from compiler_plugin.dialects import scaling
from compiler_plugin.dialects.scaling import Factor
from compiler_plugin.gpu.arguments import GlobalTensor
from compiler_plugin.gpu.epilogue import scaled_sums
from compiler_plugin.gpu.epilogue.epilogue import Epilogue, Reader, from_storage
from compiler_plugin.gpu.epilogue.scaling import Scale
from compiler_plugin.gpu.fragments import Fragment, first_element
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.schedule.scheduler import Work
from compiler_plugin.gpu.workgroup import Workgroup
from compiler_plugin.ir import expressions
from compiler_plugin.ir.control import any_of, rarely, when
from compiler_plugin.ir.expressions import Apply, Expr, Load
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Val, as_val, minimum, vector_type
from compiler_plugin.planning.parts.mma import WARPGROUP
from compiler_plugin.planning.tma import ROW_BYTES
from compiler_plugin.rounding import ceil_div, round_up
from compiler_plugin.spec.formats import storage_type
from compiler_plugin.spec.tensors import TensorSpec


@dataclass(frozen=True)
class EarlyInputs:
    """The epilogue's inputs, fetched early.

    Each thread holds an element or two of a vector, and later shares them through shared memory.
    """

    workgroup: Workgroup
    held: dict[Load, list[Val]]

    @staticmethod
    def fetch(workgroup: Workgroup, work: Work) -> "EarlyInputs":
        corner = {"m": work.row + workgroup.offset("m"), "n": work.column}
        arguments, held = workgroup.arguments.within(work.group), {}
        # A dispatch that only fills a workspace has no epilogue.
        for read in arguments.matmul.inputs if arguments.results else ():
            tensor = arguments.operands[read]
            if isinstance(tensor, GlobalTensor) and workgroup.plan.inputs.is_early(tensor.spec):
                starts = range(0, workgroup.plan.inputs.length(tensor.spec) or 1, WARPGROUP)
                positions = [
                    {
                        a: minimum(corner[a] + workgroup.consumer_thread + i, tensor.sizes[a] - 1)
                        for a in tensor.spec.axes
                    }
                    for i in starts
                ]
                held[read] = [
                    tensor.at(position).load(storage_type(tensor.spec.element))
                    for position in positions
                ]
            elif isinstance(tensor, GlobalTensor) and workgroup.plan.is_specialised:
                _prefetch(workgroup, work, tensor)
        return EarlyInputs(workgroup, held)

    def share(self, epilogue: Epilogue) -> Epilogue:
        """After the main loop, give `epilogue` readers for these inputs, and check its scales."""
        if not self.held:
            return epilogue
        workgroup, plan, held, is_extreme = self.workgroup, self.workgroup.plan, self.held, None
        if plan.inputs.bytes:
            # This also waits until the last tile's readers have finished.
            if (own := self._any_extreme_scale()) is None:
                workgroup.sync_warpgroup()
            else:
                is_extreme = nvidia.sync_and_vote(workgroup.wave // 4, WARPGROUP, own)
        factors = scaled_sums.separable_factors(epilogue.arguments.op.epilogue, epilogue.watch)
        if is_extreme is not None and factors:
            # With the mantissas shared in place of the scales, the epilogue needs no branch.
            def rebalance() -> tuple[Fragment, tuple[tuple[Val, ...], ...]]:
                return epilogue.sums_with_exponents(), tuple(map(self._mantissas, factors.values()))

            as_they_are = epilogue.sums, tuple(tuple(held[read]) for read in factors)
            sums, scales = rarely(nvidia.any_lane(is_extreme), rebalance, as_they_are)
            held = held | dict(zip(factors, map(list, scales), strict=True))
            watch = replace(epilogue.watch, checks_factors=False)
            return replace(epilogue, sums=sums, readers=self._readers(held), watch=watch)
        watch = replace(epilogue.watch, has_extreme_factor=is_extreme)
        return replace(epilogue, readers=self._readers(held), watch=watch)

    def _mantissas(self, factor: Factor) -> tuple[Val, ...]:
        return Scale(tuple(self._values(factor)), (), factor.divides).split()[0].values

    def _readers(self, held: dict[Load, list[Val]]) -> dict[Load, Reader]:
        workgroup, plan, readers = self.workgroup, self.workgroup.plan, {}
        start = workgroup.shared
        if plan.inputs.bytes:
            start = workgroup.region("vectors") + workgroup.consumer * plan.inputs.bytes
        for read, values in held.items():
            spec = workgroup.arguments.tensor(read).spec
            if length := plan.inputs.length(spec):
                for first, value in zip(range(0, length, WARPGROUP), values, strict=True):
                    index = workgroup.consumer_thread + first
                    with when(None if first + WARPGROUP <= length else index < length):
                        (start + index * spec.element_bytes).store(value)
                readers[read] = self._reader(start, spec)
                start += round_up(length * spec.element_bytes, 16)
            else:
                readers[read] = _constant(
                    nvidia.pinned(values[0]) if spec.bits == 32 else values[0]
                )
        if plan.inputs.bytes:
            workgroup.sync_warpgroup()
        return readers

    def _any_extreme_scale(self) -> Val | None:
        """Check the factors of `fp8.scale` here, where each value is in one thread and not in 32.

        This gives `None` unless every factor follows from the values held along one axis.
        """
        scalings = scaling.within(self.workgroup.arguments.op.epilogue)
        factors = [factor for scaled in scalings for factor in scaled.factors]
        if not all(self._is_held(factor.expr) for factor in factors):
            return None
        checks = self.workgroup.plan.checks
        return any_of(*(scaled_sums.any_extreme(s.factors, self._values, checks) for s in scalings))

    def _is_held(self, expr: Expr) -> bool:
        leaves = [node for node in expressions.nodes([expr]) if not isinstance(node, Apply)]
        reads = [leaf for leaf in leaves if isinstance(leaf, Load) and leaf in self.held]
        axes = {axis for read in reads for axis in self.workgroup.arguments.tensor(read).spec.axes}
        return len(reads) == len(leaves) and len(axes) <= 1

    def _values(self, factor: Factor) -> list[Val]:
        """The factor at each row or column whose inputs this thread holds."""

        def at(number: int) -> Val:
            def leaf(read: Expr) -> Val:
                assert isinstance(read, Load)
                held = self.held[read]
                return from_storage(held[number % len(held)], str(read.type))

            return expressions.build([factor.expr], leaf)[0]

        count = max((len(self.held[read]) for read in expressions.loads([factor.expr])), default=1)
        # Pinned, or the test moves up to the load, and holds back the main loop until that lands.
        return [nvidia.pinned(at(number)) for number in range(count)]

    def _reader(self, start: Pointer, spec: TensorSpec) -> Reader:
        layout, axis = self.workgroup.plan.mma.instruction.accumulator, "mn".index(spec.axes[0])
        own = (
            start
            + as_val(first_element(layout, self.workgroup.consumer_thread)[axis])
            * spec.element_bytes
        )
        width = layout.run(axis)

        @cache
        def load(first: int) -> list[Val]:
            type = vector_type(width, storage_type(spec.element))
            return (own + first * spec.element_bytes).load(type).elements()

        return lambda offset: load(offset[axis] // width * width)[offset[axis] % width]


def _prefetch(workgroup: Workgroup, work: Work, tensor: GlobalTensor) -> None:
    """The consumers start the tile's part of a matrix on its way to L2, a line each."""
    if len(tensor.spec.axes) < 2:
        return
    plan, (down, across) = workgroup.plan, tensor.spec.axes
    extents, step = (
        {"m": plan.tiling.tile_m, "n": plan.tiling.tile_n},
        8 * ROW_BYTES // tensor.spec.bits,
    )
    lines = ceil_div(extents[across], step)
    for first in range(0, extents[down] * lines, plan.mma.threads):
        line = workgroup.multiplying_thread + first
        offsets = {down: minimum(line // lines, extents[down] - 1), across: line % lines * step}
        position = {a: minimum(work.corner[a] + offsets[a], tensor.sizes[a] - 1) for a in offsets}
        nvidia.prefetch_to_l2(tensor.at(position))


def _constant(value: Val) -> Reader:
    return lambda offset: value
