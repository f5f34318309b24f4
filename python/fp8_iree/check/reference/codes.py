"""Converts between numbers and the bits that store them."""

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
    """The values of type `element` that the low bits of `codes` stand for."""
    codes = np.asarray(unsigned(codes, element))
    if is_float(element):
        dtype = NUMPY_TYPES[element]
        return codes.astype(f"u{dtype.itemsize}").view(dtype).astype(np.float64)
    return wrap(codes, element)


def bitcast(array: Array, source: str, target: str) -> Array:
    """Reinterpret an array's bits. If the widths differ, rows change length, low bits first."""
    codes, given, wanted = np.asarray(encoded(array, source)), width(source), width(target)
    shifts = np.arange(0, max(given, wanted), min(given, wanted), dtype=np.uint64)
    if given > wanted:
        codes = codes[..., None] >> shifts
        codes = codes.reshape(*array.shape[:-1], math.prod(array.shape[-1:]) * len(shifts))
    elif given < wanted:
        codes = (codes.reshape(-1, len(shifts)) << shifts).sum(-1)
    return np.asarray(decoded(codes, target))


def held_in(array: Array, stored: str, format: str) -> Array:
    """Decode a tensor of an `fp8.scaled_matmul` as `format`. Only four-bit codes share a byte."""
    if width(format) == 4 and array.ndim:
        values = bitcast(array, stored, format)
    else:
        values = decoded(encoded(array, stored), format)
    return np.asarray(unsigned(values, format).astype(np.int64) if "ui" in format else values)


def with_zeros(values: Array, metadata: Array) -> Array:
    """Expand a 2:4 sparse operand to a dense one. Positions that do not increase mean 0 and 1."""
    quads = *values.shape[:-1], 2 * metadata.shape[-1]
    positions = (metadata.astype(np.int64)[..., None] >> np.arange(0, 8, 2) & 3).reshape(*quads, 2)
    positions[positions[..., 0] >= positions[..., 1]] = 0, 1
    full = np.zeros((*quads, 4), values.dtype)
    np.put_along_axis(full, positions, values.reshape(*quads, 2), axis=-1)
    return full.reshape(*quads[:-1], 4 * quads[-1])
