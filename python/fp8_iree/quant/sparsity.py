"""Converts 2:4 sparse matrices to and from their stored form, which docs/formats.md gives."""

import numpy as np
from numpy.typing import ArrayLike

from compiler_plugin.spec.formats import FLOAT8
from compiler_plugin.spec.tensors import SPARSE_MULTIPLE
from fp8_iree.errors import ArgumentError
from fp8_iree.runtime.arrays import Array, to_numpy
from fp8_iree.runtime.dtypes import NUMPY_TYPES

_TYPES = (*(NUMPY_TYPES[name] for name in FLOAT8), np.dtype(np.int8), np.dtype(np.uint8))
#: The shifts of the four two-bit positions in a byte of metadata.
_SHIFTS = np.arange(0, 8, 2, dtype=np.uint8)


def compress_2to4(matrix: ArrayLike) -> tuple[Array, Array]:
    """Split a matrix with at most two non-zeros in each four of a row into values and metadata."""
    codes = _checked(matrix, "the matrix", SPARSE_MULTIPLE)
    *rows, k = codes.shape
    quads = codes.reshape(*rows, k // 4, 4)
    is_zero = (np.arange(256, dtype=np.uint8).view(codes.dtype) == 0)[quads.view(np.uint8)]
    patterns = np.packbits(~is_zero, axis=-1, bitorder="little")[..., 0]

    is_crowded = np.array([pattern.bit_count() > 2 for pattern in range(16)])[patterns]
    if is_crowded.any():
        *row, quad = map(int, np.unravel_index(is_crowded.argmax(), is_crowded.shape))
        place = ", ".join([*map(str, row), f"{4 * quad}:{4 * quad + 4}"])
        count = int(patterns[(*row, quad)]).bit_count()
        raise ArgumentError(f"the matrix is not 2:4 sparse: [{place}] has {count} non-zeros")

    positions = np.array([_kept(pattern) for pattern in range(16)], np.uint8)[patterns]
    values = np.take_along_axis(quads, positions, axis=-1).reshape(*rows, k // 2)
    metadata = np.bitwise_or.reduce(positions.reshape(*rows, k // 8, 4) << _SHIFTS, axis=-1)
    return values, metadata.view(np.int8)


def _kept(pattern: int) -> list[int]:
    """The two positions of four to store: a pattern's set bits, then its first clear ones."""
    return sorted(sorted(range(4), key=lambda position: not pattern >> position & 1)[:2])


def expand_2to4(values: ArrayLike, metadata: ArrayLike) -> Array:
    """The inverse of `compress_2to4`. Unlike a kernel, it refuses metadata that is not valid."""
    codes, given = _checked(values, "the values", SPARSE_MULTIPLE // 2), to_numpy(metadata)
    *rows, pairs = codes.shape
    shape = (*rows, pairs // 4)
    if given.shape != shape or given.dtype not in (np.int8, np.uint8):
        raise ArgumentError(
            f"the metadata must be bytes of shape {shape}, not {given.dtype} of {given.shape}"
        )
    positions = (given.view(np.uint8)[..., None] >> _SHIFTS & 3).reshape(*rows, pairs // 2, 2)
    if (is_invalid := positions[..., 0] >= positions[..., 1]).any():
        *row, quad = map(int, np.unravel_index(is_invalid.argmax(), is_invalid.shape))
        raise ArgumentError(f"the metadata at {[*row, quad // 2]} has positions out of order")
    full = np.zeros((*rows, pairs // 2, 4), codes.dtype)
    np.put_along_axis(full, positions, codes.reshape(positions.shape), axis=-1)
    return full.reshape(*rows, 2 * pairs)


def _checked(given: ArrayLike, what: str, multiple: int) -> Array:
    array = to_numpy(given)
    if array.dtype not in _TYPES:
        raise ArgumentError(f"{what} must be of an FP8 type, int8 or uint8, not {array.dtype}")
    if not array.ndim or array.shape[-1] % multiple:
        raise ArgumentError(
            f"rows of {what} must be a multiple of {multiple} long, and the shape is {array.shape}"
        )
    return array
