"""Evaluates a launch plan for given sizes, to a list of commands. docs/formats.md describes it."""

import base64
import json
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from compiler_plugin.abi import LAUNCH_PLAN_VERSION
from compiler_plugin.rounding import ceil_div, round_up
from fp8_iree.errors import ArgumentError, LoadError, well_formed
from fp8_iree.runtime.signature import Signature

Shape = tuple[int, ...]

#: While a plan is evaluated, buffer `i` has the address `i << _OFFSET_BITS`.
_OFFSET_BITS = 48
_SCRATCH_ALIGNMENT = 256
_WIDEST = 64
#: The number of the buffer that holds a plan's constants and globals, and outlives its calls.
GLOBALS = (1 << 15) - 1


class Place(NamedTuple):
    """An offset in a buffer. Buffers are numbered through the arguments, results and scratch."""

    buffer: int
    offset: int


@dataclass(frozen=True)
class Kernel:
    entry: str
    threads: tuple[int, ...]
    shared_bytes: int
    ptx: str
    #: Whether the kernel may start before the one before it ends, since it waits for that itself.
    overlaps: bool
    #: On AMD, where there is no PTX, the code object.
    hsaco: bytes = b""

    @staticmethod
    def parse(stored: dict[str, Any]) -> "Kernel":
        threads, hsaco = tuple(stored["threads"]), base64.b64decode(stored.get("hsaco", ""))
        fields: dict[str, Any] = {"ptx": "", **stored, "threads": threads, "hsaco": hsaco}
        return Kernel(**fields)


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, ...]
    #: The kernel's arguments are these addresses, and then the 32-bit integers of `words`.
    places: tuple[Place, ...]
    words: tuple[int, ...]


@dataclass(frozen=True)
class Fill:
    places: tuple[Place]
    size: int
    #: The pattern to fill with, and its width in bytes.
    value: int
    width: int


@dataclass(frozen=True)
class Copy:
    #: The destination, and then the source.
    places: tuple[Place, Place]
    size: int


@dataclass(frozen=True)
class Write:
    places: tuple[Place]
    data: bytes


Command = Launch | Fill | Copy | Write


@dataclass(frozen=True, eq=False)
class Schedule:
    """The commands of one call, in order, and the scratch memory that they need."""

    commands: tuple[Command, ...]
    scratch_bytes: int
    #: What must have run once on the device. Its scratch is the buffer `GLOBALS`.
    setup: "Schedule | None" = None


class Plan:
    """A launch plan: a program's kernels, and the host code that launches them."""

    @well_formed("the launch plan")
    def __init__(self, stored: bytes) -> None:
        plan = json.loads(stored)
        if plan["version"] > LAUNCH_PLAN_VERSION:
            raise LoadError(
                f"the launch plan has format version {plan['version']}, and this release of "
                f"fp8_iree reads up to {LAUNCH_PLAN_VERSION}"
            )
        self.signature = Signature.parse("main", plan["record"])
        self.blocks: list[list[dict[str, Any]]] = plan["blocks"]
        self.kernels = {name: Kernel.parse(kernel) for name, kernel in plan["kernels"].items()}
        self.slices: list[list[int]] = plan.get("slices", [])
        self._setup = _Evaluation(self, (), GLOBALS)
        for blocks in plan.get("setup", ()):
            self._setup.run(blocks, [])
        commands, size = tuple(self._setup.commands), self._setup.scratch_bytes
        self._setup_schedule = Schedule(commands, size) if size else None

    @well_formed("the launch plan")
    def schedule(self, arguments: Sequence[Shape], results: Sequence[Shape]) -> Schedule:
        """Evaluate the plan for buffers of these shapes.

        Raises unless they hold all that will be accessed.
        """
        signature, shapes = self.signature, [*arguments, *results]
        types = signature.arguments + signature.results
        if len(shapes) != len(types) or not all(map(lambda t, s: t.admits(s), types, shapes)):
            raise ArgumentError(f"{signature} does not take tensors of shapes {shapes}")
        evaluation = _Evaluation(self, shapes, len(shapes))
        evaluation.globals |= self._setup.globals
        places = [*((number, 0) for number in range(len(shapes))), *self.slices]
        evaluation.run(self.blocks, [(buffer << _OFFSET_BITS) + start for buffer, start in places])
        evaluation.keep_globals(self._setup)
        written = [
            (Place(number, 0), math.prod(shapes[number]) * types[number].dtype.itemsize)
            for number in range(len(arguments), len(shapes))
        ]
        if evaluation.results != written:
            raise ArgumentError(f"the results of {signature} do not have shapes {list(results)}")
        return Schedule(tuple(evaluation.commands), evaluation.scratch_bytes, self._setup_schedule)


