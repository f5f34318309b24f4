"""How each operand gets from memory into the K-major tile that the matrix instruction reads.

One that is stored as that tile wants it is copied. Any other passes through registers, where it is
transposed, realigned, expanded, widened, centred and scaled as it needs.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product

from compiler_plugin.errors import CompileError
from compiler_plugin.spec.formats import (
    CHUNK_BYTES,
    E8M0,
    ELEMENT_BITS,
    FLOAT8,
    INTEGERS,
    MINIFLOATS,
)
from compiler_plugin.spec.problems import Problem
from compiler_plugin.spec.tensors import SPARSE_METADATA, SPARSE_MULTIPLE, TensorSpec, block_along
from compiler_plugin.targets import Gpu
from compiler_plugin.targets.instructions import BlockScale

WORD_BYTES = 4
LINE_BYTES = 128
#: The K of a chunk of metadata, which is how a sparse instruction's operand is copied.
SPARSE_CHUNK = SPARSE_METADATA.block * CHUNK_BYTES
#: How far bf16's subnormals reach below the smallest E8M0 scale.
_BF16_FOOTROOM = 2.0**-6
#: Up to these, a 16-bit float holds every integer.
_WHOLE_NUMBERS = {"f16": 2048, "bf16": 256}


@dataclass(frozen=True)
class Staging:
    stored: TensorSpec
    #: The operand's type in the tile, where each value is smaller than it should be by `factor`.
    element: str
    factor: float = 1.0
    #: The scale and zero point that the loader applies. Any other scale is left for the partial
    #: sums.
    scale: TensorSpec | None = None
    zero: TensorSpec | None = None
    #: A power of two, up to a chunk, that is known to divide the bytes of a stored row.
    alignment: int = CHUNK_BYTES
    #: The elements in a stored row, or for a dynamic K any number that is known to divide them.
    length: int | None = None
    #: Whether the operand is 2:4 sparse, and the instruction takes it in that form.
    stays_sparse: bool = False

    @property
    def is_expanded(self) -> bool:
        return self.stored.is_sparse and not self.stays_sparse

    @property
    def is_transposed(self) -> bool:
        return self.stored.axes[-1] != "k"

    @property
    def is_widened(self) -> bool:
        return self.element != self.stored.element or self.zero is not None

    @property
    def is_copied(self) -> bool:
        is_changed = self.is_transposed or self.is_widened or self.is_expanded
        return not is_changed and self.alignment == CHUNK_BYTES

    @property
    def centres_exactly(self) -> bool:
        """Whether `element` holds every `code - zero`. If not, that is rounded to it once."""
        parts = [INTEGERS.get(spec.element) for spec in (self.stored, self.zero) if spec]
        if not (self.zero and all(parts)):
            return not self.zero
        ends = [(-p.largest_magnitude * p.is_signed, p.largest_magnitude) for p in parts if p]
        (low, high), (zero_low, zero_high) = ends
        return max(high - zero_low, zero_high - low) <= _WHOLE_NUMBERS[self.element]

    @property
    def instructions(self) -> float:
        """About how many instructions a thread spends on each chunk of the tile."""
        stored, bits = self.stored, ELEMENT_BITS[self.element]
        words = CHUNK_BYTES // WORD_BYTES
        read = words * stored.bits / bits
        count = 1 + read * WORD_BYTES / max(self.alignment, WORD_BYTES)
        count += read * (2 * self.is_transposed + 5 * (self.alignment < WORD_BYTES))
        count += read * 10 * self.is_expanded
        if self.is_widened:
            count += words * (3 if stored.element in INTEGERS and bits == 16 else 6)
        return count + words * (bool(self.scale) + 6 * (not self.centres_exactly))

    def __str__(self) -> str:
        steps = {
            "realigned": self.alignment < CHUNK_BYTES,
            "transposed": self.is_transposed,
            "expanded": self.is_expanded,
            f"converted to {self.element}": self.element != self.stored.element,
            "centred" if self.centres_exactly else "centred with one rounding": self.zero,
            "scaled": self.scale,
        }
        *rest, last = [name for name, is_taken in steps.items() if is_taken] or ["copied"]
        return " and ".join(filter(None, (", ".join(rest), last)))


@dataclass(frozen=True)
class Staged:
    #: Each operand's staging, by the axis that its rows lie along.
    operands: Mapping[str, Staging]
    #: The problem as the main loop sees it: with the tiles' types, and only the scales that are
    #: left.
    problem: Problem
    #: Whether the left operand is copied as it is stored, for the multiplying warps to widen.
    unpacks: bool = False
    #: The block scales that the instruction itself applies, if it takes all of the problem's
    #: scales.
    block_scale: BlockScale | None = None

    @cached_property
    def converted(self) -> dict[str, Staging]:
        loaded = {"n": self.operands["n"]} if self.unpacks else self.operands
        return {axis: staging for axis, staging in loaded.items() if not staging.is_copied}

    @property
    def is_sparse(self) -> bool:
        """Whether a sparse instruction multiplies."""
        return self.operands["m"].stays_sparse

    @property
    def can_unpack(self) -> bool:
        """Whether the left operand's chunks need only widening, and the right one needs nothing."""
        lhs, rhs = self.operands.values()
        is_chunks = not (lhs.is_transposed or lhs.is_expanded) and lhs.alignment == CHUNK_BYTES
        grows = lhs.stored.bits < ELEMENT_BITS[lhs.element] and lhs.element not in INTEGERS
        return is_chunks and grows and rhs.is_copied

    @property
    def scale_axes(self) -> list[str]:
        """The axes of the operands whose scales are applied to partial sums."""
        scales = {"m": self.problem.lhs_scale, "n": self.problem.rhs_scale}
        return [axis for axis, scale in scales.items() if scale]

    @property
    def factor(self) -> float:
        """The factor that the epilogue applies to undo the operands' format conversion."""
        return math.prod(staging.factor for staging in self.operands.values())

    def stored_bytes(self, rows: float, columns: float, k: int) -> float:
        """The bytes read from global memory for a `rows` x `columns` tile over `k` elements."""
        lhs, rhs = self._stored_bits
        return (rows * lhs + columns * rhs) * k / 8

    @cached_property
    def _stored_bits(self) -> list[int]:
        return [staging.stored.operand_bits for staging in self.operands.values()]


