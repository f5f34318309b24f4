"""`vector.contract` as Hopper's warpgroup instructions, which read operands from memory."""

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from compiler_plugin.dialects.tiles import RegisterTile, SharedTile
from compiler_plugin.formats import ELEMENT_BITS, INTEGERS
from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Val, apply, as_val, vector_of
from compiler_plugin.kernels import nvidia
from compiler_plugin.lowering.contraction import TileContraction
from compiler_plugin.targets.instructions import Instruction

_TYPES = {
    "f8E4M3FN": "e4m3",
    "f8E5M2": "e5m2",
    "f16": "f16",
    "bf16": "bf16",
    "si8": "s8",
    "ui8": "u8",
}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


def lower(contraction: TileContraction, instruction: Instruction) -> list[Val]:
    """Issue one group of wgmmas. The results are in flight until the kernel waits for them."""
    a, b = contraction.a, contraction.b
    if b.rows > instruction.n:
        raise ops.error_at(contraction.split, f"wgmma takes at most {instruction.n} columns")
    element = ops.element_of(contraction.atom_type)
    per_atom = len(instruction.accumulator.registers)
    per_slab = b.rows * instruction.m // instruction.accumulator.lanes
    struct = llvm.StructType.get_literal([element] * per_slab)
    given = [each for atom in contraction.accumulators or () for each in atom.elements()]

    slabs = []
    for slab in range(a.rows // instruction.m):
        sums = apply("llvm.mlir.undef", type=struct).raw
        for index, value in enumerate(given[slab * per_slab : (slab + 1) * per_slab]):
            sums = llvm.insertvalue(sums, value.raw, [index])
        slabs.append(sums)

    issue = _from_registers if isinstance(a, RegisterTile) else _from_memory
    lefts, rights = _left_operands(a, instruction), _descriptors(b, 0, instruction)
    nvvm.wgmma_fence_aligned()
    for step, right in enumerate(rights):
        for slab, sums in enumerate(slabs):
            adds = bool(given or step)
            slabs[slab] = issue(contraction, instruction, sums, lefts[slab][step], right, adds)
    nvvm.wgmma_commit_group_sync_aligned()

    values = [
        Val(llvm.extractvalue(element, sums, [index]))
        for sums in slabs
        for index in range(per_slab)
    ]
    return [
        vector_of(values[first : first + per_atom]) for first in range(0, len(values), per_atom)
    ]


def _left_operands(a: SharedTile | RegisterTile, instruction: Instruction) -> list[list[Val]]:
    """For each slab, and each of its instructions: a descriptor, or four registers."""
    if isinstance(a, SharedTile):
        return [_descriptors(a, row, instruction) for row in range(0, a.rows, instruction.m)]
    # Registers that are written after the fence would make ptxas add another.
    atoms = [vector_of(list(map(nvidia.pinned, atom.elements()))) for atom in a.atoms]
    steps = a.columns // instruction.k
    return [atoms[first : first + steps] for first in range(0, len(atoms), steps)]


def _descriptors(tile: SharedTile, row: int, instruction: Instruction) -> list[Val]:
    """For each step along K, which is a plain offset, since the hardware swizzles the address."""
    # Descriptors count shared memory in units of 16 bytes, in 14 bits.
    start = tile.start.integer("i32") >> 4 & 0x3FFF
    layout = _SWIZZLE_MODES[tile.row_bytes] << 62 | 8 * tile.row_bytes // 16 << 32
    steps = (tile.slice_k(k, instruction.k) for k in range(0, tile.columns, instruction.k))
    return [(start + (row * tile.row_bytes + s.first_byte) // 16).to("i64") | layout for s in steps]


def _from_memory(
    contraction: TileContraction,
    instruction: Instruction,
    sums: ir.Value,
    a: Val,
    b: Val,
    adds: bool,
) -> ir.Value:
    shape = f"#nvvm.shape<m = {instruction.m}, n = {contraction.b.rows}, k = {instruction.k}>"
    return nvvm.WgmmaMmaAsyncOp(
        sums.type,
        sums,
        a.raw,
        b.raw,
        ir.Attribute.parse(shape),
        nvvm.WGMMATypes[_TYPES[contraction.a.element]],
        nvvm.WGMMATypes[_TYPES[contraction.b.element]],
        nvvm.WGMMATypes["s32" if contraction.a.element in INTEGERS else "f32"],
        nvvm.WGMMAScaleOut.one if adds else nvvm.WGMMAScaleOut.zero,
        nvvm.WGMMAScaleIn.one,
        nvvm.WGMMAScaleIn.one,
        nvvm.MMALayout.row,
        nvvm.MMALayout.col,
    ).result


def _from_registers(
    contraction: TileContraction,
    instruction: Instruction,
    sums: ir.Value,
    a: Val,
    b: Val,
    adds: bool,
) -> ir.Value:
    """This form has no op."""
    count, f32 = contraction.b.rows // 2, ops.type_named("f32")
    types = ".".join(_TYPES[each.element] for each in (contraction.a, contraction.b))
    outputs, words = (
        ", ".join(f"${i}" for i in r) for r in (range(count), range(2 * count, 2 * count + 4))
    )
    # Both operands keep their signs, and 16-bit ones must also say that B is not transposed.
    modifiers = "1, 1" + ", 0" * (ELEMENT_BITS[contraction.a.element] == 16)
    text = (
        f"{{ .reg .pred p; setp.ne.b32 p, ${2 * count + 5}, 0; wgmma.mma_async.sync.aligned"
        f".m{instruction.m}n{contraction.b.rows}k{instruction.k}.f32.{types}"
        f" {{{outputs}}}, {{{words}}}, ${2 * count + 4}, p, {modifiers}; }}"
    )
    constraints = ",".join([*["=f"] * count, *map(str, range(count)), *"rrrrln"])
    given = [Val(llvm.extractvalue(f32, sums, [index])) for index in range(count)]
    operands = (*given, *a.elements(), b, as_val(int(adds)))
    return nvidia.inline_ptx(text, constraints, *operands, result=sums.type).result
