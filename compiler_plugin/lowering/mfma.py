"""`vector.contract` as AMD's matrix instructions.

For both operands, lane `l` holds row `l % m`, and the groups of `m` lanes divide K among them.
A sum does not care which group takes which part of K, provided that both operands agree. So each
lane reads whole 16-byte chunks, and deals their words out to as many instructions as they feed.
"""

from functools import cache
from itertools import product

from iree.compiler.dialects import amdgpu

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.gpu.isa.ids import thread_id
from compiler_plugin.ir.values import Val, vector_of, vector_type
from compiler_plugin.lowering.contraction import TileContraction
from compiler_plugin.spec.formats import CHUNK_BYTES, ELEMENT_BITS, INTEGERS
from compiler_plugin.targets.instructions import Instruction

#: The instructions take only signed bytes. Flipping an unsigned byte's top bit subtracts this from
#: it.
_UNSIGNED_EXCESS = 0x80


def lower(contraction: TileContraction, instruction: Instruction) -> list[Val]:
    a, b = contraction.in_memory
    lane = thread_id() % instruction.accumulator.lanes
    rows, columns = load(a, lane, instruction), load(b, lane, instruction)
    atoms = contraction.initial_atoms()

    def multiply(row: Val, column: Val, sums: Val) -> Val:
        # B goes first, which transposes the result into the layout that the table gives.
        shape = instruction.n, instruction.m, instruction.k
        return Val(amdgpu.mfma(*shape, column.raw, row.raw, sums.raw))

    for step in range(a.columns // instruction.k):
        for number, (row, column) in enumerate(product(rows, columns)):
            atoms[number] = multiply(row[step], column[step], atoms[number])
    if "ui8" not in (a.element, b.element):
        return atoms

    # An unsigned operand lacks 128 in every place, so each sum lacks 128 times the other's total.
    ones = [rows[0][0].like(1)] * len(rows[0])

    @cache
    def lacking(left: tuple[Val, ...], right: tuple[Val, ...]) -> Val:
        total = atoms[0].like(0)
        for row, column in zip(left, right, strict=True):
            total = multiply(row, column, total)
        return total * _UNSIGNED_EXCESS

    for number, (row, column) in enumerate(product(rows, columns)):
        if a.element == "ui8":
            atoms[number] += lacking(tuple(ones), tuple(column))
        if b.element == "ui8":
            atoms[number] += lacking(tuple(row), tuple(ones))
        if a.element == b.element:
            atoms[number] += _UNSIGNED_EXCESS**2 * a.columns
    return atoms


def load(tile: SharedTile, lane: Val, instruction: Instruction) -> list[list[Val]]:
    """Load this lane's operand for each instruction along K, for each `m` rows of the tile."""
    groups = instruction.accumulator.lanes // instruction.m
    length = tile.columns * ELEMENT_BITS[tile.element] // 8
    width = CHUNK_BYTES if length % (groups * CHUNK_BYTES) == 0 else CHUNK_BYTES // 2
    starts = [
        tile.at(lane % instruction.m, lane // instruction.m * width + byte)
        for byte in range(0, length, groups * width)
    ]
    element = "i8" if tile.element in INTEGERS else tile.element
    flip = _UNSIGNED_EXCESS * 0x01010101 if tile.element == "ui8" else 0

    def operands(row: int) -> list[Val]:
        type = vector_type(width // 4, "i32")
        words = [
            word ^ flip
            for start in starts
            for word in (start + row * tile.row_bytes).load(type).elements()
        ]
        count = len(words) // (tile.columns // instruction.k)
        return [
            vector_of(words[first : first + count]).regroup(element)
            for first in range(0, len(words), count)
        ]

    return [operands(row) for row in range(0, tile.rows, instruction.m)]
