"""`quantize` and `dequantize`, against values worked out from each format's definition."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from fp8_iree import ArgumentError, Quantized, dequantize, quantize

#: The most that a value may move, as a share of its block's largest magnitude.
STEPS = {
    "e4m3": 1 / 28,
    "e4m3fnuz": 1 / 30,
    "e4m3b11fnuz": 1 / 30,
    "e5m2": 1 / 14,
    "e5m2fnuz": 1 / 14,
    "s8": 1 / 254,
    "u8": 1 / 254,
    "s4": 1 / 14,
    "u4": 1 / 14,
    "mxfp8": 1 / 8,
    "mxfp8_e5m2": 1 / 8,
    "mxfp6": 1 / 16,
    "mxfp6_e3m2": 1 / 8,
    "mxfp4": 1 / 4,
    "nvfp4": 1 / 5,
}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def block_of(format):
    return 16 if format == "nvfp4" else 32


@pytest.mark.parametrize("format", STEPS)
def test_each_block_keeps_its_own_precision(format):
    size = block_of(format)
    x = normal(2, 3, 3 * size + 5) * np.float32([1, 30, 0.1, 8]).repeat(size)[: 3 * size + 5]
    quantized = quantize(x, format, size)
    assert quantized.scale.shape == (2, 3, 4)
    error = np.abs(dequantize(quantized) - x)
    for start in range(0, x.shape[-1], size):
        amax = np.abs(x[..., start : start + size]).max(axis=-1, keepdims=True)
        assert (error[..., start : start + size] <= 1.001 * STEPS[format] * amax).all()


@pytest.mark.parametrize(
    ("block", "scales", "last"),
    [
        ("tensor", (), np.s_[:]),
        ("row", (576,), np.s_[575]),
        (128, (576, 16), np.s_[575, 1920:]),
        ((128, 128), (5, 16), np.s_[512:, 1920:]),
    ],
)
def test_fp8_is_the_quotient_by_amax_over_the_largest_value(block, scales, last):
    x = normal(2000, 576).T
    quantized = quantize(x, "e4m3", block)
    scale = np.abs(x[last]).max() / np.float32(448)
    assert quantized.scale.shape == scales and quantized.scale.flat[-1] == scale
    assert quantized.data.flags.c_contiguous
    assert (quantized.data[last] == (x[last] / scale).astype(ml_dtypes.float8_e4m3fn)).all()


def test_a_given_scale_saturates_and_rounds_to_even():
    x = [464, 465, np.inf, -np.inf, 1.0625001, 1.0625, 0.015, np.nan]
    expected = [448, 448, 448, -448, 1.125, 1, 0.015625, np.nan]
    np.testing.assert_array_equal(dequantize(quantize(x, scale=1)), expected)
    assert quantize([-1e-7], "e4m3fnuz", scale=1).data.view(np.uint8) == 0
    assert quantize([2.5, 3.5, 1e3, -np.inf], "s8", scale=1).data.tolist() == [2, 4, 127, -128]


@pytest.mark.parametrize("format", STEPS)
def test_zeros_stay_zeros_and_a_nan_stays_in_its_block(format):
    x = np.zeros((4, 64), np.float32)
    x[1:, 0] = 1.5, np.nan, -np.inf
    x[0, 0] = 1e-44
    size = block_of(format)
    expected = np.where(x == 1.5, x, 0)
    expected[2:, :size] = np.nan
    np.testing.assert_allclose(dequantize(quantize(x, format, size)), expected, 1e-6)


@pytest.mark.parametrize("format", STEPS)
@pytest.mark.parametrize("shape", [(0, 64), (3, 0)])
def test_an_empty_array(format, shape):
    assert dequantize(quantize(np.zeros(shape), format, block_of(format))).shape == shape


def test_mx_scales_are_the_power_of_two_below_amax():
    x = np.zeros((4, 32), np.float32)
    x[:, :3] = [[7.9, -0.5, 1.25], [8, 1, -3], [0, 0, 0], [np.inf, 1, 1]]
    quantized = quantize(x, "mxfp4")
    assert quantized.scale.view(np.uint8).tolist() == [[127], [128], [0], [255]]
    # E2M1 counts 0, 0.5, 1, 1.5, 2, 3, 4, 6, and 8 is its sign.
    assert quantized.data[:2, :2].tolist() == [[0x97, 0x02], [0x16, 0x0B]]
    assert quantize(x[:1], "mxfp8").scale.view(np.uint8) == 127 + 2 - 8
    assert quantize(x[:1], "mxfp6").data[0, :3].tolist() == [0b011111, 0b100100, 0b001010]


@pytest.mark.parametrize("bits", [np.uint8, np.int8])
def test_e8m0_bytes(bits):
    ones = np.full((3, 1), 0x38, np.uint8)
    stored = Quantized("mxfp8", (3, 1), 32, ones, np.uint8([[0], [127], [255]]).view(bits))
    np.testing.assert_array_equal(dequantize(stored)[:, 0], [2.0**-127, 1, np.nan])


def test_nvfp4_has_two_levels_of_scale():
    x = np.float32([6 * 448 * 3, -6 * 2 * 3]).repeat(16)
    quantized = quantize(x, "nvfp4")
    assert quantized.tensor_scale == 3 and quantized.scale.tolist() == [448, 2]
    assert quantized.data.tolist() == [0x77] * 8 + [0xFF] * 8


@pytest.mark.parametrize(
    ("format", "data", "zero"), [("u4", [0x30, 0x0F], 3), ("s4", [0xB8, 0x07], -5)]
)
def test_a_zero_point_spreads_the_codes_over_the_range(format, data, zero):
    quantized = quantize([-6, 0, 24], format, zero_point=True)
    assert (quantized.data.tolist(), quantized.scale, quantized.zero_point) == (data, 2, zero)
    assert dequantize(quantized).tolist() == [-6, 0, 24]


def test_unsigned_codes_are_centred_without_a_zero_point():
    quantized = quantize([-7, 0, 7, 1], "u4")
    assert (quantized.data.tolist(), quantized.zero_point) == ([0x81, 0x9F], 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: quantize(x, "fp7"), "unknown format 'fp7'"),
        (lambda x: quantize(x, block="column"), "block must be"),
        (lambda x: quantize(x, block=(1, 0)), "block must be"),
        (lambda x: quantize(x[0], block=(2, 2)), "has no block"),
        (lambda x: quantize(x, "mxfp4", 64), "every 32 elements"),
        (lambda x: quantize(x, zero_point=True), "only for integers"),
        (lambda x: quantize(x * 1j), "only real numbers"),
        (lambda x: quantize(x, scale=0), "finite and positive"),
        (lambda x: quantize(x, block="row", scale=1), r"needs \(2,\)"),
        (lambda x: quantize(x * np.nan, "s8", scale=1), "holds a NaN"),
        (lambda x: dequantize(replace(quantize(x, "nvfp4"), tensor_scale=x[0])), "one number"),
        (lambda x: dequantize(x), "takes a Quantized"),
        (lambda x: dequantize(replace(quantize(x, "s4"), shape=(2, 32))), r"of shape \(2, 16\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ArgumentError, match=message):
        call(normal(2, 64))
