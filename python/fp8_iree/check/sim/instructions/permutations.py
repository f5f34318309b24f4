"""The byte permutes, which make a word from any four of two words' bytes."""

import numpy as np

from fp8_iree.check.sim.types import Array


def _byte(low: Array, high: Array, number: Array) -> Array:
    return np.asarray(np.where(number & 4, high, low) >> 8 * (number & 3) & 0xFF)


def _prmt(a: Array, b: Array, selector: Array) -> Array:
    """NVIDIA's `prmt`.

    The selector has a nibble for each byte of the result: a source byte's number, and a top bit
    that asks for that byte's sign in every bit.
    """
    word: Array = np.zeros((1, 1), np.uint32)
    for place in range(4):
        pick = selector >> 4 * place
        byte = _byte(a, b, pick)
        word = word | np.where(pick & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return word


def _v_perm(s0: Array, s1: Array, selector: Array) -> Array:
    """AMD's `v_perm_b32`.

    The selector has a byte for each byte of the result: 0 to 7 choose a source byte, 8 to 11 a
    half's sign, 12 zeros, and the rest ones.
    """
    word: Array = np.zeros((1, 1), np.uint32)
    for place in range(4):
        pick = selector >> 8 * place & 0xFF
        sign = (_byte(s1, s0, 2 * pick + 1) >> 7) * 0xFF
        fixed = (pick > 12) * np.uint32(0xFF)
        byte = np.where(pick < 8, _byte(s1, s0, pick), np.where(pick < 12, sign, fixed))
        word = word | byte << 8 * place
    return word


INTRINSICS = {"llvm.nvvm.prmt": _prmt, "llvm.amdgcn.perm": _v_perm}
