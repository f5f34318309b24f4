"""Seeded random arguments, for trying a program that comes with none."""

import numpy as np

from fp8_iree.runtime.arrays import Array
from fp8_iree.runtime.signature import Signature, ValueType


def arguments(signature: Signature, dynamic_size: int, seed: int = 0) -> list[Array]:
    rng = np.random.default_rng(seed)
    arrays = [random(type, shape_of(type, dynamic_size), rng) for type in signature.arguments]
    if shapes := [matmul["shape"] for matmul in signature.matmuls if matmul.get("groups")]:
        # Vectors of i32 are then likely to be the groups' bounds, which should spread over M.
        rows = int(shapes[0].partition("x")[0].replace("?", str(dynamic_size)))
        for bounds in (array for array in arrays if array.dtype == np.int32 and array.ndim == 1):
            bounds[:] = np.sort([*rng.integers(0, rows + 1, len(bounds)), rows])[1:]
    return arrays


def shape_of(type: ValueType, dynamic_size: int) -> tuple[int, ...]:
    return tuple(dynamic_size if size is None else size for size in type.shape or ())


def random(type: ValueType, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Normally distributed floats, or small integers. Bytes are finite if read as FP8."""
    dtype = type.dtype
    if dtype.kind not in "biu":
        values = np.asarray(rng.standard_normal(shape, np.float32))
        return (np.abs(values) if type.element == "f8E8M0FNU" else values).astype(dtype)
    if dtype.kind != "b" and dtype.itemsize == 1:
        codes = rng.integers(0x28, 0x50, shape) | rng.integers(0, 2, shape) << 7
        return np.asarray(codes).astype(np.uint8).view(dtype)
    return np.asarray(rng.integers(0, 2, shape)).astype(dtype)
