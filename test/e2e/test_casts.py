"""Conversions equal ml_dtypes bit for bit: outside a matmul, in its operands, in its epilogue."""

import numpy as np
import pytest
from programs import E2M1, E2M3, E3M2, E4M3, E4M3_FNUZ, E5M2, E8M0, FORMATS, Function, module_text

from fp8_iree.runtime.dtypes import NUMPY_TYPES

WIDE = ("f16", "bf16", "f32")
NARROW = (*FORMATS, E3M2, E2M3, E2M1, E8M0)
#: A kernel stores only whole bytes.
STORED = (*FORMATS, E8M0)
CODES = np.arange(256, dtype=np.uint8)
#: Rows and columns of the values to narrow.
SHAPE = (40, 32)


def extend(f):
    return tuple(x.to(wide) for x in [f.tensor(each, 256) for each in NARROW] for wide in WIDE)


def truncate(f):
    return tuple(f.tensor(wide, *SHAPE).to(each) for each in NARROW for wide in WIDE)


def truncate_in_an_epilogue(f):
    """The sums are ones, so the epilogue's other input comes out as it went in."""
    ones = f.matmul(f.tensor(E4M3, SHAPE[0], 32), f.tensor(E4M3, SHAPE[1], 32))
    return tuple((ones * f.tensor("f32", *SHAPE)).to(each) for each in STORED)


def multiply(element):
    return lambda f: f.matmul(f.tensor(element, 256, 32), f.tensor(element, 8, 32))


OUTSIDE = module_text([Function(each.__name__, each) for each in (extend, truncate)])
INSIDE = module_text(
    [
        Function("truncate", truncate_in_an_epilogue),
        *(Function(each, multiply(each)) for each in FORMATS),
    ]
)


def every_code(element):
    return (CODES & (1 << int(element[1])) - 1).view(NUMPY_TYPES[element])


def hard_values(element):
    """Every code, every tie between two, the floats on both sides of each tie, and the extremes."""
    codes = every_code(element).astype(np.float32)
    finite = np.unique(codes[np.isfinite(codes)])
    beyond = 2 * finite[-1] - finite[-2]
    steps = np.concatenate([[-beyond], finite, [beyond]])
    ties = steps[1:] / 2 + steps[:-1] / 2
    others = [-0.0, np.inf, -np.inf, np.nan, 3e38, -1e-7, 1e-30, 0.015, 464, 465, 1.0625001, 9]
    sides = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    return np.resize(np.concatenate([steps, ties, *sides, np.float32(others)]), SHAPE)


def nearest(values, dtype):
    """Before 0.7, ml_dtypes rounds anything above E8M0's smallest value up to the next."""
    wide = values.astype(np.float32)
    if dtype == NUMPY_TYPES[E8M0]:
        wide[(wide > 2.0**-127) & (wide < 1.5 * 2.0**-127)] = 2.0**-127
    return wide.astype(dtype)


def assert_same_bits(actual, expected):
    """Any NaN stands for a NaN."""
    bits = f"u{actual.itemsize}"
    is_nan = np.isnan(expected.astype(np.float32))
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(np.isnan(actual.astype(np.float32)), is_nan)
    np.testing.assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan])


@pytest.fixture(autouse=True)
def overflow_is_intended():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.usually("cpu", "gfx942")
def test_every_code_extends(backend):
    compiled = backend.compile(OUTSIDE)
    inputs = list(map(every_code, NARROW))
    expected = [x.astype(np.float32).astype(NUMPY_TYPES[wide]) for x in inputs for wide in WIDE]
    results = compiled.run("extend", inputs, [CODES.shape] * len(expected))
    for pair in zip(results, expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.usually("cpu", "sm_89")
def test_truncation_rounds_once_and_does_not_saturate(backend):
    compiled = backend.compile(OUTSIDE)
    inputs = [hard_values(each).astype(NUMPY_TYPES[wide]) for each in NARROW for wide in WIDE]
    results = compiled.run("truncate", inputs, [SHAPE] * len(inputs))
    for result, given in zip(results, inputs, strict=True):
        assert_same_bits(result, nearest(given, result.dtype))


def test_truncation_in_an_epilogue(backend):
    compiled = backend.compile(INSIDE)
    operands = [np.zeros((rows, 32), NUMPY_TYPES[E4M3]) for rows in SHAPE]
    for each in operands:
        each[:, 0] = 1
    inputs = list(map(hard_values, STORED))
    inputs[-1][np.abs(inputs[-1]) < 2.0**-126] = 1  # a CPU's multiply would flush these
    results = compiled.run("truncate", [*operands, *inputs], [SHAPE] * len(inputs))
    (matmul,) = compiled.program.signature("truncate").matmuls
    assert matmul["fused"].count("arith.truncf") == len(STORED)
    for result, given in zip(results, inputs, strict=True):
        assert_same_bits(result, given.astype(result.dtype))

    def narrowed(element, value):
        number = FORMATS.index(element)
        return float(results[number][inputs[number] == np.float32(value)][0])

    assert narrowed(E4M3_FNUZ, -1e-7) == 0
    assert [narrowed(E4M3, each) for each in (0.015, 464, 1.0625001)] == [0.015625, 448, 1.125]
    assert np.isnan(narrowed(E4M3, 465)) and np.isnan(narrowed(E4M3, np.inf))
    assert narrowed(E5M2, 9) == 8


@pytest.mark.parametrize("element", FORMATS)
def test_every_code_multiplies_as_its_value(backend, element):
    """This takes in negative zero, the NaNs and the infinities of a type that the chip lacks."""
    compiled = backend.compile(INSIDE)
    a, b = (np.zeros((rows, 32), NUMPY_TYPES[element]) for rows in (256, 8))
    a[:, 5], b[:, 5] = CODES.view(a.dtype), 1
    (result,) = compiled.run(element, [a, b], [(256, 8)])
    np.testing.assert_array_equal(result, np.tile(a[:, 5:6].astype(np.float32), 8))
