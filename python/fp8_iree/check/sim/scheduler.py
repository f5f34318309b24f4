"""Runs decoded code on a batch of workgroups.

Every register has a row for each thread of the batch, and one numpy call does an op for all the
threads that have reached it. The others' rows are computed too and then discarded; only ops with
effects look at which threads are executing.
"""

from collections import Counter
from operator import attrgetter

import numpy as np

from fp8_iree.check.sim.code import MACHINE, Code, Edge, Registers, Segment
from fp8_iree.check.sim.errors import Fault
from fp8_iree.check.sim.machine import Machine
from fp8_iree.check.sim.types import Array

#: The steps after which a kernel counts as hung. It is far more than the largest launch needs.
MAX_STEPS = 20_000_000


class Scheduler:
    def __init__(self, code: Code, machine: Machine, registers: Registers) -> None:
        self._machine, self._registers = machine, registers
        registers[MACHINE] = machine
        #: Which threads are at the start of each segment.
        self._waiting = {code.segments[0]: machine.lanes.mask}

    def run(self) -> None:
        visits: Counter[Segment] = Counter()
        steps = 0
        while self._waiting:
            segment, mask = self._next()
            rest = self._waiting.pop(segment) ^ mask
            if rest.any():
                self._waiting[segment] = rest
            self._machine.lanes = self._machine.batch.lanes(mask)
            self._execute(segment, mask)
            self._leave(segment, mask)
            visits[segment] += len(self._machine.lanes.waves)
            steps += len(segment.steps) + 10
            if steps > MAX_STEPS:
                raise Fault(f"it has not finished after {MAX_STEPS} steps")
        for segment, waves in visits.items():
            for op, count in segment.ops.items():
                self._machine.statistics.instructions[op] += count * waves

    def _next(self) -> tuple[Segment, Array]:
        """The earliest segment that some threads can enter. A wave waits with all of its lanes."""
        machine, batch = self._machine, self._machine.batch
        blocked = np.zeros(batch.waves, bool)
        stuck: list[str] = []
        for segment in sorted(self._waiting, key=attrgetter("order")):
            mask, gate = self._waiting[segment], segment.gate
            if stuck:
                mask = mask & ~blocked.repeat(batch.wave_size)
                if not mask.any():
                    continue
            if gate is None:
                return segment, mask
            machine.lanes = lanes = batch.lanes(mask)
            try:
                passing = gate.function(*(self._registers[operand] for operand in gate.operands))
            except Fault as fault:
                raise Fault(f"{gate.op}: {fault}") from None
            blocked[lanes.waves] = True
            if passing:
                blocked[passing] = False
                return segment, mask & ~blocked.repeat(batch.wave_size)
            stuck.append(f"{batch.describe(lanes.waves[0])} waits at {gate.op}")
        raise Fault(f"deadlock: {'; '.join(stuck)}")

    def _execute(self, segment: Segment, mask: Array) -> None:
        registers = self._registers
        # Threads that are elsewhere may still need what they computed here on an earlier visit.
        earlier = (
            [(register, registers[register]) for register in segment.exports]
            if self._waiting
            else []
        )
        try:
            for call in segment.calls:
                call(registers)
        except Fault as fault:
            raise Fault(f"{segment.steps[segment.calls.index(call)].op}: {fault}") from None
        for register, old in earlier:
            registers[register] = _merge(mask, registers[register], old)

    def _leave(self, segment: Segment, mask: Array) -> None:
        registers = self._registers
        routes: list[tuple[Edge, Array]] = [(edge, mask) for edge in segment.edges]
        if len(routes) == 2:
            holds = registers[segment.condition][:, 0]
            routes = [(segment.edges[0], mask & holds), (segment.edges[1], mask & ~holds)]
            routes = [(edge, taken) for edge, taken in routes if taken.any()]
        is_everyone = not self._waiting and len(routes) == 1
        copies = [(to, registers[of], taken) for edge, taken in routes for to, of in edge.copies]
        for register, value, taken in copies:
            registers[register] = _merge(taken, value, None if is_everyone else registers[register])
        for edge, taken in routes:
            others = self._waiting.get(edge.target)
            self._waiting[edge.target] = taken if others is None else taken | others


def _merge(mask: Array, new: Array, old: Array | None) -> Array:
    return new if old is None or old is new else np.where(mask[:, None], new, old)
