"""Numbers as the bits that store them, and back."""

import math

import numpy as np

from fp8_iree.check.reference.estimates import Array, is_float, unsigned, width, wrap
from fp8_iree.runtime.dtypes import NUMPY_TYPES


def encoded(values: Array, element: str) -> Array:
    if not is_float(element):
        return unsigned(values, element)
    stored = values.astype(NUMPY_TYPES[element])
    return stored.view(f"u{stored.itemsize}").astype(np.uint64)


def decoded(codes: Array, element: str) -> Array:
    """What the low bits of `codes` stand for."""
    codes = np.asarray(unsigned(codes, element))
    if is_float(element):
        dtype = NUMPY_TYPES[element]
        return codes.astype(f"u{dtype.itemsize}").view(dtype).astype(np.float64)
    return wrap(codes, element)


def bitcast(array: Array, source: str, target: str) -> Array:
    """Between types of different widths, rows change in length, and low bits come first."""
    codes, given, wanted = np.asarray(encoded(array, source)), width(source), width(target)
    shifts = np.arange(0, max(given, wanted), min(given, wanted), dtype=np.uint64)
    if given > wanted:
        codes = codes[..., None] >> shifts
        codes = codes.reshape(*array.shape[:-1], math.prod(array.shape[-1:]) * len(shifts))
    elif given < wanted:
        codes = (codes.reshape(-1, len(shifts)) << shifts).sum(-1)
    return np.asarray(decoded(codes, target))


def held_in(array: Array, stored: str, format: str) -> Array:
    """What a tensor of an `fp8.scaled_matmul` holds: only four-bit codes share a byte."""
    if width(format) == 4 and array.ndim:
        values = bitcast(array, stored, format)
    else:
        values = decoded(encoded(array, stored), format)
    return np.asarray(unsigned(values, format).astype(np.int64) if "ui" in format else values)


def with_zeros(values: Array, metadata: Array) -> Array:
    """A 2:4 sparse operand in full. Positions that do not increase stand for 0 and 1."""
    groups = *values.shape[:-1], 2 * metadata.shape[-1]
    positions = (metadata.astype(np.int64)[..., None] >> np.arange(0, 8, 2) & 3).reshape(*groups, 2)
    positions[positions[..., 0] >= positions[..., 1]] = 0, 1
    full = np.zeros((*groups, 4), values.dtype)
    np.put_along_axis(full, positions, values.reshape(*groups, 2), axis=-1)
    return full.reshape(*groups[:-1], 4 * groups[-1])
