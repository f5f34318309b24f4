"""The matrix instructions, as tables."""

from dataclasses import dataclass
from itertools import product

from compiler_plugin.targets.layouts import WGMMA_64X8, LaneLayout


@dataclass(frozen=True)
class Instruction:
    """`D[m, n] += A[m, k] * B[n, k]` in f32, issued by `accumulator.lanes` lanes together."""

    #: Names the file in `compiler_plugin.lowering` that emits it.
    family: str
    m: int
    #: The widest N. The instruction also takes any narrower multiple of its accumulator's width.
    n: int
    k: int
    operand_types: frozenset[tuple[str, str]]
    accumulator: LaneLayout
    #: The running sum keeps only about 13 fraction bits, so precise mode has to promote it.
    narrow_sum: bool = False

    def name(self, n: int) -> str:
        """Its name when it is used on `n` columns."""
        return f"{self.family}.m{self.m}n{min(n, self.n)}k{self.k}"


def any_pair(*types: str) -> frozenset[tuple[str, str]]:
    return frozenset(product(types, types))


OCP = any_pair("f8E4M3FN", "f8E5M2")
HALVES = any_pair("f16") | any_pair("bf16")

WGMMA = (
    Instruction("wgmma", 64, 256, 32, OCP, WGMMA_64X8, narrow_sum=True),
    Instruction("wgmma", 64, 256, 16, HALVES, WGMMA_64X8),
)
