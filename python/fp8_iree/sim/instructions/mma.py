"""NVIDIA's `mma.sync`, of shape 16x8xK. Lanes work in quads, and quad q has row q of each half."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from fp8_iree.sim.decoder import Aggregate, Decoder, Op, Symbol, as_struct, decodes, elements
from fp8_iree.sim.instructions import matrices
from fp8_iree.sim.instructions.matrices import Layout
from fp8_iree.sim.instructions.nvidia import WARP

FORMATS: dict[str, Any] = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "s8": np.int8,
    "u8": np.uint8,
}


@cache
def fragment_layout(rows: int, columns: int, run: int) -> Layout:
    """A matrix as 8-row blocks, down and then across. In each, a lane has `run` neighbours."""
    down = rows // 8
    return Layout(
        WARP,
        rows * columns // WARP,
        lambda lane, e: (
            e // run % down * 8 + lane // 4,
            (e // run // down * 4 + lane % 4) * run + e % run,
        ),
    )


@decodes("nvvm.mma.sync")
def _mma(decoder: Decoder, op: Op) -> Aggregate:
    a, b, sums = op.groups()
    names = [op.word(f"multiplicand{side}PtxType", "f16") for side in "AB"]
    op.require(all(name in FORMATS for name in names), f"multiplying {' by '.join(names)}")
    run = 4 // np.dtype(FORMATS[names[0]]).itemsize
    k = 8 * run
    form = op.word("shape"), op.word("layoutA"), op.word("layoutB"), len(sums)
    op.require(form == (f"m = 16, n = 8, k = {k}", "row", "col", 4), "this form")
    op.require(op.word("intOverflowBehavior") != "satfinite", "saturation")

    def joined(registers: list[Symbol], first: int) -> Symbol:
        count = op.operand_type(first).count
        return tuple(part for each in registers for part in elements(each, count))

    left = matrices.operand(decoder, fragment_layout(16, k, run), FORMATS[names[0]], joined(a, 0))
    right = matrices.operand(
        decoder, fragment_layout(8, k, run), FORMATS[names[1]], joined(b, len(a))
    )
    layout = fragment_layout(16, 8, 2)
    return as_struct(matrices.product(decoder, layout, left, right, joined(sums, -1)), 4)
