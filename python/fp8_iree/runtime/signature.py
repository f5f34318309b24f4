"""Parses a compiled function's record: its types, its target, and its matmuls."""

from __future__ import annotations

import json
import math
import operator
import warnings
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from compiler_plugin.abi import FORMAT_VERSION
from fp8_iree.errors import ArgumentError, LoadError, SlowPathWarning, well_formed
from fp8_iree.runtime.dtypes import NIBBLE_TYPES, NUMPY_TYPES


@dataclass(frozen=True)
class ValueType:
    """The type of an argument or a result.

    `shape` is `None` for a scalar, and has `None` for dynamic sizes.
    """

    element: str
    shape: tuple[int | None, ...] | None

    @staticmethod
    def parse(entry: dict[str, Any]) -> ValueType:
        stored = entry["shape"]
        sizes = (None if size is None else operator.index(size) for size in stored or ())
        return ValueType(str(entry["element"]), None if stored is None else tuple(sizes))

    @property
    def dtype(self) -> np.dtype[Any]:
        name = "i64" if self.element == "index" and self.shape is None else self.element
        known = NUMPY_TYPES if self.shape is None else NUMPY_TYPES | NIBBLE_TYPES
        if (dtype := known.get(name.removeprefix("s"))) is None:
            raise ArgumentError(f"{self} cannot be passed to or from Python")
        return dtype

    @property
    def is_signless(self) -> bool:
        return self.element.startswith("i")

    def admits(self, shape: tuple[int, ...]) -> bool:
        wanted = self.shape or ()
        return len(shape) == len(wanted) and all(
            size in (None, given) for size, given in zip(wanted, shape, strict=True)
        )

    def holds(self, number: Any) -> bool:
        """Whether a number keeps its value in this type, but for the rounding of a float.

        MLIR's plain integers have no sign, so they take the range of either.
        """
        dtype = self.dtype
        is_nibble = dtype in NIBBLE_TYPES.values()
        if dtype.kind not in "biu" and not is_nibble:
            with np.errstate(all="ignore"):
                rounded = float(np.asarray(number).astype(dtype))
            limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
            is_too_large = abs(number) > float(limits.max) * (1 + float(limits.eps) / 2)
            saturates = is_too_large and math.isfinite(rounded)
            return math.isnan(rounded) == math.isnan(number) and not saturates
        bits = 1 if dtype.kind == "b" else 4 if is_nibble else 8 * dtype.itemsize
        least = 0 if self.element.startswith("u") else -(1 << bits - 1)
        limit = 1 << bits - self.element.startswith("s")
        return bool(least <= number < limit and number == int(number))

    def __str__(self) -> str:
        if self.shape is None:
            return self.element
        sizes = ["?" if size is None else str(size) for size in self.shape]
        return f"tensor<{'x'.join([*sizes, self.element])}>"


@dataclass(frozen=True)
class Parameter:
    """A weight that is not in the module, which reads it by name when it is loaded."""

    scope: str
    key: str
    type: ValueType

    @property
    def bits(self) -> int:
        """The bits that an element takes. IREE packs four-bit integers, and nothing else."""
        return 4 if self.type.element.endswith("i4") else 8 * self.type.dtype.itemsize

    def __str__(self) -> str:
        return f"'{self.scope}::{self.key}'" if self.scope else f"'{self.key}'"


@dataclass(frozen=True)
class Signature:
    """A compiled function's types, target and matmuls, as its record states them."""

    name: str
    location: str | None
    target: str
    #: For the CPU target, the instruction-set level that the code needs.
    cpu: str | None
    arguments: tuple[ValueType, ...]
    results: tuple[ValueType, ...]
    #: What became of each matmul and quantiser. docs/formats.md lists the fields.
    matmuls: tuple[dict[str, Any], ...]
    quantisers: tuple[dict[str, Any], ...]
    #: The parameters of the whole module, not only of this function.
    parameters: tuple[Parameter, ...]
    #: The scopes in which the module may read parameters that are not listed.
    parameter_scopes: tuple[str, ...] = ()
    attentions: tuple[dict[str, Any], ...] = ()

    @staticmethod
    @well_formed("the function's record")
    def parse(name: str, text: str) -> Signature:
        record = json.loads(text)
        if record["version"] > FORMAT_VERSION:
            raise LoadError(
                f"the module has format version {record['version']}, and this release of fp8_iree "
                f"reads up to {FORMAT_VERSION}"
            )

        def types(entries: list[dict[str, Any]]) -> tuple[ValueType, ...]:
            return tuple(map(ValueType.parse, entries))

        named = record["parameters"]
        return Signature(
            name,
            record["location"],
            record["target"],
            record.get("cpu"),
            types(record["arguments"]),
            types(record["results"]),
            tuple(record["matmuls"]),
            tuple(record["quantisers"]),
            tuple(
                Parameter(entry["scope"], entry["key"], type)
                for entry, type in zip(named, types(named), strict=True)
            ),
            tuple(record.get("parameter_scopes", ())),
            tuple(record.get("attentions", ())),
        )

    def check_count(self, given: int) -> None:
        if given != len(self.arguments):
            count = f"takes {len(self.arguments)} arguments, but was given {given}"
            raise ArgumentError(f"{self} {count}", self.location)

    @well_formed("the function's record")
    def warn_of_slow_paths(self) -> None:
        for op in (*self.matmuls, *self.quantisers, *self.attentions):
            for warning in op["warnings"]:
                warnings.warn(f"{op['location']}: {warning}", SlowPathWarning, stacklevel=5)

    def __str__(self) -> str:
        arguments, results = (
            ", ".join(map(str, types)) for types in (self.arguments, self.results)
        )
        return f"{self.name}({arguments}) -> ({results})"


def choose_function(functions: dict[str, Signature], name: str | None) -> Signature:
    """The function of this name; by default the only one, or else `main`."""
    chosen = name or (next(iter(functions)) if len(functions) == 1 else "main")
    if chosen not in functions:
        problem = f"there is no function '{name}'" if name else "say which function to call"
        raise ArgumentError(f"{problem}; the module has {', '.join(functions)}")
    return functions[chosen]
