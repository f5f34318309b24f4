"""ONNX's matmuls and convolutions of quantised codes.

Each becomes the plain operator on 32-bit values from which the zero points are subtracted. `raise`
finds the codes and their zero points again, so these matmuls get kernels.
"""

from iree.compiler import ir
from iree.compiler.dialects import tensor

from compiler_plugin.importing import blocks, casts, onnx_quantisation, torch_values
from compiler_plugin.importing.blocks import Blocked
from compiler_plugin.importing.torch_values import element_name, option
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Val, apply, constant
from compiler_plugin.spec.formats import MINIFLOATS

#: By plain operator: the axis that a vector of scales or zero points follows, first in the left and
#: the right operand, and then in the result.
_AXES = {"MatMul": ((-2, -1), (-2, -1)), "Conv": ((0, 0), (0, 1))}


def integer_product(op: ir.Operation) -> None:
    """Convert MatMulInteger or ConvInteger."""
    left, right, left_zero, right_zero = torch_values.optional_operands(op, 4)
    ops.replace(op, [_sums(op, (left, left_zero), (right, right_zero))])


def quantised_product(op: ir.Operation) -> None:
    """Convert QLinearMatMul or QLinearConv."""
    left, left_scale, left_zero, right, right_scale, right_zero, scale, zero_point, bias = (
        torch_values.optional_operands(op, 9)
    )
    sums = _sums(op, (left, left_zero), (right, right_zero))
    data, (left_axis, right_axis) = torch_values.tensor(sums, op), _AXES[_plain(op)][1]
    parameters = [
        _parameter(name, value, data, axis, op)
        for name, value, axis in (
            ("the left scale", left_scale, left_axis),
            ("the right scale", right_scale, right_axis),
            ("the result's scale", scale, left_axis),
            ("the result's zero point", zero_point, left_axis),
            ("the bias", bias, right_axis),
        )
        if value is not None
    ]

    def compute(elements: list[Val]) -> Val:
        total, *scales = elements[:4]
        zero, *addend = elements[4:]
        first, second, last = (factor.to("f32") for factor in scales)
        total = casts.convert(total + addend[0] if addend else total, element_name(sums), "f32")
        value = total * apply("arith.divf", first * second, last)
        return onnx_quantisation.to_code(value, element_name(op.result), zero)

    element = torch_values.builtin_type(op.result.type, op).element_type
    torch_values.replace(op, blocks.elementwise(data, parameters, element, compute, op))


def _plain(op: ir.Operation) -> str:
    return "Conv" if "Conv" in torch_values.operator_name(op) else "MatMul"


def _sums(op: ir.Operation, *operands: tuple[ir.Value, ir.Value | None]) -> ir.Value:
    is_float = any(element_name(codes) in MINIFLOATS for codes, _ in operands)
    element = "f32" if is_float else "si32"
    left, right = (
        _centred(codes, zero_point, axis, element, op)
        for (codes, zero_point), axis in zip(operands, _AXES[_plain(op)][0], strict=True)
    )
    if _plain(op) == "MatMul":
        return torch_values.wrap(_matmul(left, right, op), element)
    type = torch_values.with_element(op.result.type, element)
    sums = torch_values.onnx_operator("Conv", [_padded(left, right, op), right], type, like=op)
    for name in {"torch.onnx.pads", "torch.onnx.auto_pad"} & set(op.attributes):
        del sums.owner.attributes[name]
    return sums


def _matmul(left: ir.Value, right: ir.Value, op: ir.Operation) -> ir.Value:
    """Build numpy's matmul. IREE's would sum 32-bit integers in 64 bits, which no kernel does."""
    k = torch_values.builtin_type(op.result.type, op).rank
    a, b = (torch_values.tensor(operand, op) for operand in (left, right))
    # A vector has no rows, or no columns. The loops are the batch's, then those, then K.
    rows, columns = a.type.rank > 1, b.type.rank > 1
    batch = k - rows - columns

    def read(name: str, matrix: ir.Value, loops: list[int]) -> Blocked:
        stacked = Blocked.broadcast(name, matrix, batch + len(loops)).steps[: -len(loops)]
        return Blocked(name, matrix, [*stacked, *((loop, 1) for loop in loops)])

    factors = [read("A", a, [batch] * rows + [k]), read("B", b, [k] + [k - 1] * columns)]
    return blocks.sum_over_last_loop(
        factors,
        blocks.extents_of(factors, k + 1),
        a.type.element_type,
        lambda elements: elements[0] * elements[1],
        op,
    )


def _padded(image: ir.Value, filters: ir.Value, op: ir.Operation) -> ir.Value:
    """A convolution's input with its padding, which IREE cannot add to integers if it is uneven."""
    data = torch_values.tensor(image, op)
    shape, windows = tensors.shape_of(data), torch_values.builtin_type(filters.type, op).shape[2:]
    rank, mode = len(windows), option(op, "auto_pad", "NOTSET")
    pads = option(op, "pads", [0] * 2 * rank)
    if mode.startswith("SAME"):
        strides, dilations = (option(op, name, [1] * rank) for name in ("strides", "dilations"))
        for axis, size in enumerate(shape[2:]):
            if isinstance(size, Val):
                raise ops.error_at(op, f"auto_pad = {mode} needs an image of a static size")
            last_start = (size - 1) // strides[axis] * strides[axis]
            total = max(last_start + (windows[axis] - 1) * dilations[axis] + 1 - size, 0)
            pads[axis] = (total + (mode == "SAME_LOWER")) // 2
            pads[rank + axis] = total - pads[axis]
    if not any(pads):
        return image
    before, after = [0, 0, *pads[:rank]], [0, 0, *pads[rank:]]
    whole = [size + (low + high) for size, low, high in zip(shape, before, after, strict=True)]
    element = data.type.element_type
    padded = tensor.pad(tensors.tensor_type(whole, element), data, [], [], before, after)
    with ops.inside(padded.owner.regions[0], *[ops.type_named("index")] * len(shape)):
        ops.create("tensor.yield", [constant(0, element).raw])
    return torch_values.wrap(padded, element_name(image))


def _centred(
    codes: ir.Value, zero_point: ir.Value | None, axis: int, element: str, op: ir.Operation
) -> ir.Value:
    data, given = torch_values.tensor(codes, op), element_name(codes)
    is_zero = zero_point is None or onnx_quantisation.is_zero(zero_point)
    others = [] if is_zero else [_parameter("a zero point", zero_point, data, axis, op)]

    def compute(elements: list[Val]) -> Val:
        code, *zero = (casts.convert(value, given, element) for value in elements)
        return code - zero[0] if zero else code

    stored = ops.type_named(torch_values.stored_element(element))
    return torch_values.wrap(blocks.elementwise(data, others, stored, compute, op), element)


def _parameter(name: str, value: ir.Value, data: ir.Value, axis: int, op: ir.Operation) -> Blocked:
    parameter, rank = torch_values.tensor(value, op), data.type.rank
    if parameter.type.rank > 1 and not blocks.is_single(parameter):
        return Blocked.broadcast(name, parameter, rank)
    return Blocked.along(name, parameter, axis % max(rank, 1))
