"""Exact conversions to and from the 8-bit floats, in integer arithmetic.

They work on scalars, vectors and tensors, and on every target. No step makes or reads a subnormal
f32, so they stay exact where the hardware flushes those to zero.
"""

import struct
from dataclasses import dataclass

from compiler_plugin.formats import Float8, Specials
from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Val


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


def decode(byte: Val, format: Float8) -> Val:
    """The f32 that the code in an i8 stands for."""
    code = byte.to("i32")
    magnitude = code & 0x7F
    shift = _F32.mantissa_bits - format.mantissa_bits
    normal = (magnitude << shift) + ((_F32.bias - format.bias) << _F32.mantissa_bits)
    subnormal = magnitude.cast("arith.sitofp", "f32") * format.smallest_subnormal
    bits = (magnitude < 1 << format.mantissa_bits).select(subnormal.bitcast("i32"), normal)

    nan = _F32.bits(float("nan"))
    if format.specials is Specials.FNUZ:
        bits = code.equals(0x80).select(nan, bits)
    else:
        bits = (magnitude > format.largest_code).select(nan, bits)
    if format.specials is Specials.IEEE:
        bits = magnitude.equals(format.largest_code + 1).select(_F32.bits(float("inf")), bits)
    return (bits | (code & 0x80) << 24).bitcast("f32")


def encode(value: Val, format: Float8) -> Val:
    """The code nearest to a float, as an i8: one rounding, ties to even, no saturation."""
    wide = _F64 if ops.element_name(value.raw) == "f64" else _F32
    bits = value.to(wide.name).bitcast(wide.integer)
    magnitude = bits & (1 << wide.width - 1) - 1
    sign = bits >> wide.width - 8 & 0x80

    # Adding just under half a step, and one more if the kept part is odd, rounds ties to even.
    shift = wide.mantissa_bits - format.mantissa_bits
    rounded = (magnitude + ((1 << shift - 1) - 1) + (magnitude >> shift & 1)) >> shift
    normal = rounded - ((wide.bias - format.bias) << format.mantissa_bits)
    # Floats next to `anchor` are one subnormal apart, so the float adder does this rounding.
    anchor = format.smallest_subnormal * (1 << wide.mantissa_bits)
    subnormal = (magnitude.bitcast(wide.name) + anchor).bitcast(wide.integer) - wide.bits(anchor)
    code = (magnitude < wide.bits(format.smallest_normal)).select(subnormal, normal)

    overflows = code > format.largest_code
    if format.specials is Specials.FNUZ:
        return overflows.select(0x80, code.equals(0).select(0, code | sign)).to("i8")
    code = overflows.select(format.largest_code + 1, code)
    if format.specials is Specials.IEEE:
        code = (magnitude > wide.bits(float("inf"))).select(0x7E, code)
    return (code | sign).to("i8")
