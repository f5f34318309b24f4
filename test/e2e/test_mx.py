"""MX and NVFP4: natively on sm_120a and gfx950, and by other routes elsewhere."""

import numpy as np
import pytest
from harness import Suite, cases_of
from programs import E2M1, E2M3, E3M2, E4M3, E5M2, E8M0


def scaled(f, element, rows, k, block=32, scale=E8M0):
    inputs = [f.codes(element, rows, k), f.scale(rows, -(-k // block), element=scale)]
    return f.map(f"r k, r k/{block} -> r k", inputs, lambda x, s: x.scaled("extf", s, "f32"))


def mx(lhs, rhs, m, n, k):
    return lambda f: f.matmul(scaled(f, lhs, m, k), scaled(f, rhs, n, k))


pytestmark = pytest.mark.usually("cpu", "sm_120a", "gfx950")

MX = ("m,k/32", "n,k/32")
forms = Suite()

for name, *operands, m, n, k in (
    ("mxfp8", E4M3, E5M2, 40, 24, 384),
    ("mxfp6_by_mxfp4", E3M2, E2M1, 19, 40, 160),
    ("mxfp4_by_mxfp6", E2M1, E2M3, 16, 9, 256),
):
    forms.case(name, operands=tuple(operands), block_scales=MX)(mx(*operands, m, n, k))


@forms.case(
    operands=(E2M1, E2M1), block_scales=MX, sizes=({"M": 1}, {"M": 70}), fused=["arith.addf"]
)
def mxfp4(f):
    sums = mx(E2M1, E2M1, "M", 40, 544)(f)
    return f.map("m n, n -> m n", [sums, f.tensor("f32", 40)], lambda x, b: (x + b).to("bf16"))


@forms.case(operands=(E2M1, E2M1), block_scales=["m,k/16", "n,k/16"], fused=["arith.mulf"])
def nvfp4(f):
    a, b = (scaled(f, E2M1, rows, 288, 16, E4M3) for rows in (21, 40))
    return f.matmul(a, f.map("n k, -> n k", [b, f.scale()], lambda x, s: x * s))


@forms.case(operands=("bf16", E2M1), block_scales=["n,k/32"])
def bf16_by_mxfp4(f):
    return f.matmul(f.tensor("bf16", 9, 160), scaled(f, E2M1, 40, 160).to("bf16"))


@cases_of(forms)
def test_forms(case, backend):
    case.run(backend)


@cases_of(forms)
def test_a_nan_scale_spoils_only_its_own_row(case, backend):
    """Around each row's scales lie NaNs, which a read past either end of it would take in."""
    compiled, function = backend.compile(forms.text), case.function
    inputs = function.inputs(case.sizes[-1], True, np.random.default_rng(0))
    scales = [each for each, role in zip(inputs, function.roles, strict=True) if role == "scale"]
    for each in filter(np.ndim, scales):
        each[1::2] = np.nan
    (result,), _ = compiled.check(function.name, inputs, exact=True)
    assert np.isfinite(result[::2, ::2]).all() and np.isnan(result[:, 1::2]).all()


pairs = Suite()


@pairs.case(raised=2, pairs=1, block_scales=MX * 2, merges=True)
def gated(f):
    x = scaled(f, E4M3, 20, 160)
    gate, up = (f.matmul(x, scaled(f, E2M1, 40, 160)) for _ in range(2))
    return f.map("m n, m n -> m n", [gate, up], lambda g, u: g.apply("arith.maximumf", 0.0) * u)


@pytest.mark.targets("sm_120a", "gfx950")
@cases_of(pairs)
def test_a_gated_pair_is_one_kernel(case, backend):
    case.run(backend)


def test_the_ends_of_e8m0(backend):
    """Byte 0 is 2^-127 and 255 is NaN, which spoils its own row alone."""
    compiled = backend.compile(forms.text)
    function = forms.cases[0].function
    a, a_scale, b, b_scale = (
        np.ones_like(each) for each in function.inputs({}, True, np.random.default_rng(0))
    )
    a[:], b_scale[:] = 4, 2.0**27
    a_scale.view(np.uint8)[:2] = [[0], [254 - 27 - 11]]
    a_scale.view(np.uint8)[2, 5] = 255
    (result,) = compiled.run(function.name, [a, a_scale, b, b_scale], [(40, 24)])
    expected = a_scale.astype(np.float64).sum(1, keepdims=True) * 4 * 32 * 2.0**27
    np.testing.assert_array_equal(result, np.tile(expected, 24))
