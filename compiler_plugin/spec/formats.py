"""The narrow number formats, and how every element type is stored."""

from dataclasses import dataclass
from enum import Enum, auto


class Specials(Enum):
    """Which codes a format gives up for values that are not finite."""

    IEEE = auto()  # the top exponent holds the infinities and the NaNs
    FN = auto()  # no infinity; all ones is NaN, with either sign
    FNUZ = auto()  # no infinity and no negative zero; 0x80 is the only NaN
    NONE = auto()  # every code is finite


@dataclass(frozen=True)
class Minifloat:
    """A float format of `width` bits: a sign, then the exponent, then the mantissa."""

    name: str
    mantissa_bits: int
    bias: int
    specials: Specials
    width: int = 8

    @property
    def sign_bit(self) -> int:
        return 1 << self.width - 1

    @property
    def largest_code(self) -> int:
        """The code of the largest finite value."""
        given_up = {Specials.IEEE: 1 << self.mantissa_bits, Specials.FN: 1}.get(self.specials, 0)
        return self.sign_bit - 1 - given_up

    def magnitude(self, code: int) -> float:
        """The value of a finite code that has no sign."""
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        significand = (exponent > 0) + mantissa / (1 << self.mantissa_bits)
        return significand * 2.0 ** (max(exponent, 1) - self.bias)

    @property
    def largest(self) -> float:
        return self.magnitude(self.largest_code)

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal / (1 << self.mantissa_bits)


@dataclass(frozen=True)
class Integer:
    """An integer format of `width` bits."""

    name: str
    width: int
    is_signed: bool

    @property
    def values(self) -> range:
        lowest = -(1 << self.width - 1) if self.is_signed else 0
        return range(lowest, lowest + (1 << self.width))

    @property
    def largest_magnitude(self) -> int:
        return max(-self.values[0], self.values[-1])


MINIFLOATS = {
    format.name: format
    for format in (
        Minifloat("f8E4M3FN", mantissa_bits=3, bias=7, specials=Specials.FN),
        Minifloat("f8E5M2", mantissa_bits=2, bias=15, specials=Specials.IEEE),
        Minifloat("f8E4M3FNUZ", mantissa_bits=3, bias=8, specials=Specials.FNUZ),
        Minifloat("f8E5M2FNUZ", mantissa_bits=2, bias=16, specials=Specials.FNUZ),
        Minifloat("f8E4M3B11FNUZ", mantissa_bits=3, bias=11, specials=Specials.FNUZ),
        Minifloat("f6E3M2FN", mantissa_bits=2, bias=3, specials=Specials.NONE, width=6),
        Minifloat("f6E2M3FN", mantissa_bits=3, bias=1, specials=Specials.NONE, width=6),
        Minifloat("f4E2M1FN", mantissa_bits=1, bias=1, specials=Specials.NONE, width=4),
    )
}
FLOAT8 = {name: format for name, format in MINIFLOATS.items() if format.width == 8}

#: The scale format of the MX formats, in which a byte `e` is 2^(e - 127), and 255 is NaN.
E8M0 = "f8E8M0FNU"
#: The smallest normal f32. A CPU that flushes subnormals takes anything smaller for zero, such as
#: 2^-127, the smallest E8M0.
SMALLEST_NORMAL_F32 = 2.0**-126

#: The format of a computed block scale that may not fit an f32. Its value is the f32 in the low
#: word, times 4 to the power of the integer in the high word.
WIDE_SCALE = "i64"

#: The float formats that IREE never sees: our passes turn them into bytes and integer code.
NARROW_FLOATS = (*MINIFLOATS, E8M0)

#: The integer formats. A tensor's integers are signless, so these name how a matmul reads them.
INTEGERS = {
    f"{sign}i{width}": Integer(f"{sign}i{width}", width, is_signed=sign == "s")
    for width in (4, 8, 32)
    for sign in "su"
    if (sign, width) != ("u", 32)
}

OPERAND_FORMATS = (*MINIFLOATS, "f16", "bf16", "si8", "ui8", "si4", "ui4")
SPARSE_FORMATS = (*FLOAT8, "si8", "ui8")
SCALE_FORMATS = ("f32", "f16", "bf16", "f8E4M3FN", E8M0, WIDE_SCALE)
ZERO_FORMATS = (*INTEGERS, "f32", "f16", "bf16")

#: The bytes that an element takes in a tensor, for every type that an epilogue can load and store.
ELEMENT_BYTES = {
    **dict.fromkeys((*FLOAT8, E8M0), 1),
    "f16": 2,
    "bf16": 2,
    "f32": 4,
    "f64": 8,
    "i1": 1,
    "i8": 1,
    "i16": 2,
    "i32": 4,
    "i64": 8,
}

#: The bits that an element takes in memory. Four-bit codes are packed two to a byte along a row,
#: low nibble first, and a row starts on a byte. A six-bit code is the low bits of its own byte.
ELEMENT_BITS = {
    **{name: 8 * size for name, size in ELEMENT_BYTES.items()},
    **{name: 4 if format.width == 4 else 8 for name, format in MINIFLOATS.items()},
    **{name: format.width for name, format in INTEGERS.items()},
}

#: The bytes in a chunk, which is the unit of swizzling and of every vectorised copy.
CHUNK_BYTES = 16


def storage_type(element: str) -> str:
    """The type in which an element is loaded and stored."""
    if element in INTEGERS or ELEMENT_BITS[element] <= 8:
        return f"i{max(ELEMENT_BITS[element], 8)}"
    return element


def packing(element: str) -> int:
    """How many elements of this format are packed into one value of its storage type."""
    return 2 if ELEMENT_BITS.get(element) == 4 else 1
