"""`lower-contract`: `vector.contract` becomes the chip's matrix instructions."""

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.dialects import tiles
from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Val
from compiler_plugin.lowering import (
    block_scale,
    mfma,
    mma_sparse,
    mma_sync,
    scaled_mfma,
    smfmac,
    tcgen05,
    wgmma,
    wmma,
)
from compiler_plugin.lowering.contraction import READS, TileContraction
from compiler_plugin.passes.base import Pass
from compiler_plugin.targets import Gpu
from compiler_plugin.targets.instructions import Instruction

_FAMILIES: dict[str, Callable[[TileContraction, Instruction], list[Val]]] = {
    "mfma": mfma.lower,
    "scaled_mfma": scaled_mfma.lower,
    "smfmac": smfmac.lower,
    "wmma": wmma.lower,
    "mma.block_scale": block_scale.lower,
    "mma.sync": mma_sync.lower,
    "mma.sp": mma_sparse.lower,
    "mma.sp::ordered_metadata": mma_sparse.lower,
    "tcgen05": tcgen05.lower,
    "wgmma": wgmma.lower,
    "wgmma.sp": wgmma.lower,
}

#: The ops that only describe a contraction's tiles, and are erased once it is lowered.
_SCAFFOLDING = (
    "vector.transfer_write",
    "vector.contract",
    *READS,
    tiles.JOIN,
    tiles.SHARED_TILE,
    tiles.SCALE_TILE,
    tiles.SPARSE_TILE,
    tiles.TENSOR_TILE,
)


@dataclass(frozen=True)
class LowerContract(Pass):
    """Choose the instruction from each contraction's shape and types, and emit it."""

    name = "lower-contract"
    target: Gpu

    def run(self, module: ir.Operation) -> None:
        for function in ops.walk_symbols(module, "func.func"):
            if ops.walk(function, tiles.SHARED_TILE):
                for op in ops.walk(function, "vector.contract"):
                    _lower(op, self.target)
                for op in reversed(ops.walk(function, *_SCAFFOLDING)):
                    if not any(map(ops.users, op.results)):
                        op.erase()
        ops.run_upstream(module, "canonicalize", "cse")


def _lower(op: ir.Operation, target: Gpu) -> None:
    contraction = TileContraction.read(op)
    a, b = contraction.a, contraction.b
    is_sparse = isinstance(a, tiles.SparseTile)
    # An instruction that the chip lacks would abort LLVM, so this check is the user's only message.
    known = target.instructions_for(a.element, b.element, contraction.block_scale, is_sparse)
    instruction = next(filter(contraction.fits, known), None)
    if instruction is None:
        what = f"{a.rows}x{b.rows}x{a.columns} of {'sparse ' * is_sparse}{a.element} by {b.element}"
        if scale := contraction.block_scale:
            what += f", with an {scale.format} scale for every {scale.block}"
        raise ops.error_at(op, f"{target.name} has no matrix instruction for {what}")
    with ops.before(op):
        atoms = _FAMILIES[instruction.family](contraction, instruction)
    ops.replace(contraction.split, [atom.raw for atom in atoms])
