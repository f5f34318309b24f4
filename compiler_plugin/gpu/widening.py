"""Turns packed codes into what a matrix instruction multiplies, in registers and exactly.

Everything here is a 32-bit word: eight nibbles, four bytes, or a pair of f16 or bf16. Nothing here
knows where words come from, or where they go.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from iree.compiler.dialects import nvvm

from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.permuting import permute, pick_bits, selector
from compiler_plugin.ir import casts, exponents, ops
from compiler_plugin.ir.values import Int, Val, apply, as_val, minimum, vector_of, vector_type
from compiler_plugin.spec.formats import (
    E8M0,
    ELEMENT_BITS,
    INTEGERS,
    MINIFLOATS,
    WIDE_SCALE,
    Integer,
    Minifloat,
    Specials,
)
from compiler_plugin.targets import Gpu

_EACH_BYTE, _EACH_HALF = 0x01010101, 0x00010001


@dataclass(frozen=True)
class Pairs:
    """Arithmetic on words that each hold two of `element`, which is f16 or bf16."""

    element: str
    target: Gpu

    @property
    def mantissa_bits(self) -> int:
        return 10 if self.element == "f16" else 7

    @property
    def bias(self) -> int:
        return 15 if self.element == "f16" else 127

    def constant(self, value: float) -> int:
        code = struct.pack(">e" if self.element == "f16" else ">f", value)[:2]
        return int.from_bytes(code) * _EACH_HALF

    def splat(self, code: Val, format: str) -> Val:
        """A word with two copies of a scale or zero point, which `element` must hold exactly."""
        if format == E8M0:
            return (casts.decode_e8m0(code.to("i8")).bitcast("i32") >> 16) * _EACH_HALF
        return Widening(format, self.element, self.target).pair(code * _EACH_HALF)

    def multiply(self, a: Val, b: Int) -> Val:
        """Multiply two pairs. The products must be exact."""
        return self._apply("llvm.fmul", a, as_val(b))

    def subtract(self, a: Int, b: Int) -> Val:
        """Subtract two pairs. The differences must be exact."""
        return self._apply("llvm.fsub", as_val(a), as_val(b))

    def total(self, pairs: Sequence[Val]) -> Val:
        """The sum of all the halves as an f32. Pairs are added as a tree, with roundings."""

        def tree(part: Sequence[Val]) -> Val:
            half = len(part) // 2
            return (
                self._apply("llvm.fadd", tree(part[:half]), tree(part[half:])) if half else part[0]
            )

        low, high = self._numbers(tree(pairs)).to("f32").elements()
        return low + high

    def subtract_rounding(self, pair: Val, amount: Val) -> Val:
        """Subtract an f32 from both halves of a pair, with one rounding to `element`."""
        halves = apply("llvm.fpext", self._numbers(pair), type=vector_type(2, "f32"))
        difference = halves - vector_of([amount, amount])
        return difference.to(self.element).reinterpret(pair.type)

    def _numbers(self, pair: Val) -> Val:
        return pair.reinterpret(vector_type(2, self.element))

    def _apply(self, op: str, a: Val, b: Val) -> Val:
        """Apply an LLVM op to both halves. IREE would take `arith`'s ops on bf16 through f32."""
        if self.target.driver == "cuda" or self.element == "f16":
            return apply(op, self._numbers(a), self._numbers(b)).reinterpret(a.type)
        # AMD has no arithmetic on bf16. An exact result is the top of an f32, with no rounding.
        low, high = (
            apply(op, x.bitcast("f32"), y.bitcast("f32")).bitcast("i32")
            for x, y in ((a << 16, b << 16), (a & 0xFFFF0000, b & 0xFFFF0000))
        )
        return permute(self.target, low, high, selector(self.target, 2, 3, 6, 7))


