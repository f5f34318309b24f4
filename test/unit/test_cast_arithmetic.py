"""The integer code for a cast to FP8, against ml_dtypes, on any f32 at all."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8_iree
from compiler_plugin.spec.formats import FLOAT8

TYPES = ", ".join(f"tensor<?x{name}>" for name in FLOAT8)
CASTS = "\n".join(
    f"%{name} = arith.truncf %x : tensor<?xf32> to tensor<?x{name}>" for name in FLOAT8
)
SOURCE = f"""func.func @main(%x: tensor<?xf32>) -> ({TYPES}) {{
  {CASTS}
  return {", ".join(f"%{name}" for name in FLOAT8)} : {TYPES}
}}"""


@pytest.fixture(scope="module")
def program():
    return fp8_iree.compile(SOURCE, "cpu")


@settings(deadline=None, max_examples=20, derandomize=True, database=None)
@given(low=st.integers(0, 0xFFFF))
def test_every_upper_half_of_an_f32(program, low):
    values = (np.arange(1 << 16, dtype=np.uint32) << 16 | low).view(np.float32)
    for result in program(values):
        with np.errstate(all="ignore"):
            expected = values.astype(result.dtype)
        same = result.view(np.uint8) == expected.view(np.uint8)
        assert (same | (np.isnan(result) & np.isnan(expected))).all(), result.dtype
