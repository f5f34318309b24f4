"""Dynamic quantisation: however it is spelled, one kernel, and the bits that numpy gives."""

import ml_dtypes
import numpy as np
import pytest
from harness import Suite, cases_of
from programs import E4M3, E4M3_FNUZ, E5M2, Function
from quantisers import amax, by_blocks, by_rows, by_squares, by_tensor, code, pad, scale_of

import fp8_iree
from compiler_plugin.layers import BLOCKS, Cast, Input, Layer, Quantise
from fp8_iree.compiler.layers import layer_source

BF16 = ml_dtypes.bfloat16

kernels, spellings = Suite(), Suite(simulated_on="gfx942")


ALONE = {"raised": 0, "quantisers": 1}
ROWS = ({"M": 0}, {"M": 1}, {"M": 37})


@kernels.case(**ALONE, sizes=ROWS)
def partial_blocks_of_dynamic_rows(f):
    return by_blocks(f, f.tensor("bf16", "M", 328), 128)


@kernels.case(**ALONE)
def rows_of_several_waves(f):
    return by_rows(f, f.tensor("f16", 3, 4360), E5M2)


@kernels.case(**ALONE, sizes=({"M": 2, "N": 2500}, {"M": 3, "N": 1}, {"M": 2, "N": 0}))
def rows_of_dynamic_length(f):
    return by_rows(f, f.tensor("f32", "M", "N"), E4M3_FNUZ)


@kernels.case(**ALONE)
def partial_squares(f):
    return by_squares(f, f.tensor("bf16", 130, 200))


@kernels.case(raised=0, quantisers=2, sizes=({"M": 0}, {"M": 300}))
def tensor_in_parts(f):
    return by_tensor(f, f.tensor("bf16", "M", 72))


@spellings.case(**ALONE)
def small_tensor(f):
    return by_tensor(f, f.tensor("f32", 5, 100))


@spellings.case(**ALONE)
def short_odd_rows(f):
    return by_rows(f, f.tensor("bf16", 70, 7))


@spellings.case(**ALONE)
def blocks_of_32_with_powers_of_two(f):
    """The scales are transposed, and the cast is of a product."""
    x = f.expand(f.tensor("bf16", 20, 96), [20], [3, 32])

    def power(each):
        bits = each.cast("arith.bitcast", "i32").apply("arith.andi", 0x7F800000)
        return bits.cast("arith.bitcast", "f32").apply("arith.maximumf", 2.0**-100) * 2.0**-8

    scale = f.each(amax(f, "m b j -> b m", x), power)
    inverse = f.each(scale, lambda each: each.like(1.0) / each)
    codes = f.map(
        "m b j, b m -> m b j",
        [x, inverse],
        lambda x, r: (x.to("f32") * r).clamp(-448.0, 448.0).to(E4M3),
    )
    return f.collapse(codes, [20], [3, 32]), scale


@spellings.case(**ALONE, sizes=ROWS[1:])
def padded_then_sliced(f):
    blocks = f.expand(pad(f, f.tensor("bf16", "M", 200), "M", 256), ["M"], [2, 128])
    scale = scale_of(f, amax(f, "m b j -> m b", blocks))
    codes = f.collapse(f.map("m b j, m b -> m b j", [blocks, scale], code()), ["M"], [2, 128])
    return f.slice(codes, [0, 0], ["M", 200]), scale


@spellings.case(**ALONE)
def squares_in_two_steps(f):
    """As PyTorch lowers a maximum over two dimensions."""
    x = f.expand(f.tensor("bf16", 64, 64), [2, 32], [2, 32])
    rows = amax(f, "a i b j -> a i b", x)
    scale = scale_of(f, f.reduce("a i b -> a b", [rows], lambda a, b: a.apply("arith.maximumf", b)))
    return f.map("a i b j, a b -> a i b j", [x, scale], code()), scale


@spellings.case(**ALONE, sizes=({"B": 2, "S": 3},))
def normalised_sequences(f):
    """What makes the input joins the kernel."""
    inputs = [f.tensor("bf16", "B", "S", 64), f.scale("B", "S"), f.tensor("f32", 64)]
    x = f.map("b s n, b s, n -> b s n", inputs, lambda x, r, w: x.to("f32") * r * w)
    scale = scale_of(f, amax(f, "b s n -> b s", x, "arith.maxnumf"))
    return f.map("b s n, b s -> b s n", [x, scale], code()), scale


