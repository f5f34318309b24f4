"""`store-as-bytes`: outside the kernels, FP8 tensors become i8 tensors."""

from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.formats import FLOAT8
from compiler_plugin.ir import constants, ops
from compiler_plugin.matching.tracing import BITCASTS
from compiler_plugin.passes.base import Pass
from compiler_plugin.passes.describe import FUNCTIONS

#: IREE's runtime has no element type for it, so callers pass its bytes as i8.
_UNKNOWN_TO_RUNTIME = "f8E4M3B11FNUZ"

#: Where functions, constants and globals keep a type, or data of one.
_TYPED_ATTRIBUTES = ("function_type", "type", "value", "initial_value")


@dataclass(frozen=True)
class StoreAsBytes(Pass):
    """After `lower-casts` nothing computes on FP8, and IREE handles bytes on every target."""

    name = "store-as-bytes"

    def run(self, module: ir.Operation) -> None:
        for op in ops.walk_host(module):
            if op.name in FUNCTIONS:
                _keep_external_types(op)
            with op.location:
                _retype_attributes(op)
            arguments = [
                each for region in op.regions for block in region for each in block.arguments
            ]
            for value in (*op.results, *arguments):
                value.set_type(_as_bytes(value.type))
            if op.name in (*BITCASTS, "arith.bitcast") and op.operands[0].type == op.result.type:
                ops.replace(op, [op.operands[0]])
        ops.run_upstream(module, "canonicalize")


def _retype_attributes(op: ir.Operation) -> None:
    for name in filter(op.attributes.__contains__, _TYPED_ATTRIBUTES):
        attribute = op.attributes[name]
        if isinstance(attribute, ir.TypeAttr):
            op.attributes[name] = ops.attribute(_as_bytes(attribute.value))
        elif _as_bytes(attribute.type) != attribute.type:
            op.attributes[name] = constants.as_bytes(attribute)


def _as_bytes(type: ir.Type) -> ir.Type:
    if isinstance(type, ir.FunctionType):
        return ir.FunctionType.get(
            list(map(_as_bytes, type.inputs)), list(map(_as_bytes, type.results))
        )
    return (
        ops.with_element(type, ops.type_named("i8"))
        if str(ops.element_of(type)) in FLOAT8
        else type
    )


def _keep_external_types(function: ir.Operation) -> None:
    """Callers still pass, and get back, buffers that are labelled FP8."""
    type = function.attributes["function_type"].value
    for name, types in (("arg_attrs", type.inputs), ("res_attrs", type.results)):
        existing = ops.attributes_of(function).get(name, [()] * len(types))
        tables = [{each.name: each.attr for each in table} for table in existing]
        for table, each in zip(tables, types, strict=True):
            is_fp8_tensor = isinstance(each, ir.RankedTensorType) and _as_bytes(each) != each
            if is_fp8_tensor and str(each.element_type) != _UNKNOWN_TO_RUNTIME:
                table.setdefault("iree.abi.encoding", each)
        if any(tables):
            function.attributes[name] = ops.attribute(tables)
