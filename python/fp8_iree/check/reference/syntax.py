"""A parsed program as plain data, which the cache can hold for a machine that has no compiler."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp8_iree.compiler import cache, workers
from fp8_iree.errors import Error


@dataclass(frozen=True)
class Block:
    """A block of ops. Its values are numbered through the whole module."""

    arguments: list[int]
    #: The element type of each argument.
    elements: list[str]
    ops: list[Op]


@dataclass(frozen=True)
class Op:
    name: str
    location: str | None
    operands: list[int]
    results: list[int]
    #: The element type, and the shape with `None` for dynamic sizes, of each result.
    elements: list[str]
    shapes: list[list[int | None]]
    #: The element type of each operand.
    given: list[str]
    #: The attributes, as numbers, strings, lists and dictionaries. `reading` says what maps and
    #: constants become.
    attributes: dict[str, Any]
    blocks: list[Block]

    def unsupported(self, what: str | None = None) -> Error:
        return Error(f"the float64 reference cannot evaluate {what or self.name}", self.location)


def parse(source: bytes, name: str, target: str) -> list[Op]:
    """Parse a program, through the cache, into its module's top-level ops."""

    def read() -> bytes:
        records = workers.run("fp8_iree.check.reference.reading:read", source, name, target)
        return zlib.compress(json.dumps(records).encode())

    reader = Path(__file__).with_name("reading.py").read_bytes()
    stored = cache.fetch((name, target, reader), source, read)
    return list(map(_op, json.loads(zlib.decompress(stored))))


def _op(record: dict[str, Any]) -> Op:
    for block in record["blocks"]:
        block["ops"] = list(map(_op, block["ops"]))
    record["blocks"] = [Block(**block) for block in record["blocks"]]
    return Op(**record)