def _truncating_div(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else ceil_div(a, b)


#: MLIR's `arith` ops and comparisons that read their operands as unsigned. `_SIGNED` has the rest.
_UNSIGNED: dict[str, Callable[..., int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divui": operator.floordiv,
    "remui": operator.mod,
    "ceildivui": ceil_div,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": lambda value, count: value << min(count, _WIDEST),
    "shrui": operator.rshift,
    "minui": min,
    "maxui": max,
    "align": round_up,
    "select": lambda condition, if_true, if_false: if_true if condition else if_false,
    **dict.fromkeys(("extui", "trunci", "index_castui"), int),
    **{name: getattr(operator, name[-2:]) for name in ("eq", "ne", "ult", "ule", "ugt", "uge")},
}
_SIGNED: dict[str, Callable[..., int]] = {
    "divsi": _truncating_div,
    "remsi": lambda a, b: a - b * _truncating_div(a, b),
    "floordivsi": operator.floordiv,
    "ceildivsi": ceil_div,
    "shrsi": operator.rshift,
    "minsi": min,
    "maxsi": max,
    **dict.fromkeys(("extsi", "index_cast"), int),
    **{name: getattr(operator, name[-2:]) for name in ("slt", "sle", "sgt", "sge")},
}


def _place(address: int, offset: int = 0) -> Place:
    return Place(*divmod(address + offset, 1 << _OFFSET_BITS))


class _Evaluation:
    """One run of a plan's host code, which records the commands instead of issuing them."""

    def __init__(self, plan: Plan, shapes: Sequence[Shape], scratch: int) -> None:
        self._plan, self._shapes, self._scratch = plan, shapes, scratch
        self.globals: dict[str, int] = {}
        #: The size of each allocation, by its address, and the value that each global starts with.
        self._sizes: dict[int, int] = {}
        self._initial: dict[str, int] = {}
        self.commands: list[Command] = []
        self.results: list[tuple[Place, int]] = []
        self.scratch_bytes = 0

    def run(self, blocks: list[list[dict[str, Any]]], addresses: list[int]) -> None:
        values, waiting = dict(enumerate(addresses)), dict(enumerate(blocks))
        steps = iter(waiting.pop(0))  # the blocks form no cycle, so none runs twice
        while step := next(steps, None):
            operands = [values[number] for number in step["in"]]
            if step["op"] != "jump":
                values.update(zip(step["out"], self._execute(step, operands), strict=True))
            elif all(operands):
                steps = iter(waiting.pop(step["block"]))

    def keep_globals(self, setup: "_Evaluation") -> None:
        """Copy each global that has moved to scratch back to where the next call will read it."""
        for name, value in self.globals.items():
            home = setup.globals.get(name, self._initial.get(name))
            if value != home:
                if home not in setup._sizes or self._sizes.get(value) != setup._sizes[home]:
                    raise LoadError(f"a launch plan can change only the elements of '{name}'")
                self.commands.append(Copy((_place(home), _place(value)), self._sizes[value]))

    def _execute(self, step: dict[str, Any], operands: list[int]) -> Sequence[int]:
        match step["op"], operands:
            case "constant", _:
                return [step["value"]]
            case "dim", _:
                return [self._shapes[step["argument"]][step["axis"]]]
            case "move", _:
                return operands
            case "allocate", [size]:
                start = round_up(self.scratch_bytes, _SCRATCH_ALIGNMENT)
                self.scratch_bytes = start + max(size, 1)
                self._sizes[address := (self._scratch << _OFFSET_BITS) + start] = size
                return [address]
            case "load", _:
                return [self.globals.get(step["name"], step["initial"])]
            case "store", [value]:
                self.globals[step["name"]], self._initial[step["name"]] = value, step["initial"]
            case "write", [address, offset, start, skipped, size]:
                data = base64.b64decode(step["data"])[start + skipped :][:size]
                self.commands.append(Write((_place(address, offset),), data))
            case "assert", [holds]:
                if not holds:
                    raise ArgumentError(step["message"])
            case "result", [address, size]:
                self.results.append((_place(address), size))
            case "fill", [address, offset, size, value]:
                self.commands.append(Fill((_place(address, offset),), size, value, step["width"]))
            case "copy", [to, to_offset, source, offset, size]:
                self.commands.append(Copy((_place(to, to_offset), _place(source, offset)), size))
            case "launch", [x, y, z, *rest]:
                count, kernel = step["buffers"], self._plan.kernels[step["kernel"]]
                places = tuple(map(_place, rest[:count], rest[count:]))
                if x and y and z:
                    self.commands.append(Launch(kernel, (x, y, z), places, (*rest[2 * count :],)))
            case _:
                return [_arithmetic(step, operands)]
        return []


def _arithmetic(step: dict[str, Any], operands: list[int]) -> int:
    name, (operand_bits, result_bits) = step["op"], step["bits"]
    if max(step["bits"]) > _WIDEST:
        raise LoadError(f"the launch plan has integers of more than {_WIDEST} bits")
    if name in _SIGNED:
        half = 1 << operand_bits - 1
        value = _SIGNED[name](*((operand ^ half) - half for operand in operands))
    elif name in _UNSIGNED:
        value = _UNSIGNED[name](*operands)
    else:
        raise LoadError(f"the launch plan has an unknown step, '{name}'")
    return value & (1 << int(result_bits)) - 1
