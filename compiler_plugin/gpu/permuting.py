"""Moves bytes between a thread's registers, with NVIDIA's `prmt` or AMD's `v_perm_b32`."""

from collections.abc import Sequence

from iree.compiler.dialects import llvm

from compiler_plugin.ir.values import Int, Val, as_val
from compiler_plugin.targets import Gpu


def pick_bits(target: Gpu) -> int:
    """The width in bits of each of the four fields of a byte selector."""
    return 8 if target.driver == "hip" else 4


def selector(target: Gpu, *picks: int) -> int:
    """The selector that picks, for each byte of a result from the lowest, one of eight bytes."""
    return sum(pick << place * pick_bits(target) for place, pick in enumerate(picks))


def permute(target: Gpu, low: Int, high: Int, picks: Int) -> Val:
    """Four of the bytes of two words, of which `low` has 0 to 3. `picks` is a `selector`."""
    is_amd = target.driver == "hip"
    name, words = ("llvm.amdgcn.perm", (high, low)) if is_amd else ("llvm.nvvm.prmt", (low, high))
    operands = [as_val(operand).raw for operand in (*words, picks)]
    return Val(llvm.CallIntrinsicOp(operands[0].type, name, operands, [], []).result)


def transpose(target: Gpu, words: Sequence[Val], row_mask: Int = 0) -> list[Val]:
    """Transpose a square matrix that has a word for each row: 4x4 bytes, or 2x2 halves.

    Row `i` of the result is column `i ^ row_mask`, at no cost even if `row_mask` differs by lane.
    """
    each_pick = selector(target, 1, 1, 1, 1)

    def halves(low: Val, high: Val, flip: Int) -> list[Val]:
        picks = (selector(target, i, i + 1, i + 4, i + 5) for i in (0, 2))
        return [permute(target, low, high, pick ^ flip) for pick in picks]

    if len(words) == 2:
        return halves(words[0], words[1], row_mask * (2 * each_pick))
    zips = [selector(target, i, i + 4, i + 1, i + 5) ^ row_mask * each_pick for i in (0, 2)]
    upper, lower = ([permute(target, a, b, z) for z in zips] for a, b in (words[:2], words[2:]))
    return [row for pair in zip(upper, lower, strict=True) for row in halves(*pair, 0)]
