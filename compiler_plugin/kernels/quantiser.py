"""The kernel of `fp8.quantise`: the matmuls' epilogue, over a layout that suits memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar

from compiler_plugin.dialects import reductions
from compiler_plugin.gpu.arguments import Arguments, Group, Sizes
from compiler_plugin.gpu.epilogue.epilogue import Epilogue
from compiler_plugin.gpu.fragments import Fragment, first_element
from compiler_plugin.gpu.isa.ids import thread_id, workgroup_id
from compiler_plugin.gpu.teams import Team
from compiler_plugin.ir import expressions
from compiler_plugin.ir.control import loop, when
from compiler_plugin.ir.expressions import Expr, Load
from compiler_plugin.ir.memory import allocate_shared
from compiler_plugin.ir.values import Int, Val, apply, as_val, ceil_div, constant, maximum
from compiler_plugin.kernels.kernel import Kernel
from compiler_plugin.planning.quantiser_plan import QuantiserPlan
from compiler_plugin.targets import Gpu

T = TypeVar("T")


@dataclass(frozen=True)
class QuantiserKernel(Kernel):
    plan: QuantiserPlan
    target: Gpu

    @property
    def threads(self) -> int:
        return self.plan.threads

    def _grid(self, sizes: Sizes) -> list[Int]:
        spans = zip("mn", self.plan.span, strict=True)
        return [ceil_div(sizes[axis], span) if span else 1 for axis, span in spans]

    def workgroups(self, sizes: Sizes) -> Int:
        down, across = self._grid(sizes)
        return sizes.get("g", 1) * down * across

    def build(self, arguments: Arguments) -> None:
        plan, thread, total = self.plan, thread_id(), self.workgroups(arguments.sizes)
        slot_bytes = self.threads // self.target.wave_size * 4
        shared = allocate_shared(slot_bytes * max(1, len(reductions.within(arguments.op.epilogue))))
        team = Team(self.target, thread, (shared + at for at in count(0, slot_bytes)))
        # An empty result still gets one workgroup.
        with when(None if isinstance(total, int) and total else workgroup_id() < total):
            down, across = (maximum(count, 1) for count in self._grid(arguments.sizes))
            places = workgroup_id() // across, workgroup_id() % across
            if "g" in arguments.sizes:
                arguments = arguments.within(Group(places[0] // down))
                places = places[0] % down, places[1]
            row, column = (
                as_val(place * (span or 0) + own)
                for place, span, own in zip(
                    places, plan.span, first_element(plan.layout, thread), strict=True
                )
            )
            reach = plan.span[0] or plan.tile[0], plan.span[1] or plan.tile[1]
            shape = Fragment.zeros(plan.layout, *plan.tile)
            epilogue = Epilogue(arguments, shape, row, column, reach, team)
            if plan.loops:
                self._in_two_passes(epilogue)
            else:
                epilogue.store()

    def _in_two_passes(self, first: Epilogue) -> None:
        """Take the maxima in one pass, and store in a second, which reads from the cache."""
        op, found = first.arguments.op, reductions.within(first.arguments.op.epilogue)
        names = list(map(reductions.combiner_of, found))

        def gather(step: Epilogue, running: tuple[Val, ...]) -> tuple[Val, ...]:
            return tuple(map(apply, names, running, map(step.own_part, found)))

        own = self._each_tile(
            first, gather, tuple(constant(reductions.identity_of(node), "f32") for node in found)
        )
        values = list(map(first.across_team, found, own))
        scalars = [Load(value.type, value.raw, ()) for value in values]
        known: dict[Expr, Expr] = dict(zip(found, scalars, strict=True))
        arguments = replace(
            first.arguments,
            op=op.with_epilogue(expressions.substitute(op.epilogue, known)),
            operands={**first.arguments.operands, **dict(zip(scalars, values, strict=True))},
        )
        second = replace(first, arguments=arguments)
        second.store_blocks()
        if arguments.matrices:
            self._each_tile(second, lambda step, _: step.store_matrices(), None)

    def _each_tile(self, first: Epilogue, visit: Callable[[Epilogue, T], T], carry: T) -> T:
        sizes, (rows, columns), tile = first.arguments.sizes, self.plan.span, self.plan.tile
        with loop(0, rows or sizes["m"], tile[0], carry=carry) as down:
            with loop(0, columns or sizes["n"], tile[1], carry=down.carry) as across:
                step = replace(
                    first, row=first.row + down.index, column=first.column + across.index
                )
                across.carry = visit(step, across.carry)
            down.carry = across.carry
        return down.carry