@dataclass(frozen=True)
class Widening:
    """Converts codes of the format `stored` to `element`s that hold their values over `factor`.

    Bits of a word that belong to no code may hold anything.
    """

    stored: str
    element: str
    target: Gpu
    #: The factor is a power of two, and is 1 unless `stored` is a float.
    factor: float = 1.0
    #: The width of the integers that zero points come from.
    zero_width: int = 8

    @cached_property
    def pairs(self) -> Pairs:
        return Pairs(self.element, self.target)

    def words(self, word: Val, spacing: int | None = None, zero: Val | None = None) -> list[Val]:
        """Widen a word's codes, in order.

        They start `spacing` bits apart, if not as they are stored.

        `zero` is a `Pairs.splat` to subtract from each.
        """
        spacing = spacing or ELEMENT_BITS[self.stored]
        if ELEMENT_BITS[self.element] == 4:
            return [word]
        if ELEMENT_BITS[self.element] == 8:
            return self._bytes(word, spacing)
        if spacing == 8 and zero is None and self._has_instruction:
            codes = word.reinterpret(vector_type(4, "i8"))
            return [self._converted(codes.slice(first, 2)) for first in (0, 2)]
        if spacing == 8 and zero is None and (self.stored, self.element) == ("f8E5M2", "f16"):
            return [self._permute(word, 0, 4, first, 4, first + 1) for first in (0, 2)]
        return [self.pair(codes, zero) for codes in self._spread(word, spacing)]

    def pair(self, codes: Val, zero: Val | None = None) -> Val:
        """Widen the two codes that start at bits 0 and 16, and subtract `zero`."""
        if integer := INTEGERS.get(self.stored):
            return self._integers(codes, integer, zero)
        value = self._floats(codes, MINIFLOATS[self.stored]) if self.stored in MINIFLOATS else codes
        return value if zero is None else self.pairs.subtract(value, zero)

    def _permute(self, low: Int, high: Int, *picks: int) -> Val:
        return permute(self.target, low, high, selector(self.target, *picks))

    def _keep(self, codes: Val, bits: int, flips: int) -> Val:
        """Keep these bits of each half of a word, and XOR the word with `flips`."""
        if self.target.driver == "cuda":
            return nvidia.and_xor(codes, bits * _EACH_HALF, flips)
        return codes & bits * _EACH_HALF ^ flips

    def _spread(self, word: Val, spacing: int) -> list[Val]:
        """Move each two neighbouring codes into a word of their own, as `pair` takes them."""
        if spacing == 4:
            odd = word >> 4
            return [self._permute(word, odd, byte, byte, byte + 4, byte + 4) for byte in range(4)]
        if spacing == 8:
            return [self._permute(word, word, byte, byte, byte + 1, byte + 1) for byte in (0, 2)]
        return [word]

    def _integers(self, codes: Val, format: Integer, zero: Val | None) -> Val:
        """Widen integers.

        A code in the low bits of a float whose last place is 1 is added to that float.
        """
        pairs = self.pairs
        base, top = 1 << pairs.mantissa_bits, 1 << format.width - 1
        anchor = pairs.constant(base)
        if format.width <= pairs.mantissa_bits:
            # With its top bit flipped, a signed code is unsigned, and too great by that bit.
            excess = top * format.is_signed
            value = self._keep(codes, 2 * top - 1, anchor | excess * _EACH_HALF)
            offset = -(base + excess)
        else:
            # A byte's top bit lands in bf16's exponent, where it makes 256 of 128.
            flip = 0 if format.is_signed else top
            low = self._keep(codes, top - 1, anchor)
            high = self._keep(codes, top, anchor | flip * _EACH_HALF)
            value, offset = pairs.subtract(low, high), flip
        if zero is not None and (1 << self.zero_width) - offset <= 2 * base:
            # This inner difference is exact, and many pairs share it.
            return pairs.subtract(value, pairs.subtract(zero, pairs.constant(offset)))
        value = pairs.subtract(value, pairs.constant(-offset)) if offset else value
        return value if zero is None else pairs.subtract(value, zero)

    def _floats(self, codes: Val, format: Minifloat) -> Val:
        """Widen floats.

        Exponent and mantissa move together, which keeps subnormals, and a multiplication then
        corrects the bias.
        """
        pairs, sign = self.pairs, format.sign_bit
        shift, sign_shift = pairs.mantissa_bits - format.mantissa_bits, 16 - format.width
        magnitudes, signs = codes & (sign - 1) * _EACH_HALF, codes & sign * _EACH_HALF
        rebias = 2.0 ** (pairs.bias - format.bias) / self.factor
        if format.specials is Specials.NONE and shift + format.width <= sign_shift:
            # One product makes two copies of the code, which do not overlap.
            copies = (codes & (2 * sign - 1) * _EACH_HALF) * (1 << sign_shift | 1 << shift)
            value = copies & (0x8000 | sign - 1 << shift) * _EACH_HALF
        elif rebias < 1:
            # E5M2FNUZ's top exponent is f16's infinity, so it is halved as an integer.
            placed = magnitudes << shift
            steps = (
                operand.reinterpret(vector_type(2, "i16")) for operand in (placed >> 1, self._unit)
            )
            value = placed - minimum(*steps).reinterpret(codes.type) | signs << sign_shift
            rebias *= 2
        else:
            value = (magnitudes << shift) + (signs << sign_shift)

        if format.specials is Specials.FNUZ:
            is_nan = signs & (sign * _EACH_HALF - magnitudes)
            value |= (is_nan >> 7) * 0x7FFF
        elif format.specials is not Specials.NONE and shift < sign_shift:
            # These codes' exponents are all ones, and must be so in the wider field too.
            is_special = magnitudes + (sign - 1 - format.largest_code) * _EACH_HALF
            value += (is_special & sign * _EACH_HALF) * ((1 << sign_shift) - (1 << shift))
        return value if rebias == 1 else pairs.multiply(value, pairs.constant(rebias))

    @property
    def _unit(self) -> Val:
        """A word with the lowest exponent bit of both halves set."""
        return as_val(_EACH_HALF << self.pairs.mantissa_bits)

    @property
    def _has_instruction(self) -> bool:
        target, stored = self.target, self.stored
        has_fp8 = target.driver == "cuda" and target.instructions_for(stored, stored)
        return bool(has_fp8) and (stored, self.element) == ("f8E4M3FN", "f16")

    def _converted(self, codes: Val) -> Val:
        type = vector_type(2, self.element)
        op = nvvm.ConvertF8x2ToF16x2Op(type, codes.raw, ops.attribute(ops.type_named(self.stored)))
        return Val(op.result).reinterpret(ops.type_named("i32"))

    def _bytes(self, word: Val, spacing: int) -> list[Val]:
        if self.stored != self.element and self.stored.startswith("f6"):
            return [_as_small_fp8(word, MINIFLOATS[self.stored], MINIFLOATS[self.element])]
        if ELEMENT_BITS[self.stored] == 8:
            is_recoded = self.stored != self.element and self.stored == "f8E4M3FN"
            return [_halved_as_fnuz(word) if is_recoded else word]
        if self.element in MINIFLOATS:
            return list(map(self._look_up, self._as_picks(word, spacing)))
        extension = 0x1E * INTEGERS[self.stored].is_signed
        return [
            codes & 0xF * _EACH_BYTE | (codes & 8 * _EACH_BYTE) * extension
            for codes in self._one_a_byte(word, spacing)
        ]

    def _one_a_byte(self, word: Val, spacing: int) -> list[Val]:
        if spacing == 8:
            return [word]
        return [self._permute(word, word >> 4, i, i + 4, i + 1, i + 5) for i in (0, 2)]

    def _as_picks(self, word: Val, spacing: int) -> list[Val]:
        """Rearrange each four nibbles into the fields of a byte selector."""
        if pick_bits(self.target) == 8:
            return self._one_a_byte(word, spacing)
        if spacing == 4:
            return [word, word >> 16]
        nibbles = word & 0xF * _EACH_BYTE
        return [self._permute(nibbles | nibbles >> 4, 0, 0, 2, 4, 4)]

    def _look_up(self, codes: Val) -> Val:
        """Convert 4-bit codes by table.

        A permutation reads a table of eight bytes, and a code's top bit chooses between two tables.
        """
        target, each_pick = self.target, selector(self.target, 1, 1, 1, 1)
        values = _byte_table(self.stored, MINIFLOATS[self.element])
        if target.driver == "cuda" and not any(value % 2 for value in values[8:]):
            # A pick with its top bit set gives copies of a byte's sign. Halving the second table
            # clears its signs, so each table gives zero for the other's codes.
            table = struct.unpack("<4I", values[:8] + bytes(value // 2 for value in values[8:]))
            low = permute(target, table[0], table[1], codes)
            return low + permute(target, table[2], table[3], codes ^ 8 * each_pick) * 2
        table = struct.unpack("<4I", values)
        low, high = (
            permute(target, a, b, codes & 7 * each_pick) for a, b in (table[:2], table[2:])
        )
        return permute(target, low, high, codes >> 1 & 4 * each_pick | selector(target, 0, 1, 2, 3))


def _byte_table(stored: str, element: Minifloat) -> bytes:
    """The code in `element` of each 4-bit code's value."""
    codes = {element.magnitude(code): code for code in range(element.largest_code + 1)}
    values: list[float]
    if format := MINIFLOATS.get(stored):
        values = [sign * format.magnitude(code) for sign in (1, -1) for code in range(8)]
    else:
        values = [*range(8), *(range(-8, 0) if INTEGERS[stored].is_signed else range(8, 16))]
    return bytes(codes[abs(value)] | element.sign_bit * (value < 0) for value in values)


def _as_small_fp8(word: Val, stored: Minifloat, element: Minifloat) -> Val:
    """Recode six-bit floats as FP8.

    They keep their exponent and mantissa bits, and so shrink by the difference in bias.
    """
    magnitudes = word & (stored.sign_bit - 1) * _EACH_BYTE
    signs = (word & stored.sign_bit * _EACH_BYTE) << element.width - stored.width
    return magnitudes << element.mantissa_bits - stored.mantissa_bits | signs


def _halved_as_fnuz(word: Val) -> Val:
    """E4M3FN codes as the E4M3FNUZ codes of half their values.

    Only three differ: -0 (0x80) becomes 0, and the NaNs (0x7F and 0xFF) become 0x80.
    """
    magnitudes = word & 0x7F * _EACH_BYTE
    is_nan = (magnitudes + _EACH_BYTE) >> 7 & _EACH_BYTE
    signs = word & (magnitudes + 0x7F * _EACH_BYTE) & 0x80 * _EACH_BYTE
    return (magnitudes + is_nan) | signs


def as_f32(code: Val, format: str) -> Val:
    """The scale or zero point whose bits are the low ones of an integer."""
    if format == E8M0:
        return casts.decode_e8m0(code.to("i8"))
    if format == WIDE_SCALE:
        # The sums that a scale outside f32's range enters are computed again, since they are NaN.
        scale = exponents.from_wide_scale(code)
        return scale.exponent.equals(0).select(scale.mantissa, math.nan)
    if format in MINIFLOATS:
        return casts.decode(code.to("i8"), MINIFLOATS[format])
    if integer := INTEGERS.get(format):
        excess = (1 << integer.width - 1) * integer.is_signed
        value = (code.to("i32") & (1 << integer.width) - 1 ^ excess) - excess
        return value.cast("arith.sitofp", "f32")
    return code.to(f"i{ELEMENT_BITS[format]}").bitcast(format).to("f32")
