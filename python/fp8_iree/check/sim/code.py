"""A decoded kernel: straight runs of Python calls on numbered registers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any

Registers = list[Any]

#: The register that holds the `Machine`.
MACHINE = 0


@dataclass(slots=True)
class Step:
    """One call of a Python function on registers, into a result register."""

    #: The name of the op that the step is, or is a part of.
    op: str
    function: Callable[..., Any]
    result: int
    operands: tuple[int, ...]
    #: Whether the step only passes its operands on, as register allocation would do for free.
    is_move: bool = False

    def bind(self) -> Callable[[Registers], None]:
        function, result = self.function, self.result
        if len(self.operands) == 1:
            (only,) = self.operands

            def run(registers: Registers) -> None:
                registers[result] = function(registers[only])

        else:
            fetch = itemgetter(*self.operands)

            def run(registers: Registers) -> None:
                registers[result] = function(*fetch(registers))

        return run


@dataclass
class Edge:
    target: Segment
    #: The registers to copy along the edge, as (block argument, value).
    copies: list[tuple[int, int]] = field(default_factory=list)


@dataclass(eq=False)
class Segment:
    """A basic block, or the part of one between two waits."""

    #: The segment's place in the program. Diverged threads reconverge because the earliest segment
    #: runs first.
    order: tuple[int, int]
    #: A wait at the segment's start: a step that lists the waves that may enter.
    gate: Step | None = None
    steps: list[Step] = field(default_factory=list)
    #: The successors: none to return, one to jump, or two to choose between by `condition`.
    edges: list[Edge] = field(default_factory=list)
    condition: int = MACHINE
    #: The registers that this segment writes and other segments read.
    exports: set[int] = field(default_factory=set)
    ops: Counter[str] = field(default_factory=Counter)

    @cached_property
    def calls(self) -> list[Callable[[Registers], None]]:
        return [step.bind() for step in self.steps]


@dataclass
class Code:
    #: The kernel's segments, of which the first is the entry.
    segments: list[Segment]
    #: The registers' initial values: constants, and `None` elsewhere.
    registers: Registers
    parameters: list[int]
