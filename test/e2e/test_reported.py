"""Sizes and values at which other FP8 libraries are known to fail, where no other test has them."""

import numpy as np
import pytest
import quantisers
from programs import E4M3, Function, module_text, product

from fp8_iree.dtypes import NUMPY_TYPES

FP8 = NUMPY_TYPES[E4M3]


@pytest.mark.front_end
def test_an_odd_count_of_k_tiles_and_an_output_scale(backend):
    def build(f):
        sums = f.matmul(f.tensor(E4M3, 16, 192), f.tensor(E4M3, 24, 192))
        return f.map("m n,  -> m n", [sums, f.scale()], lambda x, s: product(x, s).to(E4M3))

    program = backend.compile(str(Function("main", build))).program
    for scale, expected in ((1.0, 192), (0.5, 96)):
        result = program(np.ones((16, 192), FP8), np.ones((24, 192), FP8), np.float32(scale))
        np.testing.assert_array_equal(result.astype(np.float32), np.full((16, 24), expected))


@pytest.mark.front_end
def test_scales_that_are_zero_negative_or_infinite(backend):
    def rows(f):
        sums = f.matmul(f.tensor(E4M3, 4, 256), f.tensor(E4M3, 8, 256))
        return f.map("m n, m -> m n", [sums, f.scale(4)], product)

    def blocks(f):
        inputs = [f.tensor(E4M3, 4, 256), f.tensor(E4M3, 8, 256), f.scale(4, 2)]
        return f.sum("m k, n k, m k/128 -> m n", inputs)

    program = backend.compile(
        module_text([Function(f.__name__, f) for f in (rows, blocks)])
    ).program
    ones = np.ones((4, 256), FP8), np.ones((8, 256), FP8)
    by_row = program(*ones, np.float32([0, -2, np.inf, np.nan]), function="rows")
    np.testing.assert_array_equal(by_row.T, [[0, -512, np.inf, np.nan]] * 8)
    scales = np.float32([[0, 1], [-2, 1], [np.inf, 1], [np.inf, -np.inf]])
    by_block = program(*ones, scales, function="blocks")
    np.testing.assert_array_equal(by_block.T, [[128, -128, np.inf, np.nan]] * 8)


@pytest.mark.by_default("cpu")
@pytest.mark.parametrize("group", [32, 64, 256])
def test_four_bit_groups_over_a_long_odd_k(group, backend):
    def build(f, k=8256):
        inputs = [f.nibbles("i4", 24, k), f.scale(24, -(-k // group), element="f16")]
        nest = f"n k, n k/{group} -> n k"
        weights = f.map(nest, inputs, lambda w, s: w.cast("arith.sitofp", "f16") * s)
        return f.matmul(f.tensor("f16", 5, k), weights)

    function = Function("main", build)
    compiled = backend.compile(str(function))
    compiled.check("main", function.inputs({}, True, np.random.default_rng(0)), exact=True)


@pytest.mark.hardware
def test_quantising_more_than_31_bits_of_offset(backend):
    m, n = 524416, 4096
    function = Function("main", lambda f: quantisers.by_rows(f, f.tensor("bf16", m, n)))
    program = backend.compile(str(function)).program
    x = np.zeros((m, n), NUMPY_TYPES["bf16"])
    x[-2:, -1] = 448, -896
    codes, scales = program(x)
    np.testing.assert_array_equal(codes[-3:, -1].astype(np.float32), [0, 448, -448])
    np.testing.assert_array_equal(scales[-2:], [1, 2])
