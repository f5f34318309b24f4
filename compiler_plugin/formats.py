"""The 8-bit floating-point formats, and the storage width of every element type."""

from dataclasses import dataclass
from enum import Enum, auto


class Specials(Enum):
    """Which codes a format gives up for values that are not finite."""

    IEEE = auto()  # the top exponent holds the infinities and the NaNs
    FN = auto()  # no infinity; all ones is NaN, with either sign
    FNUZ = auto()  # no infinity and no negative zero; 0x80 is the only NaN


@dataclass(frozen=True)
class Float8:
    """A sign bit, then `7 - mantissa_bits` of exponent, then the mantissa."""

    name: str
    mantissa_bits: int
    bias: int
    specials: Specials

    @property
    def largest_code(self) -> int:
        """The code of the largest finite value."""
        if self.specials is Specials.IEEE:
            return 0x7F - (1 << self.mantissa_bits)
        return 0x7E if self.specials is Specials.FN else 0x7F

    @property
    def largest(self) -> float:
        exponent, mantissa = divmod(self.largest_code, 1 << self.mantissa_bits)
        return (1 + mantissa / (1 << self.mantissa_bits)) * 2.0 ** (exponent - self.bias)

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal / (1 << self.mantissa_bits)


FLOAT8 = {
    format.name: format
    for format in (
        Float8("f8E4M3FN", mantissa_bits=3, bias=7, specials=Specials.FN),
        Float8("f8E5M2", mantissa_bits=2, bias=15, specials=Specials.IEEE),
        Float8("f8E4M3FNUZ", mantissa_bits=3, bias=8, specials=Specials.FNUZ),
        Float8("f8E5M2FNUZ", mantissa_bits=2, bias=16, specials=Specials.FNUZ),
        Float8("f8E4M3B11FNUZ", mantissa_bits=3, bias=11, specials=Specials.FNUZ),
    )
}

#: Bytes an element takes in a tensor, for every type that a kernel can load and store.
ELEMENT_BYTES = {
    **dict.fromkeys(FLOAT8, 1),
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

#: The unit of swizzling, and of every wide copy.
CHUNK_BYTES = 16
