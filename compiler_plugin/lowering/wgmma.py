"""`vector.contract` as Hopper's warpgroup instructions, which read both operands from memory."""

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.formats import INTEGERS
from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Val, apply, vector_of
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
    shape = ir.Attribute.parse(
        f"#nvvm.shape<m = {instruction.m}, n = {b.rows}, k = {instruction.k}>"
    )

    slabs = []
    for slab in range(a.rows // instruction.m):
        sums = apply("llvm.mlir.undef", type=struct).raw
        for index, value in enumerate(given[slab * per_slab : (slab + 1) * per_slab]):
            sums = llvm.insertvalue(sums, value.raw, [index])
        slabs.append(sums)

    a_start, b_start = _descriptor_start(a), _descriptor_start(b)
    nvvm.wgmma_fence_aligned()
    for k in range(0, a.columns, instruction.k):
        for slab, sums in enumerate(slabs):
            slabs[slab] = nvvm.WgmmaMmaAsyncOp(
                struct,
                sums,
                _descriptor(a_start, a.slice_k(k, instruction.k), slab * instruction.m).raw,
                _descriptor(b_start, b.slice_k(k, instruction.k), 0).raw,
                shape,
                nvvm.WGMMATypes[_TYPES[a.element]],
                nvvm.WGMMATypes[_TYPES[b.element]],
                nvvm.WGMMATypes["s32" if a.element in INTEGERS else "f32"],
                nvvm.WGMMAScaleOut.one if given or k else nvvm.WGMMAScaleOut.zero,
                nvvm.WGMMAScaleIn.one,
                nvvm.WGMMAScaleIn.one,
                nvvm.MMALayout.row,
                nvvm.MMALayout.col,
            ).result
    nvvm.wgmma_commit_group_sync_aligned()

    values = [
        Val(llvm.extractvalue(element, sums, [index]))
        for sums in slabs
        for index in range(per_slab)
    ]
    return [
        vector_of(values[first : first + per_atom]) for first in range(0, len(values), per_atom)
    ]


def _descriptor_start(tile: SharedTile) -> Val:
    """Descriptors count shared memory in units of 16 bytes, in 14 bits."""
    return tile.start.integer("i32") >> 4 & 0x3FFF


def _descriptor(start: Val, tile: SharedTile, row: int) -> Val:
    """The hardware applies the swizzle to the address, so a step along K is a plain offset."""
    address = start + (row * tile.row_bytes + tile.first_byte) // 16
    eight_rows = 8 * tile.row_bytes // 16
    return address.to("i64") | (_SWIZZLE_MODES[tile.row_bytes] << 62 | eight_rows << 32)
