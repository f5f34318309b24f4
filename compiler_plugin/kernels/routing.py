"""The kernels that sort tokens by expert, gather their rows, and combine the results."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from itertools import count

from compiler_plugin.dialects import routing
from compiler_plugin.dialects.routing import NOWHERE, Routing
from compiler_plugin.gpu.arguments import Arguments, Sizes
from compiler_plugin.gpu.isa.ids import thread_id, workgroup_id
from compiler_plugin.gpu.teams import Team
from compiler_plugin.ir.control import loop, when
from compiler_plugin.ir.memory import allocate_shared
from compiler_plugin.ir.values import (
    Int,
    Val,
    as_val,
    ceil_div,
    constant,
    fma,
    minimum,
    vector_of,
    vector_type,
)
from compiler_plugin.kernels.kernel import Kernel
from compiler_plugin.spec.formats import CHUNK_BYTES, ELEMENT_BYTES, storage_type
from compiler_plugin.targets import Gpu

#: The loads of choices that each thread has in flight.
_BATCH = 4


def kernel_for(work: Routing, target: Gpu) -> Kernel:
    if work.name == routing.ROUTE:
        return _Sorting(target)
    columns = work.static_size("n") or 1 if "n" in work.axes else 1
    run = math.gcd(columns, CHUNK_BYTES // ELEMENT_BYTES[str(work.results[0].value.type)])
    return (_Gathering if work.name == routing.GATHER else _Combining)(target, run)


@dataclass(frozen=True)
class _Sorting(Kernel):
    """A counting sort with no atomics. Each workgroup finds and places one expert's choices.

    The last workgroup takes the choices that name no expert.
    """

    target: Gpu

    @property
    def threads(self) -> int:
        return 512

    def workgroups(self, sizes: Sizes) -> Int:
        return sizes["e"] + 1

    def build(self, arguments: Arguments) -> None:
        sizes, own, thread = arguments.sizes, workgroup_id(), thread_id()
        ends, tokens, places = arguments.results
        choices, stride = arguments.tensor(*arguments.op.operands), _BATCH * self.threads

        def read(first: Val) -> list[tuple[Val, Val]]:
            """Some choices' numbers and experts. Past the end, the expert is no workgroup's."""
            numbers = [first + step for step in range(0, stride, self.threads)]
            at = (choices.at({"m": 0, "k": minimum(n, sizes["s"] - 1)}) for n in numbers)
            experts = [minimum(x.load(choices.spec.element), sizes["e"]).to("i32") for x in at]
            return [
                (n, (n < sizes["s"]).select(e, -1)) for n, e in zip(numbers, experts, strict=True)
            ]

        with loop(thread, sizes["s"], stride, carry=(as_val(0), as_val(0))) as counting:
            for _, expert in read(counting.index):
                earlier, ours = counting.carry
                counting.carry = (
                    earlier + (expert < own).to("i32"),
                    ours + expert.equals(own).to("i32"),
                )
        slot_bytes = self.threads // self.target.wave_size * 4
        shared = allocate_shared(2 * slot_bytes)
        team = Team(self.target, thread, (shared + at for at in count(0, slot_bytes)))
        (_, first), (before, total) = (team.prefix_sums(n, self.threads) for n in counting.carry)
        is_expert = own < sizes["e"]
        with when(is_expert & thread.equals(0)):
            ends.at({"e": own}).store(first + total)
        with when(total > 0), loop(thread, sizes["s"], stride, carry=first + before) as placing:
            for number, expert in read(placing.index):
                with when(expert.equals(own)):
                    tokens.at({"s": placing.carry}).store(number // sizes["k"])
                    places.at({"m": 0, "k": number}).store(is_expert.select(placing.carry, NOWHERE))
                placing.carry += expert.equals(own).to("i32")


@dataclass(frozen=True)
class _ByRuns(Kernel):
    """A kernel in which each thread writes one run of neighbouring elements of a row."""

    target: Gpu
    run: int

    @property
    def threads(self) -> int:
        return 128

    @abstractmethod
    def _rows(self, sizes: Sizes) -> Int: ...

    @abstractmethod
    def _write(self, arguments: Arguments, row: Val, column: Val) -> None: ...

    def _runs_a_row(self, sizes: Sizes) -> Int:
        return sizes.get("n", 1) // self.run

    def workgroups(self, sizes: Sizes) -> Int:
        return ceil_div(self._rows(sizes) * self._runs_a_row(sizes), self.threads)

    def build(self, arguments: Arguments) -> None:
        number = workgroup_id().to("i64") * self.threads + thread_id().to("i64")
        runs = as_val(self._runs_a_row(arguments.sizes), "i64")
        row, column = (number // runs).to("i32"), (number % runs).to("i32") * self.run
        with when(row < self._rows(arguments.sizes)):
            self._write(arguments, row, column)


class _Gathering(_ByRuns):
    def _rows(self, sizes: Sizes) -> Int:
        return sizes["s"]

    def _write(self, arguments: Arguments, row: Val, column: Val) -> None:
        source, tokens = map(arguments.tensor, arguments.op.operands)
        at = source.at({"m": tokens.at({"s": row}).load("i32"), "n": column})
        values = at.load(vector_type(self.run, storage_type(source.spec.element)))
        arguments.results[0].at({"s": row, "n": column}).store(values)


class _Combining(_ByRuns):
    def _rows(self, sizes: Sizes) -> Int:
        return sizes["m"]

    def _write(self, arguments: Arguments, row: Val, column: Val) -> None:
        rows, places, weights = map(arguments.tensor, arguments.op.operands)
        element, choices = rows.spec.element, arguments.sizes["k"]
        assert isinstance(choices, int), "a token has a static number of choices"
        total = constant(0, vector_type(self.run, "f32"))
        for choice in range(choices):
            at: Sizes = {"m": row, "k": choice}
            place, weight = places.at(at).load("i32"), weights.at(at).load(weights.spec.element)
            source = rows.at({"s": place.equals(NOWHERE).select(0, place), "n": column})
            values = source.load(vector_type(self.run, element)).to("f32")
            added = fma(values, vector_of([weight.to("f32")] * self.run), total)
            total = place.equals(NOWHERE).select(total, added)
        arguments.results[0].at({"m": row, "n": column}).store(total.to(element))
