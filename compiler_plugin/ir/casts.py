"""Exact conversions to and from the narrow floats, in integer arithmetic.

They work on scalars, vectors and tensors, and on every target. No step computes on a subnormal
f32, so they stay exact where the hardware flushes those to zero.
"""

import struct
from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Val
from compiler_plugin.spec.formats import Minifloat, Specials


@dataclass(frozen=True)
class _Ieee:
    name: str
    integer: str
    width: int
    mantissa_bits: int
    bias: int

    def bits(self, value: float) -> int:
        return int.from_bytes(struct.pack(">f" if self.width == 32 else ">d", value))


_F32 = _Ieee("f32", "i32", width=32, mantissa_bits=23, bias=127)
_F64 = _Ieee("f64", "i64", width=64, mantissa_bits=52, bias=1023)


def require_nearest(cast: ir.Operation) -> None:
    """Refuse any rounding mode but to nearest even, since IREE and the casts here ignore it."""
    mode = ops.attributes_of(cast).get("roundingmode")
    if mode is not None and mode.value != 0:
        raise ops.error_at(cast, f"{cast.name} can only round to nearest, ties to even")


def decode(byte: Val, format: Minifloat) -> Val:
    """The f32 that the code in an integer's low bits stands for."""
    code = byte.to("i32")
    magnitude = code & format.sign_bit - 1
    shift = _F32.mantissa_bits - format.mantissa_bits
    normal = (magnitude << shift) + ((_F32.bias - format.bias) << _F32.mantissa_bits)
    subnormal = magnitude.cast("arith.sitofp", "f32") * format.smallest_subnormal
    bits = (magnitude < 1 << format.mantissa_bits).select(subnormal.bitcast("i32"), normal)

    nan = _F32.bits(float("nan"))
    if format.specials is Specials.FNUZ:
        bits = code.equals(0x80).select(nan, bits)
    elif format.specials is not Specials.NONE:
        bits = (magnitude > format.largest_code).select(nan, bits)
    if format.specials is Specials.IEEE:
        bits = magnitude.equals(format.largest_code + 1).select(_F32.bits(float("inf")), bits)
    return (bits | (code & format.sign_bit) << 32 - format.width).bitcast("f32")


def decode_e8m0(byte: Val) -> Val:
    """The power of two in an i8, as an f32. Byte 0 gives a subnormal."""
    code = byte.to("i32")
    # The top bit of the mantissa makes 2^-127 out of zero, and NaN out of infinity.
    is_end = code.equals(0) | code.equals(0xFF)
    power = code << _F32.mantissa_bits
    return is_end.select(power | 1 << _F32.mantissa_bits - 1, power).bitcast("f32")


def encode_e8m0(value: Val) -> Val:
    """The nearest power of two, as an i8. Ties round up, and only a positive number has one."""
    bits = value.to("f32").bitcast("i32")
    nearest = (bits + (1 << _F32.mantissa_bits - 1)) >> _F32.mantissa_bits
    code = (bits < _F32.bits(1.5 * 2.0**-127)).select(0, nearest)
    return (bits.equals(0) | (bits >= _F32.bits(float("inf")))).select(0xFF, code).to("i8")


def encode(value: Val, format: Minifloat) -> Val:
    """The code nearest to a float, as an i8: one rounding, ties to even.

    Only a format with no code for what overflows saturates.
    """
    wide = _F64 if ops.element_name(value.raw) == "f64" else _F32
    bits = value.to(wide.name).bitcast(wide.integer)
    magnitude = bits & (1 << wide.width - 1) - 1
    sign = bits >> wide.width - format.width & format.sign_bit

    # Adding just under half a step, and one more if the kept part is odd, rounds ties to even.
    shift = wide.mantissa_bits - format.mantissa_bits
    rounded = (magnitude + ((1 << shift - 1) - 1) + (magnitude >> shift & 1)) >> shift
    normal = rounded - ((wide.bias - format.bias) << format.mantissa_bits)
    # Floats next to `anchor` are one subnormal apart, so the float adder does this rounding.
    anchor = format.smallest_subnormal * (1 << wide.mantissa_bits)
    subnormal = (magnitude.bitcast(wide.name) + anchor).bitcast(wide.integer) - wide.bits(anchor)
    code = (magnitude < wide.bits(format.smallest_normal)).select(subnormal, normal)

    overflows = code > format.largest_code
    if format.specials is Specials.NONE:
        # As in ml_dtypes, a NaN becomes the zero of the other sign.
        is_nan = magnitude > wide.bits(float("inf"))
        finite = overflows.select(format.largest_code, code) | sign
        return is_nan.select(sign ^ format.sign_bit, finite).to("i8")
    if format.specials is Specials.FNUZ:
        return overflows.select(0x80, code.equals(0).select(0, code | sign)).to("i8")
    code = overflows.select(format.largest_code + 1, code)
    if format.specials is Specials.IEEE:
        code = (magnitude > wide.bits(float("inf"))).select(0x7E, code)
    return (code | sign).to("i8")
