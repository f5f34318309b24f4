"""Sizes and values at which other FP8 libraries are known to fail, where no other test has them."""

from functools import partial

import numpy as np
import pytest
import quantisers
from programs import E4M3, Function, module_text, product

import fp8_iree
from fp8_iree.runtime.dtypes import NUMPY_TYPES

FP8 = NUMPY_TYPES[E4M3]


@pytest.mark.usually("cpu", "gfx942")
def test_an_odd_count_of_k_tiles_and_an_output_scale(backend):
    def build(f):
        sums = f.matmul(f.tensor(E4M3, 16, 192), f.tensor(E4M3, 24, 192))
        return f.map("m n,  -> m n", [sums, f.scale()], lambda x, s: product(x, s).to(E4M3))

    program = backend.compile(str(Function("main", build))).program
    for scale, expected in ((1.0, 192), (0.5, 96)):
        result = program(np.ones((16, 192), FP8), np.ones((24, 192), FP8), np.float32(scale))
        np.testing.assert_array_equal(result.astype(np.float32), np.full((16, 24), expected))


@pytest.mark.usually("cpu", "gfx942")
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


@pytest.mark.usually("cpu", "gfx950")
def test_an_infinite_scale_before_the_sum_spoils_only_its_row(backend):
    def build(f):
        a = f.map("m k, m -> m k", [f.tensor(E4M3, 3, 32), f.scale(3)], product)
        return f.matmul(a, f.tensor(E4M3, 8, 32).to("f32"))

    program = backend.compile(str(Function("main", build))).program
    result = program(np.ones((3, 32), FP8), np.float32([-np.inf, 0, -1]), np.ones((8, 32), FP8))
    np.testing.assert_array_equal(result.T, [[-np.inf, 0, -32]] * 8)


def with_blocks(f, m, n, k, loops="m k/128, n/128 k/128"):
    counts = {"m": m, "n/128": -(-n // 128), "k/128": "B" if k == "K" else -(-k // 128)}
    scales = [f.scale(*map(counts.get, each.split())) for each in loops.split(",")]
    return f.sum(f"m k, n k, {loops} -> m n", [f.tensor(E4M3, m, k), f.tensor(E4M3, n, k), *scales])


@pytest.mark.usually("cpu")
@pytest.mark.parametrize("shape", [(1, 24, 1152), (3, 24, 100), (5, 576, 2048)], ids=str)
def test_few_rows_and_partial_blocks(shape, backend):
    function = Function("main", lambda f: with_blocks(f, *shape))
    compiled = backend.compile(str(function))
    (matmul,) = compiled.program.signature().matmuls
    assert "left_to_iree" not in matmul
    compiled.check("main", function.inputs({}, True, np.random.default_rng(0)), exact=True)


@pytest.mark.usually("cpu")
def test_empty_sums_with_block_scales(backend):
    function = Function("main", lambda f: with_blocks(f, "M", 136, "K") + f.tensor("f32", "M", 136))
    compiled = backend.compile(str(function))
    for m, k in ((0, 128), (5, 0), (0, 0), (3, 129)):
        inputs = function.inputs(
            {"M": m, "K": k, "B": -(-k // 128)}, True, np.random.default_rng(0)
        )
        compiled.check("main", inputs, exact=True)


@pytest.mark.usually("sm_90a", "gfx942")
@pytest.mark.parametrize("nest", ["m k, n k -> m n", "k m, k n -> m n"])
def test_operands_that_end_inside_a_word(nest, backend):
    """The simulator, like `compute-sanitizer`, faults on any byte past a tensor."""
    shapes = [("M", 99), (35, 99)] if nest[0] == "m" else [(99, "M"), (99, 35)]
    function = Function("main", lambda f: f.matmul(*(f.tensor(E4M3, *s) for s in shapes), nest))
    compiled = backend.compile(str(function), repack=False)
    for m in (1, 2, 67):
        compiled.check(
            "main", function.inputs({"M": m}, True, np.random.default_rng(m)), exact=True
        )


@pytest.mark.usually("cpu")
def test_every_order_and_view_of_a_scale_agrees(backend):
    m, n, k = 5, 136, 256

    def build(f, way):
        a, b = f.tensor(E4M3, m, k), f.tensor(E4M3, n, k)
        (by_block, block_loops, _), (by_column, column_loops, _) = way
        sums = f.sum(f"m k, n k, {block_loops} -> m n", [a, b, by_block(f)])
        return f.map(f"m n, {column_loops} -> m n", [sums, by_column(f)], product)

    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (rows, k)).astype(np.float32) for rows in (m, n))
    wide, long = (2.0 ** rng.integers(-4, 4, shape).astype("f") for shape in ((m + 1, 4), n + 3))
    s, t = wide[1:, 1:3], long[3:]
    # Each way to pass a scale: its tensor, that tensor's loops, and the argument.
    blocks = [
        (lambda f: f.scale(m, 2), "m k/128", s),
        (lambda f: f.scale(2, m), "k/128 m", s.T),
        (lambda f: f.slice(f.scale(m + 1, 4), [1, 1], [m, 2]), "m k/128", wide),
    ]
    columns = [
        (lambda f: f.scale(n, 1), "n 0", t[:, None]),
        (lambda f: f.scale(1, n), "0 n", t[None]),
        (lambda f: f.slice(f.scale(n + 3), [3], [n]), "n", long),
    ]
    ways = dict(zip(("rows", "columns", "slices"), zip(blocks, columns, strict=True), strict=True))
    functions = [Function(name, partial(build, way=way)) for name, way in ways.items()]
    program = backend.compile(module_text(functions)).program
    expected = (a * np.repeat(s, 128, axis=1)) @ b.T * t
    for name, way in ways.items():
        scales = [argument for _, _, argument in way]
        result = program(a.astype(FP8), b.astype(FP8), *scales, function=name)
        np.testing.assert_array_equal(result, expected, err_msg=name)


@pytest.mark.usually("cpu")
def test_quantising_a_transposed_view_and_blocks_of_zeros(backend):
    def transposed(f):
        view = f.map("n m -> m n", [f.tensor("f32", 256, 256)], lambda x: x)
        return quantisers.by_blocks(f, view, 128)

    def squares(f):
        return quantisers.by_squares(f, f.tensor("f32", 256, 256))

    functions = [Function(each.__name__, each) for each in (transposed, squares)]
    program = backend.compile(module_text(functions)).program
    x = np.zeros((256, 256), np.float32)
    x[3, 200] = 1
    for name, given, block in (("transposed", x.T, 128), ("squares", x, (128, 128))):
        codes, scales = program(given, function=name)
        np.testing.assert_array_equal(codes.astype(np.float32), 448 * x)
        np.testing.assert_array_equal(scales, fp8_iree.quantize(x, "e4m3", block).scale)


@pytest.mark.usually("cpu")
def test_negative_zero_adds_nothing_and_long_sums_stay_close(backend):
    k = 65536
    function = Function("main", lambda f: f.matmul(f.tensor(E4M3, 4, k), f.tensor(E4M3, 8, k)))
    program = backend.compile(str(function)).program
    a, b = (np.random.default_rng(rows).random((rows, k)).astype(FP8) for rows in (4, 8))
    a.view(np.uint8)[0] = 0x80
    result, expected = program(a, b), a.astype(np.float64) @ b.astype(np.float64).T
    assert not result[0].any()
    assert np.linalg.norm(result - expected) < 6e-4 * np.linalg.norm(expected)


@pytest.mark.usually("cpu")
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
