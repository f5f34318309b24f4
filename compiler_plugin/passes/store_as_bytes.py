"""`store-as-bytes`: outside the kernels, FP8 tensors become i8 tensors."""

from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.formats import FLOAT8
from compiler_plugin.ir import ops, tensors
from compiler_plugin.matching.tracing import BITCASTS
from compiler_plugin.passes.base import Pass
from compiler_plugin.passes.describe import FUNCTIONS

#: IREE's runtime has no element type for it, so callers pass its bytes as i8.
_UNKNOWN_TO_RUNTIME = "f8E4M3B11FNUZ"

#: Ops that name their data or its type elsewhere. They stay as they are, beside a bitcast.
_STORAGE = (
    "arith.constant",
    "flow.tensor.constant",
    "util.unfoldable_constant",
    "util.global.",
    "ml_program.global_",
)


@dataclass(frozen=True)
class StoreAsBytes(Pass):
    """After `lower-casts` nothing computes on FP8, and IREE handles bytes on every target."""

    name = "store-as-bytes"

    def run(self, module: ir.Operation) -> None:
        for op in ops.walk_host(module):
            if op.name.startswith(_STORAGE):
                _cast_around(op)
                continue
            if op.name in FUNCTIONS:
                _keep_external_types(op)
                op.attributes["function_type"] = ops.attribute(
                    _as_bytes(op.attributes["function_type"].value)
                )
            arguments = [
                each for region in op.regions for block in region for each in block.arguments
            ]
            for value in (*op.results, *arguments):
                value.set_type(_as_bytes(value.type))
            if op.name in (*BITCASTS, "arith.bitcast") and op.operands[0].type == op.result.type:
                ops.replace(op, [op.operands[0]])
        ops.run_upstream(module, "canonicalize")


def _cast_around(op: ir.Operation) -> None:
    for result in op.results:
        if _as_bytes(result.type) != result.type:
            uses = [(use.owner, use.operand_number) for use in result.uses]
            with ir.InsertionPoint.after(op), op.location:
                cast = _bitcast(result, _as_bytes(result.type), op)
            for user, number in uses:
                user.operands[number] = cast
    if op.name.endswith("store"):
        variable = ir.SymbolTable(_module_of(op))[op.attributes["global"].value]
        with ops.before(op):
            op.operands[0] = _bitcast(op.operands[0], variable.attributes["type"].value, op)


def _module_of(op: ir.Operation) -> ir.Operation:
    return op if op.name == "builtin.module" else _module_of(op.parent)


def _bitcast(value: ir.Value, type: ir.Type, storage: ir.Operation) -> ir.Value:
    if ops.element_of(value.type) == ops.element_of(type):
        return value
    is_splat = getattr(ops.attributes_of(storage).get("value"), "is_splat", False)
    if is_splat or not isinstance(type, ir.RankedTensorType):
        return ops.create("arith.bitcast", [value], [type]).result
    sizes = tensors.dynamic_sizes(tensors.shape_of(value))
    groups = ops.segments([value], sizes, sizes)
    return ops.create(
        "flow.tensor.bitcast", [value, *sizes, *sizes], [type], operandSegmentSizes=groups
    ).result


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
