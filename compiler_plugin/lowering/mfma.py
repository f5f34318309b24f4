"""`vector.contract` as AMD's matrix instructions.

For both operands, lane `l` holds row `l % m`, and the groups of `m` lanes divide K among them.
A sum does not care which group takes which part of K, provided that both operands agree. So each
lane reads whole 16-byte chunks, and deals their words out to as many instructions as they feed.
"""

from itertools import product

from iree.compiler.dialects import amdgpu

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.formats import CHUNK_BYTES, ELEMENT_BYTES
from compiler_plugin.ir.values import Val, vector_of, vector_type
from compiler_plugin.kernels.kernel import thread_id
from compiler_plugin.lowering.contraction import TileContraction
from compiler_plugin.targets.instructions import Instruction


def lower(contraction: TileContraction, instruction: Instruction) -> list[Val]:
    a, b = contraction.a, contraction.b
    lane = thread_id() % instruction.accumulator.lanes
    rows, columns = _load(a, lane, instruction), _load(b, lane, instruction)
    atoms = contraction.initial_atoms()
    for step in range(a.columns // instruction.k):
        for number, (row, column) in enumerate(product(rows, columns)):
            # B goes first, which transposes the result into the layout that the table gives.
            operands = column[step].raw, row[step].raw, atoms[number].raw
            atoms[number] = Val(amdgpu.mfma(instruction.n, instruction.m, instruction.k, *operands))
    return atoms


def _load(tile: SharedTile, lane: Val, instruction: Instruction) -> list[list[Val]]:
    """For each `m` rows of the tile, this lane's operand for each instruction along K."""
    groups = instruction.accumulator.lanes // instruction.m
    length = tile.columns * ELEMENT_BYTES[tile.element]
    width = CHUNK_BYTES if length % (groups * CHUNK_BYTES) == 0 else CHUNK_BYTES // 2
    starts = [
        tile.at(lane % instruction.m, lane // instruction.m * width + byte)
        for byte in range(0, length, groups * width)
    ]

    def operands(row: int) -> list[Val]:
        type = vector_type(width // 4, "i32")
        words = [
            word
            for start in starts
            for word in (start + row * tile.row_bytes).load(type).elements()
        ]
        count = len(words) // (tile.columns // instruction.k)
        return [
            vector_of(words[first : first + count]).regroup(tile.element)
            for first in range(0, len(words), count)
        ]

    return [operands(row) for row in range(0, tile.rows, instruction.m)]
