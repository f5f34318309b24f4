"""`vector.contract` of scaled tiles as NVIDIA's `mma.sync` with `block_scale`.

The instruction takes each row's scales from one lane of the row's quad, which a thread selector
names, and from the bytes of its register that a byte selector names. So one register holds a word
of scales for two A atoms or for four B atoms, and serves as many instructions along K as it covers.
"""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from functools import reduce
from itertools import product

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from compiler_plugin.dialects.tiles import RegisterTile, ScaleTile, SharedTile
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.isa.ids import thread_id
from compiler_plugin.ir.control import branch
from compiler_plugin.ir.values import Val, as_val
from compiler_plugin.lowering import mma_sync
from compiler_plugin.lowering.contraction import TileContraction
from compiler_plugin.lowering.mma_sync import Registers
from compiler_plugin.spec.formats import E8M0, MINIFLOATS
from compiler_plugin.targets.instructions import MX, NVFP4, Instruction
from compiler_plugin.targets.layouts import QUAD

#: The instruction's kind in PTX, by its K and the type of its scales.
_KINDS = {
    (32, E8M0): nvvm.MMABlockScaleKind.MXF8F6F4,
    (64, E8M0): nvvm.MMABlockScaleKind.MXF4,
    (64, "f8E4M3FN"): nvvm.MMABlockScaleKind.MXF4NVF4,
}
_SCALE_FORMATS = {E8M0: nvvm.BlockScaleFormat.UE8M0, "f8E4M3FN": nvvm.BlockScaleFormat.UE4M3}
#: The number of rows whose scales one register holds.
_WORD_ROWS = 32
_SIGNS = 0x80808080


@dataclass(frozen=True)
class _Atom:
    """One instruction's operand, its register of scales, and the selectors that find its own."""

    data: Registers
    scales: Val
    byte: int = 0
    thread: int = 0

    @property
    def scaling(self) -> list[ir.Value]:
        return [self.scales.raw, as_val(self.byte, "i16").raw, as_val(self.thread, "i16").raw]


@dataclass(frozen=True)
class _Side:
    """An operand, in atoms of `height` rows."""

    tile: SharedTile | RegisterTile
    scales: ScaleTile | None
    height: int
    lane: Val
    _words: dict[tuple[int, int], Val] = field(default_factory=dict)

    def words(self) -> list[Val]:
        """Read all of the operand's scales. A quad's lanes hold those of every eighth row."""
        if self.scales is not None:
            last, _ = self.scales.place(self.tile.columns - 1)
            for first, word in product(range(0, self.tile.rows, _WORD_ROWS), range(last + 1)):
                spanned = min(_WORD_ROWS, self.tile.rows - first) // 8
                row = first + self.lane % QUAD % spanned * 8 + self.lane // QUAD
                self._words[first, word] = self.scales.at(row, word).load("i32")
        return list(self._words.values())

    def atoms(self, k: int, instruction: Instruction, is_signed: bool) -> Iterator[_Atom]:
        operands = _operands(self.tile.slice_k(k, instruction.k), self.height, self.lane)
        for row, data in zip(range(0, self.tile.rows, self.height), operands, strict=True):
            if self.scales is None:
                yield _Atom(data, as_val((instruction.block_scale or MX).ones))
                continue
            word, byte = self.scales.place(k)
            scales = self._words[row - row % _WORD_ROWS, word]
            if is_signed:
                data, scales = self._with_signs(data, row, word), scales & 0x7F7F7F7F
            yield _Atom(data, scales, byte, row % _WORD_ROWS // self.height)

    def _with_signs(self, data: Registers, first: int, word: int) -> Registers:
        """Negate the four-bit codes whose scale is negative."""
        assert self.scales is not None
        places = product((0, 2), range(first, first + self.height, 8))
        signed = []
        for register, (byte, row) in zip(data, places, strict=True):
            scales = self.scales.at(self.lane // QUAD + row, word).load("i32")
            is_negative = scales >> (self.lane % QUAD // 2 + byte) * 8 + 7 & 1
            signed.append(register ^ is_negative * 0x88888888)
        return signed


def lower(contraction: TileContraction, instruction: Instruction) -> list[Val]:
    lane = thread_id() % instruction.accumulator.lanes
    sides = zip(contraction.dense, contraction.scales, (instruction.m, instruction.n), strict=True)
    a, b = (_Side(*side, lane) for side in sides)
    words = [*a.words(), *b.words()]

    def contract(is_signed: bool = False) -> tuple[Val, ...]:
        sums = contraction.initial_atoms()
        for k in range(0, a.tile.columns, instruction.k):
            atoms = product(*(side.atoms(k, instruction, is_signed) for side in (a, b)))
            for number, (row, column) in enumerate(atoms):
                sums[number] = _multiply(instruction, contraction, row, column, sums[number])
        return tuple(sums)

    if instruction.block_scale != NVFP4:
        return list(contract())
    # The instruction's E4M3 has no sign. No quantiser gives a negative scale, but a program may.
    any_negative = nvidia.any_lane(reduce(Val.__or__, words) & _SIGNS > 0)
    return list(branch(any_negative, lambda: contract(is_signed=True), contract))


def _operands(tile: SharedTile | RegisterTile, height: int, lane: Val) -> list[Registers]:
    """Load each atom's registers. Codes take a byte each, unless both operands have four bits."""
    if isinstance(tile, RegisterTile):
        return mma_sync.load_a(tile, lane)
    width = MINIFLOATS[tile.element].width
    if width == 4 and tile.columns == 32:
        return [_spread(tile, first, height, lane) for first in range(0, tile.rows, height)]
    atoms = (mma_sync.load_a if height == 16 else mma_sync.load_b)(tile, lane)
    # A six-bit code's byte may hold anything above it, where the instruction wants padding.
    return [[word & 0x3F3F3F3F for word in atom] for atom in atoms] if width == 6 else atoms


def _spread(tile: SharedTile, first: int, height: int, lane: Val) -> Registers:
    """Load registers as `ldmatrix` would, if each nibble were in bits 5 to 2 of a byte."""
    start = tile.at(lane // QUAD, lane % QUAD * 2)
    registers = []
    for byte, row in product((0, 8), range(first, first + height, 8)):
        pair = (start + (row * tile.row_bytes + byte)).load("i16").to("i32")
        bytes = (pair | pair << 8) & 0x00FF00FF
        registers.append((bytes << 2 | bytes << 6) & 0x3C3C3C3C)
    return registers


def _multiply(
    instruction: Instruction,
    contraction: TileContraction,
    a: _Atom,
    b: _Atom,
    sums: Val,
) -> Val:
    format, block = astuple(instruction.block_scale or MX)
    result = nvvm.MmaBlockScaleOp(
        mma_sync.struct_like(sums),
        mma_sync.shape_of(instruction),
        nvvm.ScaleVecSize[f"X{instruction.k // block}"],
        _SCALE_FORMATS[format],
        _KINDS[instruction.k, format],
        *([value.raw for value in operand] for operand in (a.data, b.data, sums.elements())),
        *a.scaling,
        *b.scaling,
        multiplicandAPtxType=mma_sync.PTX_TYPES[contraction.a.element],
        multiplicandBPtxType=mma_sync.PTX_TYPES[contraction.b.element],
    ).result
    return mma_sync.as_vector(result)
