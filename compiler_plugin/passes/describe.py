"""`describe`: records each function's signature and what became of its matmuls."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from iree.compiler import ir

from compiler_plugin import report
from compiler_plugin.abi import FORMAT_VERSION, INTO_SUFFIX, REFLECTION_KEY, parameter_name
from compiler_plugin.flags import Flags
from compiler_plugin.importing import signs
from compiler_plugin.ir import ops
from compiler_plugin.passes.base import Pass
from compiler_plugin.targets import Cpu, Target

_RESERVED_NAMES = ("__init", "__deinit", "__notify")


@dataclass(frozen=True)
class Describe(Pass):
    """Put a record in each entry point's reflection table, from which the runtime works."""

    name = "describe"
    target: Target
    iree_flags: Flags = field(default_factory=Flags)
    batch_invariant: bool = False

    def run(self, module: ir.Operation) -> None:
        if not ops.entry_points(module):
            is_nested = len(ops.walk(module, "builtin.module")) > 1
            hint = " in its outermost module, and a file holds one program" * is_nested
            raise ops.error_at(module, f"the program has no public function{hint}")
        parameters: dict[str, Any] = {"parameters": list(_parameters(module))}
        if self.iree_flags.only("iree-parameter-import", "iree-parameter-export"):
            # IREE will embed some parameters or make new ones, so only their scopes are known.
            exported = [
                path.rpartition("=")[0] for path in self.iree_flags.values("iree-parameter-export")
            ]
            scopes = {*exported, *(entry["scope"] for entry in parameters["parameters"])}
            parameters = {"parameters": [], "parameter_scopes": sorted(scopes)}
        for function in ops.entry_points(module):
            _check(function)
            if function.attributes["sym_name"].value.endswith("$async"):
                continue
            type = function.attributes["function_type"].value
            if "iree.abi.stub" in function.attributes:
                types = list(map(_describe_type, _types_in_buffers(function)))
            else:
                values = zip(
                    (*type.inputs, *type.results), signs.elements_of(function), strict=True
                )
                types = [_describe_type(value) | {"element": element} for value, element in values]
            record = {
                "version": FORMAT_VERSION,
                "target": self.target.name,
                **({"cpu": self.target.model} if isinstance(self.target, Cpu) else {}),
                "location": ops.describe_location(function.location),
                "arguments": types[: len(type.inputs)],
                "results": types[len(type.inputs) :],
                **parameters,
                "matmuls": report.matmuls(function, self.target),
                "quantisers": report.quantisers(function),
                "attentions": report.attentions(function, self.options),
            }
            attributes = ops.attributes_of(function)
            table = {entry.name: entry.attr for entry in attributes.get("iree.reflection", ())}
            table[REFLECTION_KEY] = json.dumps(record, separators=(",", ":"))
            function.attributes["iree.reflection"] = ops.attribute(table)


def _check(function: ir.Operation) -> None:
    name = function.attributes["sym_name"].value
    if name in _RESERVED_NAMES or name.endswith(INTO_SUFFIX):
        raise ops.error_at(function, f"a compiled module needs the name '{name}' for itself")
    signature = function.attributes["function_type"].value
    for type in (*signature.inputs, *signature.results):
        if isinstance(type, ir.ShapedType) and not isinstance(type, ir.RankedTensorType):
            raise ops.error_at(function, f"a public function takes ranked tensors, not {type}")


def _types_in_buffers(stub: ir.Operation) -> Iterator[ir.Type]:
    """The types of the arguments and results of an entry point that IREE has already wrapped."""
    symbols, name = ir.SymbolTable(stub.parent), stub.attributes["sym_name"].value + "$async"
    block = ops.body(symbols[name].operation if name in symbols else stub)
    for value in list(block.arguments)[: len(ops.body(stub).arguments)]:
        imports = (op for op in ops.users(value) if op.name == "hal.tensor.import")
        yield next((op.attributes["target_encoding"].value for op in imports), value.type)
    for value in ops.children(block)[-1].operands:
        export = ops.producer(value, "hal.tensor.export")
        yield export.attributes["source_encoding"].value if export else value.type


def _parameters(module: ir.Operation) -> Iterator[dict[str, object]]:
    """Describe every parameter that the module reads as it loads, whichever function is called."""
    used = {op.attributes["global"].value for op in ops.walk(module, "util.global.load")}
    variables = [
        op for op in ops.walk(module, "util.global") if op.attributes["sym_name"].value in used
    ]
    values = [ops.attributes_of(op).get("initial_value") for op in variables]
    values += [op.attributes["value"] for op in ops.walk(module, "flow.tensor.constant")]
    for data in (value for value in values if value is not None):
        if not isinstance(data, ir.DenseElementsAttr) and (name := parameter_name(str(data))):
            yield {"scope": name[0], "key": name[1], **_describe_type(data.type)}


def _describe_type(type: ir.Type) -> dict[str, object]:
    is_tensor = isinstance(type, ir.RankedTensorType)
    shape = [None if size < 0 else size for size in type.shape] if is_tensor else None
    return {"element": str(type.element_type if is_tensor else type), "shape": shape}
