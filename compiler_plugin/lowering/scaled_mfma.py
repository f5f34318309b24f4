"""`vector.contract` of scaled tiles as CDNA4's MFMA with scales.

Lane `l` gives the scale of row `l % m` for the instruction's block `l / m`. Its data lies as in
memory, in chunks that the groups of `m` lanes take in turn: one run of 32 four-bit codes, which is
that block; or two runs of 16 bytes, K / 2 apart, which are not.
"""

from functools import cache
from itertools import product

from iree.compiler.dialects import amdgpu

from compiler_plugin.dialects.tiles import ScaleTile
from compiler_plugin.gpu.isa.ids import thread_id
from compiler_plugin.ir.values import Val, as_val, vector_of
from compiler_plugin.lowering import mfma
from compiler_plugin.lowering.contraction import TileContraction
from compiler_plugin.spec.formats import E8M0
from compiler_plugin.targets.instructions import Instruction


def lower(contraction: TileContraction, instruction: Instruction) -> list[Val]:
    (a, b), size = contraction.in_memory, instruction.m
    lane = thread_id() % instruction.accumulator.lanes
    rows, columns = mfma.load(a, lane, instruction), mfma.load(b, lane, instruction)
    atoms = contraction.initial_atoms()

    @cache
    def word(tile: ScaleTile | None, first: int, number: int) -> Val:
        """A word of scales, shifted so that one byte selector finds every lane's own block."""
        assert instruction.block_scale is not None
        if tile is None:
            bits = as_val(instruction.block_scale.ones)
        else:
            bits = tile.at(lane % size + first, number).load("i32") >> lane // size * 8
        return vector_of([bits]).regroup("i8").bitcast(E8M0)

    def scale(tile: ScaleTile | None, atom: int, k: int) -> tuple[Val, int]:
        number, byte = tile.place(k) if tile else (0, 0)
        return word(tile, atom * size, number), byte

    for step, k in enumerate(range(0, a.columns, instruction.k)):
        for number, (row, column) in enumerate(product(range(len(rows)), range(len(columns)))):
            # B goes first, as it does without scales.
            data = columns[column][step].raw, rows[row][step].raw, atoms[number].raw
            left, left_byte = scale(contraction.scales[1], column, k)
            right, right_byte = scale(contraction.scales[0], row, k)
            scales = left.raw, right.raw, left_byte, right_byte
            atoms[number] = Val(amdgpu.scaled_mfma(size, size, instruction.k, *data, *scales))
    return atoms