@lru_cache(maxsize=256)
def stage(problem: Problem, target: Gpu, ragged: bool = False, unpacks: bool = False) -> Staged:
    """Decide how both operands are staged.

    A dynamic K fills whole chunks, unless it is `ragged`.
    """
    sides = {
        "m": (problem.lhs, problem.lhs_scale, problem.lhs_zero),
        "n": (problem.rhs, problem.rhs_scale, problem.rhs_zero),
    }
    lengths = {"m": problem.m, "n": problem.n, "k": problem.k}
    if problem.k is None and not ragged:
        lengths["k"] = chunk_multiple(problem)
    elif problem.k is None and problem.is_sparse:
        lengths["k"] = SPARSE_MULTIPLE
    if native := _with_instruction_scales(problem, target, lengths):
        return native
    operands, tiles, scales = {}, [], []
    for (axis, (data, scale, zero)), element in zip(
        sides.items(), _elements(problem, target), strict=True
    ):
        length = lengths[data.axes[-1]]
        alignment = alignment_of(data, length)
        staging = Staging(data, element, zero=zero, alignment=alignment, length=length)
        other, other_scale, _ = sides["n" if axis == "m" else "m"]
        # A bf16 times a folded E8M0 scale can underflow before the bf16's own scale has raised it.
        could_underflow = (
            other.element == "bf16" and other_scale and scale and scale.element == E8M0
        )
        folds = not (zero or could_underflow)
        if scale and folds and (headroom := _headroom(data.element, scale.element, element)):
            staging = replace(staging, scale=scale, factor=headroom)
        elif data.element in FLOAT8 and element in FLOAT8:
            staging = replace(
                staging, factor=2.0 ** (FLOAT8[element].bias - FLOAT8[data.element].bias)
            )
        operands[axis] = staging
        tiles.append(replace(data, element=element))
        scales.append(None if staging.scale else scale)
    left = replace(problem, lhs_zero=None, rhs_zero=None, lhs_scale=scales[0], rhs_scale=scales[1])
    left = replace(left, lhs=tiles[0], rhs=tiles[1])
    if problem.lhs.is_sparse and not why_not_sparse(left, target, lengths["k"] or 0):
        operands["m"] = replace(operands["m"], stays_sparse=not operands["m"].is_widened)
    return Staged(operands, left, unpacks)


def why_not_sparse(tiles: Problem, target: Gpu, k: int) -> str | None:
    """Why no sparse instruction can take the left operand of a `Staged.problem`, if none can."""
    lhs, rhs = tiles.lhs.element, tiles.rhs.element
    known = target.instructions_for(lhs, rhs, is_sparse=True)
    if not known:
        return f"its tiles hold {lhs}, for which no sparse instruction is used on {target.name}"
    if k % SPARSE_CHUNK:
        return f"K is no multiple of {SPARSE_CHUNK}"
    if tiles.scale_interval(depth := known[0].depth) < depth:
        return f"its blocks of scales are no multiple of {depth}"
    return None


