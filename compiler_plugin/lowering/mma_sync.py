"""`vector.contract` as NVIDIA's warp instructions, whose operands `ldmatrix` brings in.

In bytes, the 8-bit and 16-bit instructions are alike: A is 16 rows of 32, and B is 8 rows of 32.
"""

from collections.abc import Sequence
from itertools import product

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm, vector

from compiler_plugin.dialects.tiles import RegisterTile, SharedTile
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.isa.ids import thread_id
from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Val, apply, constant, vector_of
from compiler_plugin.lowering.contraction import TileContraction
from compiler_plugin.spec.formats import CHUNK_BYTES, INTEGERS
from compiler_plugin.targets.instructions import Instruction

PTX_TYPES = {
    "f8E4M3FN": nvvm.MMATypes.e4m3,
    "f8E5M2": nvvm.MMATypes.e5m2,
    "f6E3M2FN": nvvm.MMATypes.e3m2,
    "f6E2M3FN": nvvm.MMATypes.e2m3,
    "f4E2M1FN": nvvm.MMATypes.e2m1,
    "si8": nvvm.MMATypes.s8,
    "ui8": nvvm.MMATypes.u8,
}

#: One instruction's operand, in 32-bit registers.
Registers = Sequence[Val]


def lower(contraction: TileContraction, instruction: Instruction) -> list[Val]:
    a, b = contraction.dense
    lane = thread_id() % instruction.accumulator.lanes
    atoms = contraction.initial_atoms()
    for k in range(0, a.columns, instruction.k):
        rows = load_a(a.slice_k(k, instruction.k), lane)
        columns = load_b(b.slice_k(k, instruction.k), lane)
        for number, (row, column) in enumerate(product(rows, columns)):
            if a.element == b.element and a.element not in INTEGERS:
                atoms[number] = _multiply(instruction, a.element, row, column, atoms[number])
            else:
                types = a.element, b.element
                atoms[number] = _multiply_mixed(instruction, types, row, column, atoms[number])
    return atoms


def load_a(tile: SharedTile | RegisterTile, lane: Val) -> list[Registers]:
    """Load the A operands. The four 8x16-byte matrices of each go down, and then across."""
    if isinstance(tile, RegisterTile):
        return [atom.elements() for atom in tile.atoms]
    start = tile.at(lane % 16, lane // 16 * CHUNK_BYTES)
    return [
        nvidia.load_matrices(start + row * tile.row_bytes, 4) for row in range(0, tile.rows, 16)
    ]


def load_b(tile: SharedTile, lane: Val) -> list[Registers]:
    """Load the B operands. Each is two matrices side by side, so one load brings two operands."""
    start = tile.at(lane % 8 + lane // 16 * 8, lane // 8 % 2 * CHUNK_BYTES)
    registers = []
    for row in range(0, tile.rows, 16):
        registers += nvidia.load_matrices(
            start + row * tile.row_bytes, min(tile.rows - row, 16) // 4
        )
    return [registers[first : first + 2] for first in range(0, len(registers), 2)]


def shape_of(instruction: Instruction) -> ir.Attribute:
    sizes = f"m = {instruction.m}, n = {instruction.n}, k = {instruction.k}"
    return ir.Attribute.parse(f"#nvvm.shape<{sizes}>")


def struct_like(sums: Val) -> ir.Type:
    """The type in which an `nvvm` instruction gives new sums."""
    return llvm.StructType.get_literal([sums.type.element_type] * sums.type.shape[0])


def as_vector(struct: ir.Value) -> Val:
    types = enumerate(llvm.StructType(struct.type).body)
    return vector_of([Val(llvm.extractvalue(type, struct, [index])) for index, type in types])


def _multiply(instruction: Instruction, element: str, a: Registers, b: Registers, sums: Val) -> Val:
    def matrix(registers: Registers) -> Val:
        rows = [vector_of([register]).regroup(element) for register in registers]
        result = constant(
            0.0, ir.VectorType.get([len(rows), *rows[0].type.shape], rows[0].type.element_type)
        )
        for number, row in enumerate(rows):
            result = Val(vector.insert(row.raw, result.raw, [], [number]))
        return result

    square = apply("vector.shape_cast", sums, type=ir.VectorType.get([2, 2], ops.type_named("f32")))
    shape = [instruction.m, instruction.n, instruction.k]
    result = apply("nvgpu.mma.sync", matrix(a), matrix(b), square, type=square.type, mmaShape=shape)
    return apply("vector.shape_cast", result, type=sums.type)


def _multiply_mixed(
    instruction: Instruction, elements: tuple[str, str], a: Registers, b: Registers, sums: Val
) -> Val:
    """Multiply with `nvvm.mma.sync`, since `nvgpu`'s op needs one type and saturates integers."""
    result = nvvm.MmaOp(
        struct_like(sums),
        shape_of(instruction),
        nvvm.MMALayout.row,
        nvvm.MMALayout.col,
        *([value.raw for value in operand] for operand in (a, b, sums.elements())),
        intOverflowBehavior=nvvm.MMAIntOverflow.wrapped if elements[0] in INTEGERS else None,
        multiplicandAPtxType=PTX_TYPES[elements[0]],
        multiplicandBPtxType=PTX_TYPES[elements[1]],
    ).result
    return as_vector(result)
