"""Casts in kernels, on the chip's conversion instructions where those give the exact result."""

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import arith, nvvm

from compiler_plugin.ir import casts, ops
from compiler_plugin.ir.values import Val, apply, vector_of, vector_type
from compiler_plugin.spec.formats import Minifloat
from compiler_plugin.targets import Gpu


def encoder(target: Gpu) -> Callable[[Val, Minifloat], Val]:
    """The fastest function that equals `casts.encode`."""

    def encode(value: Val, format: Minifloat) -> Val:
        if _has_cvt(target, value, format):
            return _encode_with_cvt(value.to("f32"), format)
        return casts.encode(value, format)

    return encode


def saturate(value: Val, format: Minifloat, target: Gpu) -> Val:
    """Clamp an f32 to the format's finite range, and encode it as `casts.encode` does."""
    if _has_cvt(target, value, format):
        return _cvt(value, format)
    value = apply("arith.maximumf", value, value.like(-format.largest))
    return casts.encode(apply("arith.minimumf", value, value.like(format.largest)), format)


def _has_cvt(target: Gpu, value: Val, format: Minifloat) -> bool:
    is_fp8 = target.driver == "cuda" and format.width == 8
    native = is_fp8 and target.instructions_for(format.name, format.name)
    in_pairs = isinstance(value.type, ir.VectorType) and value.type.shape[0] % 2 == 0
    return bool(native and in_pairs and ops.element_name(value.raw) != "f64")


def _cvt(value: Val, format: Minifloat) -> Val:
    elements = value.elements()
    codes = []
    for low, high in zip(elements[::2], elements[1::2], strict=True):
        pair = nvvm.ConvertF32x2ToF8x2Op(
            vector_type(2, "i8"),
            high.raw,
            low.raw,
            ops.type_named(format.name),
            rnd=nvvm.FPRoundingMode.RN,
            sat=nvvm.SaturationMode.SATFINITE,
        )
        codes += Val(pair.result).elements()
    return vector_of(codes)


def _encode_with_cvt(value: Val, format: Minifloat) -> Val:
    """Encode with NVIDIA's `cvt`, which always saturates.

    The code after the largest is the NaN or the infinity.
    """
    # Halfway to the next step above the largest value. That tie rounds up only from an odd code.
    halfway = (format.largest + format.magnitude(format.largest_code + 1)) / 2
    predicate = arith.CmpFPredicate.OGE if format.largest_code % 2 else arith.CmpFPredicate.OGT
    overflows = Val(arith.cmpf(predicate, apply("math.absf", value).raw, value.like(halfway).raw))
    return _cvt(value, format) + overflows.to("i8")


def use_native_bf16(kernels: ir.Operation) -> None:
    """Replace `arith`'s bf16 casts, which IREE expands into integer code, with LLVM's.

    Those become one instruction for two values.
    """
    for op in ops.walk(kernels, "arith.truncf"):
        if ops.element_name(op.result) == "bf16" and "roundingmode" not in op.attributes:
            with ops.before(op):
                ops.replace(
                    op, [apply("llvm.fptrunc", Val(op.operands[0]), type=op.result.type).raw]
                )
