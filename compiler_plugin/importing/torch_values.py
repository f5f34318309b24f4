"""Values of the torch dialect, for which the bindings have no classes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from iree.compiler import ir

from compiler_plugin.errors import CompileError
from compiler_plugin.importing import blocks
from compiler_plugin.ir import ops, resources, tensors
from compiler_plugin.ir.values import Int

#: The attribute that marks an ONNX node whose four-bit results stand for two-bit ones.
GIVES_TWO_BITS = "gives_two_bits"
#: An element of `torch.float4_e2m1fn_x2` is a byte that holds two codes.
PACKED = {"f4E2M1FN": "ui8"}


def operator_name(op: ir.Operation) -> str:
    """An operator's name, such as `aten.mm` or `onnx.MatMul`, even if the dialect lacks the op."""
    name: str = op.attributes["name"].value if op.name == "torch.operator" else op.name
    return name.removeprefix("torch.").removeprefix("model.")


def base_name(op: ir.Operation) -> str:
    """The operator's name without its overload, such as `aten.div` for `aten.div.Tensor_mode`."""
    return ".".join(operator_name(op).split(".")[:2])


def opset(op: ir.Operation) -> int:
    """The ONNX opset of a function, or of the one around an op. It is 0 for PyTorch's exports."""
    while op.name not in ops.FUNCTIONS:
        op = op.parent
    version = ops.attributes_of(op).get("torch.onnx_meta.opset_version")
    return 0 if version is None else int(version.value)


def arguments(op: ir.Operation, count: int) -> list[ir.Value]:
    if len(op.operands) != count or len(op.results) != 1:
        name = operator_name(op)
        raise ops.error_at(op, f"{name} takes {count} arguments and gives one result")
    return list(op.operands)


def is_none(value: ir.Value) -> bool:
    return str(value.type) == "!torch.none"


def is_tensor(value: ir.Value) -> bool:
    return str(value.type).startswith("!torch.vtensor<")


def element_name(value: ir.Value) -> str:
    """The element type with its sign, such as `ui8`, `si64`, `i1` or `f32`."""
    return element_in(value.type)


def result_element(op: ir.Operation) -> str:
    """The element type to whose range an operator must keep its result."""
    name = element_name(op.result)
    return name.replace("4", "2") if option(op, GIVES_TWO_BITS, 0) else name


def element_in(type: ir.Type) -> str:
    return str(type).rpartition(",")[2].removesuffix(">")


def with_element(type: ir.Type, element: str) -> ir.Type:
    """A `!torch.vtensor` type's shape around another element type."""
    return ops.type_named(f"{str(type).rpartition(',')[0]},{element}>")


def stored_element(element: str) -> str:
    """The builtin type that holds an element. Its integers have no sign, and 8 bits at least."""
    found = re.fullmatch(r"[su]i(\d+)", element)
    return f"i{max(int(found[1]), 8)}" if found else element


def builtin_type(type: ir.Type, user: ir.Operation | None = None) -> ir.Type:
    """The tensor type for a `!torch.vtensor`."""
    found = re.fullmatch(r"!torch\.vtensor<\[(.*)\],(\w+)>", str(type))
    if not found or found[2] == "unk":
        needs = "needs tensors of known rank and element type"
        if user is None:
            raise CompileError(f"an import {needs}, not {type}")
        raise ops.error_at(user, f"{operator_name(user)} {needs}, not {type}")
    dynamic = ir.ShapedType.get_dynamic_size()
    shape = [dynamic if size == "?" else int(size) for size in found[1].split(",") if size]
    return ir.RankedTensorType.get(shape, ops.type_named(stored_element(found[2])))


def _defined_by(op: ir.Operation) -> list[ir.Value]:
    arguments = [value for region in op.regions for block in region for value in block.arguments]
    return [*op.results, *arguments]


def has_element(module: ir.Operation, element: str) -> bool:
    """Whether any torch tensor has this element type."""
    return any(element_name(v) == element for op in ops.walk(module) for v in _defined_by(op))


