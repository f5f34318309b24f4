"""Odd, empty, dynamic and large sizes."""

import numpy as np
import pytest
from harness import Suite, cases_of
from programs import E4M3, Function, product

import fp8_iree
from fp8_iree.runtime.dtypes import NUMPY_TYPES

FP8 = NUMPY_TYPES[E4M3]


def plain(m, n, k):
    return lambda f: f.matmul(f.tensor(E4M3, m, k), f.tensor(E4M3, n, k))


def layer(m, n, k):
    def build(f):
        inputs = [plain(m, n, k)(f), f.scale(m), f.scale(n), f.tensor("f32", n)]
        return f.map("m n, m, n, n -> m n", inputs, lambda x, s, t, b: (x * s * t + b).to("bf16"))

    return build


def add_cases(suite, build, *shapes, **expectations):
    for shape in shapes:
        suite.case(f"{build.__name__}_{'x'.join(map(str, shape))}", **expectations)(build(*shape))


odd = Suite()
add_cases(odd, layer, (1, 72, 256), (33, 1, 48), (129, 257, 100), (3, 5, 1), (136, 136, 192))


@odd.case()
def one_element_of_bitcast_bytes(f):
    return f.matmul(f.bitcast_bytes(E4M3, 1, 1), f.bitcast_bytes(E4M3, 1, 1))


empty = Suite(simulated_on="gfx942")
add_cases(empty, layer, (8, 16, 0), (0, 16, 32), raised=0)

dynamic = Suite(simulated_on="sm_90a gfx942")
EVERYTHING = [(1, 1, 1), (5, 40, 128), (70, 33, 100), (130, 136, 272), (0, 8, 16), (8, 0, 16)]
dynamic.case(
    "all_dynamic", sizes=[dict(zip("MNK", each, strict=True)) for each in [*EVERYTHING, (4, 8, 0)]]
)(layer("M", "N", "K"))

batched = Suite(simulated_on="sm_90a")


@batched.case(sizes=[{"B": 1, "S": 1}, {"B": 3, "S": 7}], fused=["arith.mulf"])
def dynamic_batch_and_sequence(f):
    x, w, scale = f.tensor(E4M3, "B", "S", 64), f.tensor(E4M3, 32, 64), f.scale("B", "S")
    sums = f.expand(f.matmul(f.collapse(x, ["B", "S"], [64]), w), ["B", "S"], [32])
    return f.map("b s n, b s -> b s n", [sums, scale], product)


fast = Suite({"accumulate": "fast"}, simulated_on="sm_90a sm_89")
fast.case("fast_accumulation")(layer(40, 48, 512))

large = Suite(hardware_only=True)
add_cases(
    large,
    layer,
    (127, 3072, 9216),
    (8352, 1536, 512),
    (8352, 1536, 4096),
    (16, 50257, 768),
    (1, 4096, 4096),
)
add_cases(large, plain, (2048, 2048, 2048), (128, 128, 16384))

large_fast = Suite({"accumulate": "fast"}, hardware_only=True)
large_fast.case("fast_over_several_waves")(layer(2500, 3000, 1024))

any_rows = Suite(hardware_only=True)
ROWS = (1, 8, 16, 17, 33, 64, 65, 128, 200, 256, 500, 1024, 3000)
any_rows.case("every_kernel_for_dynamic_m", sizes=[{"M": m} for m in ROWS])(layer("M", 1536, 2048))


@cases_of(odd, empty, dynamic, batched, fast, large, large_fast, any_rows)
def test_sizes(case, backend):
    case.run(backend)


@pytest.mark.usually("cpu", "gfx950")
def test_sizes_that_disagree_are_refused(backend):
    compiled = backend.compile(dynamic.text)
    a, b, *rest = dynamic.cases[0].function.inputs(
        {"M": 4, "N": 8, "K": 32}, True, np.random.default_rng(0)
    )
    with pytest.raises(fp8_iree.ArgumentError, match="along K does not match"):
        compiled.program(a, b[:, :16], *rest)
    with pytest.raises(fp8_iree.ArgumentError, match="along M does not match"):
        compiled.program(a[:3], b, *rest)


@pytest.mark.hardware
@pytest.mark.parametrize(("data", "limit"), [("standard_normal", 1.5e-4), ("random", 6e-4)])
def test_long_sums_stay_accurate_and_repeat_their_bits(backend, data, limit):
    compiled = backend.compile(str(Function("main", plain(256, 256, 65536))))
    draw = getattr(np.random.default_rng(0), data)
    inputs = [draw((256, 65536), np.float32).astype(FP8) for _ in "ab"]
    (result,), (comparison,) = compiled.check("main", inputs)
    assert comparison.relative_error < limit
    for _ in range(3):
        assert np.array_equal(compiled.program(*inputs), result)


@pytest.mark.hardware
def test_running_out_of_memory_leaves_the_program_usable(backend):
    compiled = backend.compile(dynamic.text)
    function, rng = dynamic.cases[0].function, np.random.default_rng(0)
    a_terabyte_of_results = function.inputs({"M": 2**20, "N": 2**19, "K": 16}, True, rng)
    for _ in range(2):
        with pytest.raises(fp8_iree.DeviceError, match="memory"):
            compiled.program(*a_terabyte_of_results)
        compiled.check(function.name, function.inputs({"M": 70, "N": 40, "K": 32}, True, rng))


@pytest.mark.hardware
def test_result_of_more_than_32_bits_of_offset(backend):
    m, n, k = 32769, 65536, 16
    compiled = backend.compile(str(Function("main", lambda f: plain(m, n, k)(f).to("f16"))))
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (rows, k)).astype(np.float32) for rows in (m, n))
    result = compiled.program(a.astype(FP8), b.astype(FP8))
    rows = [0, 1, m // 2, m - 2, m - 1]
    assert np.array_equal(result[rows], a[rows] @ b.T)


@pytest.mark.hardware
def test_operand_of_more_than_32_bits_of_offset(backend):
    m, n, k = 2**20 + 128, 16, 4096
    compiled = backend.compile(str(Function("main", plain(m, n, k))))
    rng = np.random.default_rng(0)
    # An odd period, so that an offset that wraps reads another row's values.
    period, b = (rng.integers(-3, 4, (rows, k)).astype(np.float32) for rows in (101, n))
    rows = np.arange(m) % len(period)
    result = compiled.program(period.astype(FP8)[rows], b.astype(FP8))
    assert np.array_equal(result, (period @ b.T)[rows])
