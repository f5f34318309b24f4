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
    #: The name of the op that it is, or is a part of.
    op: str
    function: Callable[..., Any]
    result: int
    operands: tuple[int, ...]
    #: Whether it only passes its operands on, as a compiler's choice of registers would.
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
    #: (block argument, value)
    copies: list[tuple[int, int]] = field(default_factory=list)


@dataclass(eq=False)
class Segment:
    """A block, or the part of one between two waits."""

    #: Its place in the program. Threads that have diverged meet again since the earliest go first.
    order: tuple[int, int]
    #: Gives those of the waves at its start that may enter.
    gate: Step | None = None
    steps: list[Step] = field(default_factory=list)
    #: None to return, one to jump, or two to choose between by `condition`.
    edges: list[Edge] = field(default_factory=list)
    condition: int = MACHINE
    #: The registers that it writes and other segments read.
    exports: set[int] = field(default_factory=set)
    ops: Counter[str] = field(default_factory=Counter)

    @cached_property
    def calls(self) -> list[Callable[[Registers], None]]:
        return [step.bind() for step in self.steps]


@dataclass
class Code:
    #: The entry comes first.
    segments: list[Segment]
    #: At the start: constants, and `None` elsewhere.
    registers: Registers
    parameters: list[int]
