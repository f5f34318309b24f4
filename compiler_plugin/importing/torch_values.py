"""Values of the torch dialect, for which the bindings have no classes."""

import re
from collections.abc import Mapping, Sequence

from iree.compiler import ir

from compiler_plugin.ir import ops


def operator_name(op: ir.Operation) -> str:
    """Such as `aten.mm` or `onnx.MatMul`, whether the dialect has an op for it or not."""
    name: str = op.attributes["name"].value if op.name == "torch.operator" else op.name
    return name.removeprefix("torch.").removeprefix("model.")


def arguments(op: ir.Operation, count: int) -> list[ir.Value]:
    if len(op.operands) != count or len(op.results) != 1:
        name = operator_name(op)
        raise ops.error_at(op, f"{name} takes {count} arguments and gives one result")
    return list(op.operands)


def is_none(value: ir.Value) -> bool:
    return str(value.type) == "!torch.none"


def element_name(value: ir.Value) -> str:
    return str(value.type).rpartition(",")[2].removesuffix(">")


def is_unsigned(type: ir.Type) -> bool:
    return re.search(r",ui\d+>$", str(type)) is not None


def builtin_type(type: ir.Type, user: ir.Operation) -> ir.Type:
    """The tensor type for a `!torch.vtensor`. Its integers have no sign, and 8 bits at least."""
    found = re.fullmatch(r"!torch\.vtensor<\[(.*)\],(?:[su](?=i))?(\w+)>", str(type))
    if not found or found[2] == "unk":
        needs = "needs tensors of known rank and element type"
        raise ops.error_at(user, f"{operator_name(user)} {needs}, not {type}")
    dynamic = ir.ShapedType.get_dynamic_size()
    shape = [dynamic if each == "?" else int(each) for each in found[1].split(",") if each]
    return ir.RankedTensorType.get(shape, ops.type_named("i8" if found[2] == "i4" else found[2]))


def rename_elements(module: ir.Operation, names: Mapping[str, str]) -> None:
    """Give every torch tensor of one element type another."""
    pattern = re.compile(rf"(?<=\],)({'|'.join(names)})(?=>)")

    def renamed(type: ir.Type) -> ir.Type:
        text, count = pattern.subn(lambda found: names[found[0]], str(type))
        return ops.type_named(text) if count else type

    for op in ops.walk(module):
        arguments = [each for region in op.regions for block in region for each in block.arguments]
        for value in (*op.results, *arguments):
            value.set_type(renamed(value.type))
        if "function_type" in op.attributes:
            type = op.attributes["function_type"].value
            op.attributes["function_type"] = ops.attribute(renamed(type))


def tensor(value: ir.Value, user: ir.Operation) -> ir.Value:
    return ops.create("torch_c.to_builtin_tensor", [value], [builtin_type(value.type, user)]).result


def replace(op: ir.Operation, result: ir.Value) -> None:
    """Put a builtin tensor in the place of a torch op's result."""
    type = builtin_type(op.result.type, op)
    if result.type != type:
        result = ops.create("tensor.cast", [result], [type]).result
    ops.replace(op, ops.create("torch_c.from_builtin_tensor", [result], [op.result.type]).results)


def constant(value: ir.Value, user: ir.Operation) -> int:
    op = ops.producer(value, "torch.constant.int", "torch.constant.bool")
    if op is None:
        raise ops.error_at(user, f"the options of {operator_name(user)} must be constants")
    return int(op.attributes["value"].value)


def items(value: ir.Value, user: ir.Operation) -> Sequence[ir.Value]:
    op = ops.producer(value, "torch.prim.ListConstruct")
    if op is None:
        raise ops.error_at(user, f"the lists given to {operator_name(user)} must be literal")
    return list(op.operands)
