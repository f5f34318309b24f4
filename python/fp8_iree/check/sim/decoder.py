"""Turns an `llvm.func` into `Code`, once, so that running it never touches the IR.

Most ops of a lowered kernel only move elements into and out of vectors and structs. Those are
resolved here and cost nothing later: a vector is put together only if something computes on it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
from iree.compiler import ir

from fp8_iree.check.sim import types
from fp8_iree.check.sim.chips import Chip
from fp8_iree.check.sim.code import MACHINE, Code, Edge, Segment, Step
from fp8_iree.check.sim.errors import Fault
from fp8_iree.check.sim.flow import in_flow_order
from fp8_iree.check.sim.types import Array, Position, Type


@dataclass(frozen=True, slots=True)
class Element:
    register: int
    index: int


#: Where a value is: in a register, in one column of a register, or element by element.
Symbol = int | Element | tuple[int | Element, ...]
#: A struct or an array.
Aggregate = dict[Position, Symbol]


class Op:
    """An operation, with its operands as symbols."""

    def __init__(self, raw: ir.Operation, name: str, operands: list[Any]) -> None:
        self.raw, self.name, self.operands = raw, name, operands

    @property
    def type(self) -> Type:
        return types.parse(str(self.raw.result.type))

    def operand_type(self, number: int) -> Type:
        return types.parse(str(self.raw.operands[number].type))

    def has(self, attribute: str) -> bool:
        """Whether the attribute is there, and is not `false`."""
        return attribute in self.raw.attributes and str(self.raw.attributes[attribute]) != "false"

    def integer(self, attribute: str, default: int = 0) -> int:
        attributes = self.raw.attributes
        return int(attributes[attribute].value) if attribute in attributes else default

    def word(self, attribute: str, default: str = "") -> str:
        """What an attribute such as `#nvvm.mma_type<e4m3>` has in its brackets."""
        text = str(self.raw.attributes[attribute]) if attribute in self.raw.attributes else default
        return text.partition("<")[2].removesuffix(">") or text

    def operand_groups(self) -> list[list[Any]]:
        """The operands of an op that has several variadic lists of them, by list."""
        remaining = iter(self.operands)
        sizes = self.raw.attributes["operandSegmentSizes"]
        return [[next(remaining) for _ in range(size)] for size in sizes]

    def require(self, condition: object, what: str) -> None:
        if not condition:
            raise Fault(f"{what} is unknown to the simulator")


#: A function that emits an op's steps, and gives its result if it has one.
Rule = Callable[["Decoder", Op], Symbol | Aggregate | None]
R = TypeVar("R", bound=Rule)

_RULES: list[tuple[re.Pattern[str], Rule]] = []


def decodes(*patterns: str) -> Callable[[R], R]:
    """Make a function the rule for these op names, in which `*` stands for anything."""

    def register(rule: R) -> R:
        for pattern in patterns:
            _RULES.append((re.compile(re.escape(pattern).replace(r"\*", ".*")), rule))
        return rule

    return register


@cache
def _rule_for(name: str) -> Rule:
    for pattern, rule in _RULES:
        if pattern.fullmatch(name):
            return rule
    raise Fault("this op is unknown to the simulator")


class Decoder:
    """Decodes one function. The rules of ops call its methods to emit their steps."""

    def __init__(self, chip: Chip, addresses: Mapping[str, int]) -> None:
        self.chip = chip
        #: The address of each of the module's global variables.
        self.addresses = addresses
        self._registers: list[Any] = [None]
        self._homes: dict[int, Segment] = {}
        self._symbols: dict[ir.Value, Any] = {}
        self._entries: dict[ir.Block, Segment] = {}
        self._segments: list[Segment] = []
        self._shared: dict[Hashable, int] = {}
        self._op = ""

    def decode(self, function: ir.Operation) -> Code:
        blocks = in_flow_order(function.regions[0])
        for number, block in enumerate(blocks):
            self._entries[block] = Segment((number, 0))
            for argument in block.arguments:
                members = {at: self._new_register() for at in types.leaves(str(argument.type))}
                self._symbols[argument] = members.get((), members)
        for block in blocks:
            self._begin(self._entries[block])
            for view in block.operations:
                self._decode(view.operation)
        self._join_back_edges()
        parameters = [self._symbols[argument] for argument in blocks[0].arguments]
        return Code(self._segments, self._registers, parameters)

    def _join_back_edges(self) -> None:
        """Give each loop one latch, so that diverged lanes meet before any starts a new trip."""
        loops: dict[Segment, list[tuple[Segment, Edge]]] = {}
        for segment in self._segments:
            for edge in segment.edges:
                if edge.target.order <= segment.order:
                    loops.setdefault(edge.target, []).append((segment, edge))
        for header, ways in loops.items():
            if len(ways) > 1:
                block, part = ways[-1][0].order
                latch = Segment((block, part + 1), edges=[Edge(header)])
                for _, edge in ways:
                    edge.target = latch

    def _decode(self, raw: ir.Operation) -> None:
        self._op = name = raw.name
        try:
            rule = _rule_for(name)
            self.segment.ops[name] += 1
            result = rule(self, Op(raw, name, [self._symbols[operand] for operand in raw.operands]))
        except Fault as fault:
            raise Fault(f"{name}: {fault}") from None
        if result is not None and len(raw.results):
            self._symbols[raw.result] = result

    def _begin(self, segment: Segment) -> None:
        self.segment = segment
        self._segments.append(segment)
        self._shared = {}

    def _new_register(self, value: Array | None = None) -> int:
        self._registers.append(value)
        return len(self._registers) - 1

    def constant(self, value: Any, dtype: Any = None) -> int:
        return self._new_register(np.asarray(value, dtype).reshape(1, -1))

    def undefined(self, type: Type) -> int:
        """An undefined value, as all ones: a NaN, or an index that is out of bounds."""
        ones = np.full(type.size, 1 if type.dtype == np.bool_ else 0xFF, np.uint8)
        return self.constant(ones.view(type.dtype))

    def known(self, symbol: Symbol) -> int | None:
        """The value of a symbol if it is an integer constant, or else `None`."""
        value = self._registers[symbol] if isinstance(symbol, int) else None
        return None if value is None else int(types.signed(value)[0, 0])

    def compute(self, function: Callable[..., Any], *operands: Symbol, move: bool = False) -> int:
        """Emit a call of `function` on the operands' arrays."""
        registers = tuple(map(self.register, operands))
        result = self._new_register()
        self._homes[result] = self.segment
        self.segment.steps.append(Step(self._op, function, result, registers, move))
        return result

    def compute_once(self, function: Callable[..., Any], *operands: Symbol) -> int:
        """Like `compute`, but emit only one call for the same function and operands."""
        key = (function, operands)
        if key not in self._shared:
            self._shared[key] = self.compute(function, *operands)
        return self._shared[key]

    def act(self, function: Callable[..., Any], *operands: Symbol) -> int:
        """Like `compute`, but pass the `Machine` as the first argument, for an op with effects."""
        return self.compute(function, MACHINE, *operands)

    def wait(self, function: Callable[..., list[int]], *operands: Symbol) -> None:
        """Hold each wave here until `function`, called as by `act`, lists it."""
        registers = (MACHINE, *map(self.register, operands))
        block, part = self.segment.order
        following = Segment((block, part + 1))
        self.segment.edges = [Edge(following)]
        self._begin(following)
        following.gate = Step(self._op, function, MACHINE, tuple(map(self.register, registers)))

    def jump(self, block: ir.Block, arguments: list[Any]) -> None:
        copies = []
        for parameter, given in zip(block.arguments, arguments, strict=True):
            target = self._symbols[parameter]
            if isinstance(target, dict):
                copies += [(target[at], self.register(given[at])) for at in target]
            else:
                copies.append((target, self.register(given)))
        self.segment.edges.append(Edge(self._entries[block], copies))

    def register(self, symbol: Symbol) -> int:
        """A register that holds the whole value, for use in the current segment."""
        if isinstance(symbol, int):
            if (home := self._homes.get(symbol, self.segment)) is not self.segment:
                home.exports.add(symbol)
            return symbol
        if symbol not in self._shared:
            self._shared[symbol] = self._assemble(
                symbol if isinstance(symbol, tuple) else (symbol,)
            )
        return self._shared[symbol]

    def _assemble(self, parts: tuple[int | Element, ...]) -> int:
        runs: list[tuple[int, int, int]] = []
        for part in parts:
            register, index = (part, 0) if isinstance(part, int) else (part.register, part.index)
            if runs and (runs[-1][0], runs[-1][2]) == (register, index):
                runs[-1] = (register, runs[-1][1], index + 1)
            else:
                runs.append((register, index, index + 1))
        spans = tuple((start, stop) for _, start, stop in runs)
        return self.compute(_joiner(spans), *(register for register, _, _ in runs), move=True)


def elements(symbol: Symbol, count: int) -> tuple[int | Element, ...]:
    if isinstance(symbol, tuple):
        return symbol
    if isinstance(symbol, Element) or count == 1:
        return (symbol,)
    return tuple(Element(symbol, index) for index in range(count))


def joined(symbols: Iterable[Symbol], count: int = 1) -> tuple[int | Element, ...]:
    """Several values, of `count` elements each, as one vector."""
    return tuple(part for symbol in symbols for part in elements(symbol, count))


def as_struct(register: int, count: int) -> Aggregate:
    """The columns of a register as the members of a struct."""
    return {(index,): Element(register, index) for index in range(count)}


@cache
def _joiner(spans: tuple[tuple[int, int], ...]) -> Callable[..., Array]:
    """A function that puts some columns of each of its arguments side by side."""
    columns = [(slice(None), slice(*span)) for span in spans]
    if len(columns) == 1:
        return lambda value: value[columns[0]]

    def join(*values: Array) -> Array:
        rows = max(map(len, values))
        pieces = [value[chosen] for value, chosen in zip(values, columns, strict=True)]
        return np.concatenate([p if len(p) == rows else p.repeat(rows, 0) for p in pieces], axis=1)

    return join
