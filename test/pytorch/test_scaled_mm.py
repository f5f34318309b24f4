"""`scaled_mm`, against float64 and against PyTorch's own op."""

import warnings

import numpy as np
import pytest
import torch
from operands import E4M3, E5M2, assert_equal, codes, product, row_scaled, scales
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fp8_iree
from fp8_iree import ArgumentError, SlowPathWarning
from fp8_iree.torch import scaled_mm
from fp8_iree.torch.dtypes import from_numpy
from fp8_iree.torch.ops import calls

BF16 = torch.bfloat16


def test_every_m_shares_one_compile(device):
    scaled_mm(*row_scaled(device, 2), out_dtype=BF16)
    compiled = calls._compiled.cache_info().misses
    for m in (0, 1, 17, 300):
        arguments = row_scaled(device, m)
        assert_equal(scaled_mm(*arguments, out_dtype=BF16), product(*arguments))
    assert calls._compiled.cache_info().misses == compiled


def test_it_agrees_with_pytorch(device):
    """With tensor scales, since on some CPUs its op takes no others."""
    arguments = *row_scaled("cpu", 16, 48)[:2], torch.tensor(0.25), torch.tensor(8.0)
    bias = torch.randn(48).to(BF16)
    ignored = torch.tensor(0.5)
    theirs = torch._scaled_mm(*arguments, bias.float(), ignored, torch.float32)
    out = torch.empty(0, dtype=BF16, device=device)
    moved = [each.to(device) for each in (*arguments, bias, ignored)]
    assert scaled_mm(*moved, use_fast_accum=True, out=out) is out
    assert_equal(out, theirs)


def test_any_spelling_of_row_scales_and_any_strides(device):
    a, b, scale_a, scale_b = arguments = row_scaled(device, 40)
    exact = product(*arguments)
    for shape in [(40,), (40, 1), (1, 40)]:
        assert_equal(
            scaled_mm(a, b, scale_a.view(shape), scale_b.view(shape), out_dtype=BF16), exact
        )
    wide, longer = codes(device, 40, 200), scales(device, 1, 43)
    views = wide[:, 3:131:2], b, scale_a, longer[:, 3:]
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_equal(scaled_mm(*views, out_dtype=BF16), product(*views))
    assert [each.category for each in caught] == [SlowPathWarning] * (2 * (device.type == "cuda"))


@pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")
def test_what_pytorch_refuses(device):
    """Odd sizes, the other layouts, FNUZ and E5M2; and an FP8 result, scaled and saturated."""
    a = codes(device, 100, 7, dtype=E5M2).t()
    b = codes(device, 100, 13, dtype=torch.float8_e4m3fnuz)
    scale_a, scale_b = scales(device, 1), scales(device)
    for divisor in (1.0, 0.5, 2.0**-8):
        divisor = torch.tensor(divisor, device=device)
        result = scaled_mm(a, b, scale_a, scale_b, None, divisor, E4M3)
        assert_equal(result, (product(a, b, scale_a, scale_b) / divisor.cpu()).clamp(-448, 448))


def test_block_scales_in_pytorchs_layouts(device):
    m, n, k = 5, 200, 288
    a, b = codes(device, m, k, dtype=E5M2), codes(device, n, k, dtype=E5M2).t()
    scale_a, scale_b = scales(device, 3, m).t(), scales(device, 2, 3).t()
    spread_a = scale_a.repeat_interleave(128, 1)[:, :k]
    spread_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:k, :n]
    result = scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.float32)
    assert_equal(result, product(a, b, spread_a, spread_b))


def test_a_shape_that_fits_rows_and_blocks(device):
    a, b, scale_a, scale_b = row_scaled(device, 2, n=2, k=256)
    for pair in [(scale_a.t(), scale_b), (scale_a, scale_b.t()), (scale_a.t(), scale_b.t())]:
        with pytest.raises(ArgumentError, match="or for 128x128 blocks; give it as a vector"):
            scaled_mm(a, b, *pair, out_dtype=BF16)
    scale_a, scale_b = scales(device, 2, 2), scales(device, 2, 1)
    spread = scale_a.repeat_interleave(128, 1), scale_b.repeat_interleave(128, 0)
    assert_equal(scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.float32), product(a, b, *spread))


