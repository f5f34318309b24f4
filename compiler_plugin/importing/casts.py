"""The casts of ONNX and PyTorch that IREE's importer lacks, or gives another meaning.

Element types are named as in the torch dialect, where an integer's name has its sign.
"""

from collections.abc import Callable

from iree.compiler import ir

from compiler_plugin.importing import blocks, torch_values
from compiler_plugin.importing.torch_values import element_name, option, stored_element
from compiler_plugin.ir import ops
from compiler_plugin.ir.floats import compare
from compiler_plugin.ir.values import Val, apply
from compiler_plugin.spec.formats import E8M0, MINIFLOATS

_NARROW_FLOATS = (*MINIFLOATS, E8M0)
_WIDE_FLOATS = ("f16", "bf16", "f32", "f64")
#: The types among which casts are left to IREE, which can then fold the sizes that pass through.
_ORDINARY = (*_WIDE_FLOATS, "i1", "si8", "si32", "si64")
_SATURATING_IN_PYTORCH = "f8E4M3FN"


def convert(value: Val, source: str, target: str) -> Val:
    """Convert `value` as C would: floats round or lose their fraction, and integers wrap."""
    stored, is_signed = stored_element(target), source.startswith("si")
    if source == target:
        return value
    if target == "i1":
        return compare("UNE", value.to("f32"), 0) if value.is_float else compare("ne", value, 0)
    if isinstance(ops.type_named(stored), ir.FloatType):
        if not value.is_float:
            direct = target if target in _WIDE_FLOATS else "f32"
            value = value.cast("arith.sitofp" if is_signed else "arith.uitofp", direct)
        return value.to(target)
    width = ops.type_named(target).width
    if value.is_float:
        value = value if source == "f64" else value.to("f32")
        name = "arith.fptoui" if target == "ui64" else "arith.fptosi"
        value = value.cast(name, "i32" if width < 32 else "i64")
    widens = is_signed and value.type.width < ops.type_named(stored).width
    value = value.cast("arith.extsi", stored) if widens else value.to(stored)
    if width < 8:  # each has a byte, which holds its value
        shift = "arith.shrsi" if target.startswith("si") else "arith.shrui"
        value = apply(shift, value << 8 - width, value.like(8 - width))
    return value


def mapped(
    value: ir.Value, element: str, compute: Callable[[Val], Val], user: ir.Operation
) -> ir.Value:
    """A builtin tensor that holds `compute` of each element of a torch tensor."""
    data, stored = torch_values.tensor(value, user), ops.type_named(stored_element(element))
    return blocks.elementwise(data, [], stored, lambda elements: compute(elements[0]), user)


def onnx_cast(op: ir.Operation) -> None:
    source, target = element_name(op.operands[0]), torch_values.result_element(op)
    if source in _ORDINARY and target in _ORDINARY:
        return
    saturates = bool(option(op, "saturate", 1))

    def compute(value: Val) -> Val:
        if value.is_float and target in ("si4", "ui4", "si2", "ui2"):
            return _onnx_small_integer(value.to("f32"), target)
        if target not in _NARROW_FLOATS:
            return convert(value, source, target)
        value = convert(value, source, "f32")
        if target == E8M0:
            return _onnx_e8m0(value, option(op, "round_mode", "up"), saturates)
        return (blocks.saturate(value, target) if saturates else value).to(target)

    torch_values.replace(op, mapped(op.operands[0], target, compute, op))


def torch_cast(op: ir.Operation) -> None:
    source, target = element_name(op.operands[0]), element_name(op.result)
    others = {source, target} - {*_WIDE_FLOATS}
    if others <= {*_ORDINARY} or (len(others) == 1 and others <= {*MINIFLOATS}):
        return

    def compute(value: Val) -> Val:
        if target == E8M0:
            return _exponent(convert(value, source, "f32"), "nearest").to("i8").bitcast(E8M0)
        return convert(value, source, target)

    torch_values.replace(op, mapped(op.operands[0], target, compute, op))


def reinterpret(op: ir.Operation) -> None:
    """Convert a bitcast between types of the same width, which is how MX data is often kept."""
    source, target = (stored_element(element_name(value)) for value in (op.operands[0], op.result))
    source_width, target_width = (getattr(ops.type_named(n), "width", 0) for n in (source, target))
    if source_width == target_width >= 8:
        result = mapped(op.operands[0], target, lambda value: value.bitcast(target), op)
        torch_values.replace(op, result)


def saturate_as_pytorch(module: ir.Operation) -> None:
    """Clamp before each cast to E4M3FN.

    PyTorch saturates a cast to that format and to no other, and `arith.truncf` never does.
    """
    for op in ops.walk(module, "arith.truncf"):
        if ops.element_name(op.result) == _SATURATING_IN_PYTORCH:
            with ops.before(op):
                op.operands[0] = blocks.saturate(Val(op.operands[0]), _SATURATING_IN_PYTORCH).raw


def _onnx_small_integer(value: Val, target: str) -> Val:
    """Cast a float to a two- or four-bit integer, rounding as ONNX Runtime does.

    Out of range the result is undefined, and zero in ONNX's own tests.
    """
    nearest = apply("math.round", value)
    code = convert(nearest, "f32", target)
    return compare("OEQ", convert(code, target, "f32"), nearest).select(code, 0)


def _exponent(value: Val, rounding: str) -> Val:
    """The biased exponent of an f32's magnitude, as an i32 that is 255 at most."""
    bits = value.bitcast("i32") & 2**31 - 1
    # 2^-127, the least E8M0 value, is a subnormal with the top bit of its mantissa set.
    least = 1 << 22
    bias = {"down": 0, "nearest": least, "up": 2 * least - 1}[rounding]
    return (bits <= least).select(0, apply("arith.minui", bits + bias >> 23, bits.like(255)))


def _onnx_e8m0(value: Val, rounding: str, saturates: bool) -> Val:
    code = _exponent(value, rounding)
    if saturates:
        code = compare("UNO", value, value).select(255, apply("arith.minui", code, code.like(254)))
    else:
        code = (value.bitcast("i32") & 2**31 - 1 < 1 << 22).select(255, code)
    return code.to("i8").bitcast(E8M0)
