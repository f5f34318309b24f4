"""Programs drawn at random, against float64: a few without a GPU, and hundreds with one."""

import random

import numpy as np
import pytest
from drawing import draw
from harness import Backend
from hypothesis import HealthCheck, given, settings, strategies
from programs import module_text

from compiler_plugin.targets import TARGETS

#: Draws that are compiled together, since most of a small compile is fixed cost.
_IN_A_MODULE = 10


def check(backend, draws, **options):
    functions = [each.function(f"draw_{number}") for number, each in enumerate(draws)]
    compiled = backend.compile(module_text(functions), **options)
    for drawn, function in zip(draws, functions, strict=True):
        matmuls = compiled.program.signature(function.name).matmuls
        # A zero point that 16 bits cannot subtract takes a matmul of its own.
        assert 1 <= len(matmuls) <= 1 + (drawn.lhs.has_zero or drawn.rhs.has_zero), drawn
        assert not any("left_to_iree" in matmul for matmul in matmuls), drawn
        for m in drawn.rows or drawn.shape[:1]:
            inputs = function.inputs({"M": m}, False, np.random.default_rng(m))
            try:
                compiled.check(function.name, inputs)
            except AssertionError as error:
                raise AssertionError(f"{drawn}: {error}") from None


@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
@given(strategies.sampled_from([each.name for each in TARGETS]), strategies.integers(0, 2**32))
def test_a_few_small_ones(target, seed):
    pytest.importorskip("iree.compiler", reason="the simulator needs the compiler")
    backend = Backend(target, "cpu" if target == "cpu" else "sim")
    check(backend, [draw(random.Random(seed), largest=272)])


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(24))
def test_hundreds(seed, backend):
    """With seeds of their own, so that a machine with no compiler draws what was prepared."""
    generator, largest = random.Random(seed), 272 if backend.device == "sim" else 2048
    draws = [draw(generator, largest) for _ in range(_IN_A_MODULE)]
    check(backend, draws, accumulate="fast" if seed % 4 == 3 else "precise")