def rename_elements(module: ir.Operation, names: Mapping[str, str]) -> None:
    """Give every torch tensor of one element type another."""
    pattern = re.compile(rf"(?<=\],)({'|'.join(names)})(?=>)")

    def renamed(type: ir.Type) -> ir.Type:
        text, count = pattern.subn(lambda found: names[found[0]], str(type))
        return ops.type_named(text) if count else type

    for op in ops.walk(module):
        for value in _defined_by(op):
            value.set_type(renamed(value.type))
        if "function_type" in op.attributes:
            type = op.attributes["function_type"].value
            op.attributes["function_type"] = ops.attribute(renamed(type))


def tensor(value: ir.Value, user: ir.Operation) -> ir.Value:
    return ops.create("torch_c.to_builtin_tensor", [value], [builtin_type(value.type, user)]).result


def tensor_type(shape: Sequence[Int | None], element: str) -> ir.Type:
    sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in shape)
    return ops.type_named(f"!torch.vtensor<[{sizes}],{element}>")


def wrap(builtin: ir.Value, element: str) -> ir.Value:
    """A builtin tensor as a torch one of the same shape. `element` has the sign."""
    type = tensor_type(tensors.static_shape(builtin), element)
    return ops.create("torch_c.from_builtin_tensor", [builtin], [type]).result


def replace(op: ir.Operation, *results: ir.Value) -> None:
    """Put builtin tensors in the place of a torch op's results."""
    pairs = zip(op.results, results, strict=True)
    cast = [(blocks.cast(new, builtin_type(old.type, op)), element_name(old)) for old, new in pairs]
    ops.replace(op, [wrap(*pair) for pair in cast])


def option(op: ir.Operation, name: str, default: Any) -> Any:
    """An ONNX operator's attribute: a number, a string or a list of them."""
    attribute = ops.attributes_of(op).get(f"torch.onnx.{name}")
    if isinstance(attribute, ir.ArrayAttr):
        return [item.value for item in attribute]
    return default if attribute is None else attribute.value


def optional_operands(op: ir.Operation, count: int) -> list[ir.Value | None]:
    """`count` operands, with `None` for those that an ONNX node leaves out."""
    given = [None if is_none(operand) else operand for operand in op.operands]
    return [*given, *[None] * count][:count]


def onnx_operator(
    name: str, operands: Sequence[ir.Value], type: ir.Type, like: ir.Operation | None = None
) -> ir.Value:
    """A new ONNX operator with one result, and with the attributes of `like` if that is given."""
    attributes = {**(ops.attributes_of(like) if like else {}), "name": f"onnx.{name}"}
    return ops.create("torch.operator", operands, [type], **attributes).result


def constant(value: ir.Value, user: ir.Operation) -> int:
    op = ops.producer(value, "torch.constant.int", "torch.constant.bool")
    if op is None:
        raise ops.error_at(user, f"the options of {operator_name(user)} must be constants")
    return int(op.attributes["value"].value)


def integers(value: ir.Value) -> list[int] | None:
    """The elements of a tensor of 64-bit integers, if it is an ONNX constant."""
    op = ops.producer(value, "torch.operator")
    data = op and ops.attributes_of(op).get("torch.onnx.value")
    if isinstance(data, ir.DenseIntElementsAttr):
        return list(data)
    if str(value.type).startswith("!torch.vtensor<[0]"):
        return []
    blob = None if data is None else resources.data_of(data)
    return None if blob is None else list(blob.cast("q"))


def items(value: ir.Value, user: ir.Operation) -> Sequence[ir.Value]:
    op = ops.producer(value, "torch.prim.ListConstruct")
    if op is None:
        raise ops.error_at(user, f"the lists given to {operator_name(user)} must be literal")
    return list(op.operands)


def new_list(values: Sequence[ir.Value], like: ir.Value) -> ir.Value:
    """A list that can take the place of `like`, whatever the types of the tensors in it."""
    kind = "optional<vtensor>" if "optional" in str(like.type) else "vtensor"
    type = ops.type_named(f"!torch.list<{kind}>")
    return ops.create("torch.prim.ListConstruct", values, [type]).result
