"""ONNX's QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear as linalg.

IREE's importer has no blocks, ignores `saturate`, and hides FP8 operands from `raise`.
"""

from iree.compiler import ir

from compiler_plugin.importing import blocks, casts, torch_values
from compiler_plugin.importing.blocks import Blocked, Step
from compiler_plugin.importing.torch_values import option
from compiler_plugin.ir import constants, ops, tensors
from compiler_plugin.ir.floats import compare
from compiler_plugin.ir.values import Val, apply
from compiler_plugin.spec.formats import E8M0, MINIFLOATS

#: `TensorProto.DataType`s that the `precision` attribute may name.
_PRECISIONS = {1: "f32", 10: "f16", 16: "bf16"}
_QUANTISED = (*MINIFLOATS, "i8", "i16", "i32")


def quantize(op: ir.Operation) -> None:
    element, name = _quantised_element(op.result, op), torch_values.result_element(op)
    data, parameters = _operands(op)
    scale_type = ops.element_name(parameters[0].tensor).replace(E8M0, "f32")
    precision = _PRECISIONS.get(option(op, "precision", 0), scale_type)
    if precision not in _PRECISIONS.values():
        raise ops.error_at(op, f"a scale must be f32, f16 or bf16, not {scale_type}")
    given, saturates = torch_values.element_name(op.operands[0]), option(op, "saturate", 1)

    def compute(elements: list[Val]) -> Val:
        value, scale, *zero_point = elements
        value = apply("arith.divf", casts.convert(value, given, precision), scale.to(precision))
        return to_code(value.to("f32"), name, next(iter(zero_point), None), saturates)

    torch_values.replace(op, blocks.elementwise(data, parameters, element, compute, op))


def to_code(value: Val, element: str, zero_point: Val | None = None, saturates: bool = True) -> Val:
    """The code of type `element` for an f32 that is already divided by its scale."""
    if element not in MINIFLOATS:
        value = apply("math.roundeven", value)
    if zero_point is not None:
        value += casts.convert(zero_point, element, "f32")
    if element in MINIFLOATS:
        return (blocks.saturate(value, element) if saturates else value).to(element)
    width = ops.type_named(element).width
    low = 0 if element.startswith("u") else -(1 << width - 1)
    # The largest i32 would round up as an f32, and then overflow.
    high = min(low + (1 << width) - 1, 2**31 - 128)
    code = blocks.clamp(value, low, high).cast("arith.fptosi", "i32")
    return code.to(torch_values.stored_element(element))


def dequantize(op: ir.Operation) -> None:
    _quantised_element(op.operands[0], op)
    data, parameters = _operands(op)
    given = torch_values.element_name(op.operands[0])
    element = torch_values.builtin_type(op.result.type, op).element_type

    def compute(elements: list[Val]) -> Val:
        value, scale, *zero_point = elements
        value = casts.convert(value, given, "f32")
        if zero_point:
            value -= casts.convert(zero_point[0], given, "f32")
        return (value * scale.to("f32")).to(str(element))

    torch_values.replace(op, blocks.elementwise(data, parameters, element, compute, op))


def quantize_dynamically(op: ir.Operation) -> None:
    """Convert DynamicQuantizeLinear, to unsigned bytes that span the data's range and zero."""
    data = torch_values.tensor(op.operands[0], op)
    f32, i8 = ops.type_named("f32"), ops.type_named("i8")
    low, high = (_extreme(data, name) for name in ("arith.minimumf", "arith.maximumf"))

    def step(ends: list[Val]) -> Val:
        span = ends[0] - ends[1]
        return compare("OEQ", span, 0).select(1, apply("arith.divf", span, span.like(255)))

    def code(elements: list[Val]) -> Val:
        return to_code(apply("arith.divf", *elements[:2]), "ui8", next(iter(elements[2:]), None))

    def offset(elements: list[Val]) -> Val:
        return code([apply("arith.negf", elements[0]), elements[1]])

    scale = Blocked.scalar(
        "the scale", blocks.elementwise(high, [Blocked.scalar("low", low)], f32, step, op)
    )
    zero_point = Blocked.scalar("the zero point", blocks.elementwise(low, [scale], i8, offset, op))
    codes = blocks.elementwise(data, [scale, zero_point], i8, code, op)
    torch_values.replace(op, codes, scale.tensor, zero_point.tensor)


def _extreme(data: ir.Value, combiner: str) -> ir.Value:
    """The least or the greatest of zero and all the elements, as a tensor of no dimensions."""
    rank = data.type.rank
    return tensors.generic(
        [(data, ir.AffineMap.get_identity(rank))],
        [(tensors.zeros([], data.type.element_type), ir.AffineMap.get(rank, 0, []))],
        lambda elements: [apply(combiner, *elements)],
        reductions=rank,
    )[0]


def _quantised_element(value: ir.Value, op: ir.Operation) -> ir.Type:
    element = torch_values.builtin_type(value.type, op).element_type
    if str(element) not in _QUANTISED:
        kinds = "FP8, FP4 and integers of 4 to 32 bits"
        raise ops.error_at(op, f"{torch_values.operator_name(op)} takes {kinds}, not {element}")
    return element


def _operands(op: ir.Operation) -> tuple[ir.Value, list[Blocked]]:
    """A node's data, and its scale with its zero point unless that is known to be zero."""
    if len(op.operands) < 2:
        raise ops.error_at(op, f"{torch_values.operator_name(op)} needs a scale")
    given = [*op.operands[:2], *(operand for operand in op.operands[2:3] if not is_zero(operand))]
    data, *parameters = (torch_values.tensor(operand, op) for operand in given)
    names = ("the scale", "the zero point")
    return data, [_covering(data, *pair, op) for pair in zip(names, parameters, strict=False)]


def _covering(data: ir.Value, name: str, parameter: ir.Value, op: ir.Operation) -> Blocked:
    rank, axis, block = data.type.rank, option(op, "axis", 1), option(op, "block_size", 0)
    if blocks.is_single(parameter):
        return Blocked.scalar(name, parameter)
    if not -rank <= axis < rank or block < 0:
        raise ops.error_at(op, f"axis {axis} with block_size {block} does not fit {data.type}")
    axis %= rank
    steps: list[Step] = [(loop, block if loop == axis else 1) for loop in range(rank)]
    return Blocked(name, parameter, steps if block else [(axis, 1)])


def is_zero(zero_point: ir.Value) -> bool:
    if torch_values.is_none(zero_point):
        return True
    op = ops.producer(zero_point, "torch.operator")
    if op is None or torch_values.operator_name(op) != "onnx.Constant":
        return False
    value = ops.attributes_of(op).get("torch.onnx.value")
    return value is not None and constants.is_all_zero_bits(value)