def swizzle(plain):
    """From the description of the layout in cuBLAS's manual."""
    rows, blocks = plain.shape
    across = -(-blocks // 4)
    row, block = np.indices(plain.shape)
    tile = row // 128 * across + block // 4
    flat = np.full(-(-rows // 128) * across * 512, 0xFF, np.uint8)
    flat[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4] = plain.view(np.uint8)
    return flat.view(plain.dtype)


@pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")
def test_mx_scales_plain_and_swizzled(device):
    rng = np.random.default_rng(0)
    a, b = (
        fp8_iree.quantize(
            rng.integers(-4, 5, (rows, 192)) * 2.0 ** rng.integers(-2, 3, (rows, 6)).repeat(32, 1),
            format,
        )
        for rows, format in [(9, "mxfp8"), (150, "mxfp4")]
    )
    exact = torch.from_numpy(fp8_iree.dequantize(a, float) @ fp8_iree.dequantize(b, float).T)
    data = (
        from_numpy(a.data).to(device),
        from_numpy(b.data).to(device).view(torch.float4_e2m1fn_x2).t(),
    )
    for layout in (np.asarray, swizzle):
        stored = [from_numpy(layout(each.scale)).to(device) for each in (a, b)]
        assert_equal(scaled_mm(*data, *stored, out_dtype=torch.float32), exact)


def mx_ones(device, m):
    """Operands of ones with K = 256, plain scales, and their product."""
    powers = [2.0 ** torch.randint(-2, 3, (rows, 8)) for rows in (m, 128)]
    a, b = (torch.ones(rows, 256, device=device).to(E4M3) for rows in (m, 128))
    stored = [table.to(torch.float8_e8m0fnu).to(device) for table in powers]
    return a, b.t(), *stored, 32 * powers[0] @ powers[1].T


def test_mx_scales_that_fit_both_layouts_need_the_choice(device):
    a, b, *plain, exact = mx_ones(device, 128)
    tiled = [swizzle(table.view(torch.uint8).cpu().numpy()).reshape(128, 8) for table in plain]
    tiled = [torch.from_numpy(bits).to(device).view(torch.float8_e8m0fnu) for bits in tiled]
    with pytest.raises(ArgumentError, match="say which with swizzled="):
        scaled_mm(a, b, *tiled, out_dtype=torch.float32)
    for stored, swizzled in [(plain, False), (tiled, True)]:
        assert_equal(scaled_mm(a, b, *stored, out_dtype=torch.float32, swizzled=swizzled), exact)


def test_rocm_pads_mx_scales_and_does_not_swizzle_them(monkeypatch):
    pytest.importorskip("iree.compiler", reason="the call is compiled for this CPU")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    a, b, scale_a, scale_b, exact = mx_ones("cpu", 32)
    padded = torch.cat([scale_a.float(), torch.ones(96, 8)]).to(scale_a.dtype)
    for stored in (scale_a, padded, padded.flatten()):
        assert_equal(scaled_mm(a, b, stored, scale_b, out_dtype=torch.float32), exact)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_backward_is_an_error(device, compiled):
    def function(a, b, scale_a, scale_b):
        return scaled_mm(a, b, scale_a, scale_b, out_dtype=BF16) + scale_a

    arguments = row_scaled(device, 3)
    arguments[2].requires_grad_()
    function = (
        torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    )
    with torch.enable_grad():
        result = function(*arguments)
        with pytest.raises(ArgumentError, match="has no derivative"):
            result.sum().backward()


def test_under_torch_compile(device, request):
    def function(*arguments):
        return scaled_mm(*arguments, out_dtype=BF16).float().relu()

    if request.config.getoption("--prepare"):
        pytest.skip("its kernels are those of the first test")
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for m in (3, 50):
        arguments = row_scaled(device, m)
        assert_equal(compiled(*arguments), product(*arguments).to(BF16).relu())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": torch.ones(4, 64)}, "input must be torch.float8_e4m3fn or"),
        ({"input": codes("cpu", 4, 48)}, "must be MxK and KxN"),
        ({"scale_a": 1.0}, "must be tensors"),
        ({"scale_a": torch.ones(3)}, "not for the tensor, its rows"),
        ({"scale_b": torch.ones(1, dtype=BF16)}, "scale_b must be torch.float32"),
        ({"scale_a": torch.ones(4, 3).to(torch.float8_e8m0fnu)}, r"neither \(4, 2\) nor swizzled"),
        ({"bias": torch.ones(4, 40)}, "bias must have 40 elements"),
        ({"scale_result": torch.ones(2)}, "must be one f32"),
        ({"out_dtype": torch.int32}, "out_dtype must be"),
        ({"out": torch.ones(4, 4, dtype=BF16)}, r"out is \(4, 4\)"),
    ],
)
@pytest.mark.xdist_group(__name__)
def test_bad_arguments(changes, message):
    if "out" in changes:
        pytest.importorskip("iree.compiler", reason="the call is compiled for this CPU first")
    arguments = dict(
        zip(("input", "mat2", "scale_a", "scale_b"), row_scaled("cpu", 4), strict=True)
    )
    with pytest.raises(ArgumentError, match=message):
        scaled_mm(**arguments | changes)


def test_a_repeated_call_is_still_seen_by_whatever_watches_ops(device):
    arguments, seen = row_scaled(device, 5), []
    first = scaled_mm(*arguments, out_dtype=torch.bfloat16)

    class Dispatching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **kwargs or {})

    class Calling(TorchFunctionMode):
        __torch_function__ = Dispatching.__torch_dispatch__

    for mode in (Dispatching(), Calling()):
        with mode:
            again = scaled_mm(*arguments, out_dtype=torch.bfloat16)
        assert torch.equal(again, first)
    assert seen.count("fp8_iree.scaled_mm.default") == 2
    negated = scaled_mm(*arguments[:3], arguments[3]._neg_view(), out_dtype=torch.bfloat16)
    assert torch.equal(negated, -first)


def test_repeated_calls_on_the_same_shapes_are_told_apart(device):
    """Each is made three times: through the dispatcher, by its key, and by its guards."""
    a, b, scale = codes(device, 32, 32), codes(device, 32, 32), scales(device)
    alike = [(a, b.T), (a, b), (a, a.T), (a, b.float().to(E5M2).T)]
    for pair in alike * 3:
        arguments = *pair, scale, scale
        assert_equal(scaled_mm(*arguments, out_dtype=BF16), product(*arguments))
