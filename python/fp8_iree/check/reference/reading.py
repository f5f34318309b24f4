"""Reads MLIR into the plain data of `syntax`. No other part of the reference needs a compiler."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from iree.compiler import ir

from compiler_plugin import parsing
from compiler_plugin.ir import ops
from compiler_plugin.passes.import_models import Import
from compiler_plugin.passes.lower_to_linalg import expand_all_but_matmuls
from compiler_plugin.targets import find_target
from fp8_iree.runtime.dtypes import NUMPY_TYPES

_AFFINE_OPERATORS = {
    ir.AffineAddExpr: "add",
    ir.AffineMulExpr: "mul",
    ir.AffineModExpr: "mod",
    ir.AffineFloorDivExpr: "floordiv",
    ir.AffineCeilDivExpr: "ceildiv",
}


def read(source: bytes, name: str, target: str) -> list[dict[str, Any]]:
    with parsing.parsed(source, name) as module:
        Import(find_target(target)).run(module)
        expand_all_but_matmuls(module)
        # MLIR itself knows what each named op means.
        ops.run_upstream(module, "linalg-generalize-named-ops")
        return list(map(_Reader(module).op, ops.children(ops.body(module))))


@dataclass
class _Reader:
    module: ir.Operation
    numbers: dict[ir.Value, int] = field(default_factory=lambda: defaultdict(count().__next__))

    def op(self, op: ir.Operation) -> dict[str, Any]:
        shapes = [getattr(result.type, "shape", []) for result in op.results]
        return {
            "name": op.name,
            "location": ops.describe_location(op.location),
            "operands": [self.numbers[operand] for operand in op.operands],
            "results": [self.numbers[result] for result in op.results],
            "elements": list(map(ops.element_name, op.results)),
            "shapes": [[None if size < 0 else size for size in shape] for shape in shapes],
            "given": list(map(ops.element_name, op.operands)),
            "attributes": {name: self.attribute(op.attributes[name]) for name in op.attributes},
            "blocks": [self.block(block) for region in op.regions for block in region],
        }

    def block(self, block: ir.Block) -> dict[str, Any]:
        return {
            "arguments": [self.numbers[argument] for argument in block.arguments],
            "elements": list(map(ops.element_name, block.arguments)),
            "ops": list(map(self.op, ops.children(block))),
        }

    def attribute(self, attribute: ir.Attribute) -> Any:
        match attribute:
            case ir.BoolAttr() | ir.IntegerAttr() | ir.FloatAttr() | ir.StringAttr():
                return attribute.value
            case ir.FlatSymbolRefAttr():
                return attribute.value
            case ir.DenseI32ArrayAttr() | ir.DenseI64ArrayAttr():
                return list(attribute)
            case ir.ArrayAttr():
                return list(map(self.attribute, attribute))
            case ir.DictAttr():
                return {entry.name: self.attribute(entry.attr) for entry in attribute}
            case ir.AffineMapAttr():
                return [_affine(expr, attribute.value.n_dims) for expr in attribute.value.results]
        text = str(attribute)
        if text.startswith(("dense<", "dense_resource<")):
            element = str(attribute.type.element_type).replace("index", "i64")
            # an i4 attribute has a byte for each element
            if element == "i4" and text.startswith("dense<"):
                data = self._bytes(text, NUMPY_TYPES["i8"])
                return {"hex": data, "element": "i8", "shape": attribute.type.shape}
            if element in NUMPY_TYPES:
                data = self._bytes(text, NUMPY_TYPES[element])
                return {"hex": data, "element": element, "shape": attribute.type.shape}
        return text

    def _bytes(self, text: str, dtype: np.dtype[Any]) -> str:
        """A constant's bytes in hex.

        The bindings give no access to FP8 or bf16 constants, but their text is exact.
        """
        content = text[text.index("<") + 1 : text.index(">")]
        if text.startswith("dense_resource"):
            # A blob starts with four bytes that give its alignment.
            pattern = rf'\s{re.escape(content)}: "0x[0-9A-F]{{8}}([0-9A-F]*)"'
            blob = re.search(pattern, self.module.get_asm())
            return blob[1] if blob else ""
        if content.startswith('"0x'):
            return content[3:-1]
        return b"".join(_literal(token, dtype) for token in re.findall(r"[^][, ]+", content)).hex()


def _literal(text: str, dtype: np.dtype[Any]) -> bytes:
    if text in ("true", "false"):
        return bytes([text == "true"])
    if text.startswith("0x") or dtype.kind in "iu":
        return (int(text, 0) % (1 << 8 * dtype.itemsize)).to_bytes(dtype.itemsize, "little")
    return np.array(float(text)).astype(dtype).tobytes()


def _affine(expr: ir.AffineExpr, dimensions: int) -> list[Any]:
    """An expression as `["input", position]`, `["constant", value]` or `[op, left, right]`."""
    match expr:
        case ir.AffineDimExpr():
            return ["input", expr.position]
        case ir.AffineSymbolExpr():
            return ["input", dimensions + expr.position]
        case ir.AffineConstantExpr():
            return ["constant", expr.value]
    operands = (_affine(side, dimensions) for side in (expr.lhs, expr.rhs))
    return [_AFFINE_OPERATORS[type(expr)], *operands]