@spellings.case(**ALONE)
def integers_by_range(f):
    x = f.tensor("f32", 9, 50)
    high = f.reduce("m n -> m", [x], lambda a, b: a.apply("arith.maximumf", b))
    low = f.reduce("m n -> m", [x], lambda a, b: a.apply("arith.minimumf", b))

    def integer(x, high, low):
        step = (high - low).apply("arith.maximumf", 1e-9) / 100.0
        return ((x - low) / step).apply("math.roundeven").cast("arith.fptosi", "i8")

    return f.map("m n, m, m -> m n", [x, high, low], integer)


@spellings.case(**ALONE)
def given_scales(f):
    return f.map("m n, m n/32 -> m n", [f.tensor("bf16", 9, 72), f.scale(9, 3)], code(E5M2))


@pytest.mark.usually("sm_90a", "gfx942")
@cases_of(kernels)
def test_kernel(case, backend):
    case.run(backend)


@cases_of(spellings)
def test_spelling(case, backend):
    case.run(backend)


def hard_rows(columns):
    """Rows whose quotients fall on ties, and whose scales are at the ends of f32's range."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((24, columns)) * 2.0 ** rng.integers(-12, 1, (24, columns))
    x[:8] = rng.integers(-448, 449, (8, columns)) * rng.integers(1, 30, (8, 1)) / 4
    x[:8, ::32] = 448 * np.abs(x[:8]).max(axis=1, keepdims=True) // 448
    x[8:14] *= 2.0 ** np.array([-100, -80, -40, 40, 100, 124])[:, None]
    x[14], x[15], x[16, 1::2] = 0.0, -0.0, -0.0
    x[17, 5], x[18, -1], x[19, 40] = np.nan, np.inf, -np.inf
    return x


def assert_same_bits(actual, expected):
    is_nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(actual.astype(np.float32)), is_nan)
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan])


def compiled(layer, backend):
    program = fp8_iree.compile(layer_source(layer), backend.target, device=backend.device)
    if backend.prepare:
        pytest.skip("compiled only")
    return program


def check_layer(backend, x, name, block, format="e4m3", rows=None):
    result = {"e4m3": E4M3, "e5m2": E5M2}[format]
    element = "bf16" if x.dtype == BF16 else "f32"
    program = compiled(
        Layer.of((rows, x.shape[1]), Input(element), Quantise(BLOCKS[name], result)), backend
    )
    codes, scales = program(x)
    expected = fp8_iree.quantize(x, format, block)
    assert_same_bits(scales, expected.scale)
    assert_same_bits(codes, expected.data)


@pytest.mark.usually("sm_90a")
def test_given_scales_divide_exactly(backend):
    """Whatever the divisor, the shortened division gives the true one's codes."""
    specials = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, 3e38, -2e-38, 1e-25, 1e25]
    scales = np.array([*specials, 3.0, -7.0, 0.1, -1 / 3], np.float32)
    ties = np.arange(-130, 130) * 2.0 ** np.arange(-11, 6, 2)[:, None]
    with np.errstate(all="ignore"):
        x = np.hstack([np.outer(scales, ties), np.tile(specials, (len(scales), 1))]).astype("f")
        x[np.abs(x) < 2.0**-126] *= 0  # which a CPU does
        expected = np.clip(x / scales[:, None], -448, 448).astype(ml_dtypes.float8_e4m3fn)
    layer = Layer.of(x.shape, Input("f32"), Cast(E4M3, BLOCKS["row"]))
    assert_same_bits(compiled(layer, backend)(x, scales), expected)


@pytest.mark.targets("sm_90a")
def test_what_is_left_to_iree_warns_and_keeps_a_nan(backend):
    def by_columns(f):
        x = f.tensor("f32", 8, 6)
        return f.map("m n, n -> n m", [x, amax(f, "m n -> n", x)], code())

    program = backend.compile(str(Function("main", by_columns))).program
    with pytest.warns(fp8_iree.SlowPathWarning, match="several passes: its blocks are not rows"):
        program.warn_of_slow_paths()
    assert np.isnan(program(np.zeros((8, 6), np.float32)).astype(np.float32)).all()


@pytest.mark.usually("cpu", "sm_90a", "gfx950")
def test_layer_has_numpys_bits(backend):
    check_layer(backend, hard_rows(200).astype(np.float32), "1x128", 128)


@pytest.mark.hardware
@pytest.mark.parametrize(
    ("name", "block", "format"),
    [
        ("tensor", "tensor", "e4m3"),
        ("row", "row", "e4m3"),
        ("1x32", 32, "e5m2"),
        ("1x128", 128, "e4m3"),
        ("128x128", (128, 128), "e4m3"),
    ],
)
def test_large_layer_has_numpys_bits(backend, name, block, format):
    x = np.random.default_rng(1).standard_normal((1000, 5000))
    if name != "tensor":
        x[:24] = hard_rows(5000)
    check_layer(backend, x.astype(BF16), name, block, format, rows=1000)