def _with_instruction_scales(
    problem: Problem, target: Gpu, lengths: Mapping[str, int | None]
) -> Staged | None:
    """The staging for MX and NVFP4, if the chip's instructions can apply their scales."""
    if problem.zeros or not problem.scales:
        return None

    def choices(data: TensorSpec) -> Iterator[Staging]:
        """The types that an operand may be staged in.

        That is its own, or E4M3, which holds every narrower float and is the only way to transpose
        nibbles.
        """
        same = Staging(data, data.element, alignment=alignment_of(data, lengths[data.axes[-1]]))
        if not (same.is_transposed and data.packing > 1):
            yield same
        if (format := MINIFLOATS.get(data.element)) and format.width < 8:
            shrinks = FLOAT8["f8E4M3FN"].bias - format.bias if format.width == 6 else 0
            yield replace(same, element="f8E4M3FN", factor=2.0**shrinks)

    for scale in dict.fromkeys(
        filter(None, (option.block_scale for option in target.instructions))
    ):
        if all(
            spec.element == scale.format
            and (block_along(spec.indexing, "k") or 1) % scale.block == 0
            for spec in problem.scales
        ):
            for lhs, rhs in product(choices(problem.lhs), choices(problem.rhs)):
                if target.instructions_for(lhs.element, rhs.element, scale):
                    left, right = (replace(s.stored, element=s.element) for s in (lhs, rhs))
                    rest = replace(problem, lhs=left, rhs=right, lhs_scale=None, rhs_scale=None)
                    return Staged({"m": lhs, "n": rhs}, rest, block_scale=scale)
    return None


def chunk_multiple(problem: Problem) -> int:
    """The multiple of K that makes the rows of K-major operands whole chunks."""
    if problem.is_sparse:
        return SPARSE_CHUNK
    along_k = [data for data in (problem.lhs, problem.rhs) if data.axes[-1] == "k"]
    return max((8 * CHUNK_BYTES // data.bits for data in along_k), default=1)


def alignment_of(data: TensorSpec, length: int | None) -> int:
    """The alignment of stored rows of `length` elements.

    Half of a last byte is not the operand's.
    """
    is_known = length is not None and length % data.packing == 0
    return math.gcd(CHUNK_BYTES, (length or 0) * data.bits // 8) if is_known else 1


def _elements(problem: Problem, target: Gpu) -> tuple[str, str]:
    """The narrowest types that the chip multiplies, and that hold every value of the operands."""
    stored = problem.lhs.element, problem.rhs.element
    if problem.sum_type == "i32":
        if problem.zeros:
            raise CompileError("a sum in i32 takes no zero points here; run 'repack' first")
        return f"{stored[0][0]}i8", f"{stored[1][0]}i8"

    if not problem.zeros and problem.scale_interval(32) == 32 and set(stored) & set(FLOAT8):
        nibbles_as = target.multiplied_as("f8E4M3FN")
        lhs, rhs = (nibbles_as if ELEMENT_BITS[e] == 4 else target.multiplied_as(e) for e in stored)
        if {lhs, rhs} <= set(FLOAT8) and target.instructions_for(lhs, rhs):
            return lhs, rhs

    # Both 16-bit types hold every narrower value, but neither holds the other.
    if {"f16", "bf16"} <= set(stored):
        raise CompileError(f"{target.name} cannot multiply f16 by bf16")
    pairs = zip(stored, (problem.lhs_scale, problem.rhs_scale), strict=True)
    needs_range = any(
        scale and scale.element == E8M0 and _headroom(data, E8M0, "bf16") for data, scale in pairs
    )
    wide = "bf16" if "bf16" in stored or (needs_range and "f16" not in stored) else "f16"
    return wide, wide


def _headroom(data: str, scale: str, element: str) -> float | None:
    """What to divide each `code * scale` by, for `element` to hold all exactly, if it can."""
    format = MINIFLOATS.get(data)
    if format is None or format.width == 8 or ELEMENT_BITS[element] != 16:
        return None
    if scale == "f8E4M3FN":
        return 1.0
    factor = 2.0 ** math.floor(math.log2(format.largest))
    fits = element == "bf16" and format.smallest_subnormal / factor >= _BF16_FOOTROOM
    return factor if scale == E8M0 and fits else None
