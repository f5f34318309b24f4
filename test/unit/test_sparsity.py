"""`compress_2to4` and `expand_2to4`, and the stored form that docs/formats.md promises."""

import re

import ml_dtypes
import numpy as np
import pytest

from fp8_iree import ArgumentError, compress_2to4, expand_2to4

E4M3 = ml_dtypes.float8_e4m3fn


def test_stored_form():
    groups = [[1, 2, 0, 0], [3, 0, 4, 0], [5, 0, 0, 6], [0, 7, 8, 0]]
    groups += [[0, 9, 0, -1], [0, 0, -2, -3], [0, 0, 0, -4], [0, 0, 0, 0]]
    values, metadata = compress_2to4(np.array(groups, np.int8).reshape(1, 32))
    assert values.tolist() == [[1, 2, 3, 4, 5, 6, 7, 8, 9, -1, -2, -3, 0, -4, 0, 0]]
    assert (metadata.dtype, metadata.tobytes().hex()) == (np.int8, "849ced4c")


@pytest.mark.parametrize("dtype", [E4M3, ml_dtypes.float8_e5m2fnuz, np.uint8])
@pytest.mark.parametrize("shape", [(64,), (3, 5, 96), (0, 32), (2, 0)])
def test_round_trip(dtype, shape):
    rng = np.random.default_rng(0)
    is_kept = rng.permuted(np.resize([1, 1, 0, 0], shape).reshape(-1, 4), axis=1).reshape(shape)
    matrix = (rng.integers(0, 5, shape) * is_kept).astype(dtype)
    restored = expand_2to4(*compress_2to4(np.asfortranarray(matrix)))
    assert (restored.dtype, restored.shape) == (matrix.dtype, shape)
    assert restored.tobytes() == matrix.tobytes()


def test_negative_zero_is_a_zero_and_nan_is_not():
    matrix = np.resize([-0.0, np.nan, -0.0, 1], 32).astype(E4M3)
    restored = expand_2to4(*compress_2to4(matrix))
    np.testing.assert_array_equal(restored.astype(np.float32), matrix.astype(np.float32))


def crowded():
    matrix = np.zeros((4, 32), E4M3)
    matrix[2, 9:12] = matrix[3, :4] = 1
    return matrix


VALUES = np.ones((2, 16), E4M3)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (compress_2to4, [crowded()], "not 2:4 sparse: [2, 8:12] has 3 non-zeros"),
        (compress_2to4, [np.zeros((2, 32), np.float16)], "int8 or uint8, not float16"),
        (compress_2to4, [np.zeros((2, 36), E4M3)], "a multiple of 32 long"),
        (expand_2to4, [VALUES, np.zeros((2, 8), np.int8)], "bytes of shape (2, 4)"),
        (expand_2to4, [VALUES, np.uint8([[0x44] * 4, [0x44, 0x44, 0x54, 0]])], "at [1, 2] has"),
    ],
)
def test_refusals(function, arguments, message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        function(*arguments)
