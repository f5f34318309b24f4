"""ONNX's QuantizeLinear, DequantizeLinear and FP8 casts as linalg.

IREE's importer has no blocks, ignores `saturate`, and hides FP8 operands from `raise`.
"""

from iree.compiler import ir

from compiler_plugin.formats import E8M0, MINIFLOATS
from compiler_plugin.importing import blocks, torch_values
from compiler_plugin.importing.blocks import Blocked, Step
from compiler_plugin.ir import constants, ops
from compiler_plugin.ir.values import Val, apply

#: `TensorProto.DataType`s that the `precision` attribute may name.
_PRECISIONS = {1: "f32", 10: "f16", 16: "bf16"}
_QUANTISED = (*MINIFLOATS, "i8", "i16", "i32")


def quantize(op: ir.Operation) -> None:
    element = _quantised_element(op.result, op)
    data, parameters = _operands(op)
    unsigned = torch_values.is_unsigned(op.result.type)
    width = ops.type_named(torch_values.element_name(op.result)).width
    scale_type = ops.element_name(parameters[0].tensor).replace(E8M0, "f32")
    precision = _PRECISIONS.get(_option(op, "precision", 0), scale_type)
    if precision not in _PRECISIONS.values():
        raise ops.error_at(op, f"a scale must be f32, f16 or bf16, not {scale_type}")

    def compute(elements: list[Val]) -> Val:
        value, scale, *zero_point = elements
        value = apply("arith.divf", _float(value, precision), _float(scale, precision)).to("f32")
        if str(element) not in MINIFLOATS:
            value = apply("math.roundeven", value)
        if zero_point:
            value += _float(zero_point[0], "f32", unsigned)
        if str(element) in MINIFLOATS:
            return _to_fp8(value, str(element), op)
        low = 0 if unsigned else -(1 << width - 1)
        value = blocks.clamp(value, low, low + (1 << width) - 1)
        return value.cast("arith.fptosi", "i32").to(str(element))

    torch_values.replace(op, blocks.elementwise(data, parameters, element, compute, op))


def dequantize(op: ir.Operation) -> None:
    _quantised_element(op.operands[0], op)
    data, parameters = _operands(op)
    unsigned = torch_values.is_unsigned(op.operands[0].type)
    element = torch_values.builtin_type(op.result.type, op).element_type

    def compute(elements: list[Val]) -> Val:
        value, scale, *zero_point = elements
        value = _float(value, "f32", unsigned)
        if zero_point:
            value -= _float(zero_point[0], "f32", unsigned)
        return (value * scale.to("f32")).to(str(element))

    torch_values.replace(op, blocks.elementwise(data, parameters, element, compute, op))


def cast(op: ir.Operation) -> None:
    """Casts to narrow floats, and from them to other floats. The rest are IREE's."""
    source, target = op.operands[0], op.result
    given, wanted = map(torch_values.element_name, (source, target))
    if wanted in ("si4", "ui4", E8M0):
        raise ops.error_at(op, f"a cast to {wanted} is not supported")
    if given not in (*MINIFLOATS, E8M0) and wanted not in MINIFLOATS:
        return
    element = torch_values.builtin_type(target.type, op).element_type
    if not isinstance(element, ir.FloatType):
        return

    def compute(elements: list[Val]) -> Val:
        value = _float(elements[0], "f32", torch_values.is_unsigned(source.type))
        return (
            _to_fp8(value, str(element), op)
            if str(element) in MINIFLOATS
            else value.to(str(element))
        )

    data = torch_values.tensor(source, op)
    torch_values.replace(op, blocks.elementwise(data, [], element, compute, op))


def _option(op: ir.Operation, name: str, default: int) -> int:
    attribute = ops.attributes_of(op).get(f"torch.onnx.{name}")
    return default if attribute is None else int(attribute.value)


def _quantised_element(value: ir.Value, op: ir.Operation) -> ir.Type:
    element = torch_values.builtin_type(value.type, op).element_type
    if str(element) not in _QUANTISED:
        kinds = "FP8, FP4 and integers of 4 to 32 bits"
        raise ops.error_at(op, f"{torch_values.operator_name(op)} takes {kinds}, not {element}")
    return element


def _float(value: Val, element: str, unsigned: bool = False) -> Val:
    if value.is_float:
        return value.to(element)
    return value.cast(
        "arith.uitofp" if unsigned or value.type.width == 1 else "arith.sitofp", element
    )


def _to_fp8(value: Val, format: str, op: ir.Operation) -> Val:
    return (blocks.saturate(value, format) if _option(op, "saturate", 1) else value).to(format)


def _operands(op: ir.Operation) -> tuple[ir.Value, list[Blocked]]:
    """The data; and its scale, with its zero point unless that is known to be zero."""
    if len(op.operands) < 2:
        raise ops.error_at(op, f"{torch_values.operator_name(op)} needs a scale")
    given = [*op.operands[:2], *(each for each in op.operands[2:3] if not _is_zero(each))]
    data, *parameters = (torch_values.tensor(each, op) for each in given)
    names = ("the scale", "the zero point")
    return data, [_covering(data, *pair, op) for pair in zip(names, parameters, strict=False)]


def _covering(data: ir.Value, name: str, parameter: ir.Value, op: ir.Operation) -> Blocked:
    rank, axis, block = data.type.rank, _option(op, "axis", 1), _option(op, "block_size", 0)
    if blocks.is_single(parameter):
        return Blocked.scalar(name, parameter)
    if not -rank <= axis < rank or block < 0:
        raise ops.error_at(op, f"axis {axis} with block_size {block} does not fit {data.type}")
    axis %= rank
    steps: list[Step] = [(loop, block if loop == axis else 1) for loop in range(rank)]
    return Blocked(name, parameter, steps if block else [(axis, 1)])


def _is_zero(zero_point: ir.Value) -> bool:
    if torch_values.is_none(zero_point):
        return True
    op = ops.producer(zero_point, "torch.operator")
    if op is None or torch_values.operator_name(op) != "onnx.Constant":
        return False
    value = ops.attributes_of(op).get("torch.onnx.value")
    return value is not None and constants.is_all_zero_bits(value)
