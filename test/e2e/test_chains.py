"""Chains of ops drawn at random, against float64. `--chains N` draws N for each backend."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from chains import draw_chain
from harness import Backend
from programs import module_text

from fp8_iree.check.reference import Reference

#: Chains that are compiled together, since much of a small compile is fixed cost.
_IN_A_MODULE = 4
#: The reference's ranges grow with each quantiser, so a result is also judged as a whole.
_MOST_ERROR = 0.15


def pytest_generate_tests(metafunc):
    if "first" in metafunc.fixturenames:
        metafunc.parametrize("first", range(0, metafunc.config.getoption("--chains"), _IN_A_MODULE))


def check(backend, seeds, **options):
    largest = 1100 if backend.device not in ("cpu", "sim") else 136
    drawn = [draw_chain(f"chain_{n}", seed, largest) for n, seed in enumerate(seeds)]
    source = module_text([function for function, _ in drawn])
    compiled = backend.compile(source, **options)
    for seed, (function, links) in zip(seeds, drawn, strict=True):
        signature = compiled.program.signature(function.name)
        assert not any("left_to_iree" in matmul for matmul in signature.matmuls), (seed, links)
        rounds = any(attention.get("kernels") for attention in signature.attentions)
        judged = replace(compiled, reference=Reference(source.encode(), rounds_powers=rounds))
        # An attention loses 3% by rounding its probabilities. Later quantisers and gates grow that.
        most_error = _MOST_ERROR * (2 if rounds else 1)
        is_dynamic = None in signature.arguments[0].shape
        for m in (1, 37, largest)[: 3 if is_dynamic else 1]:
            inputs = function.inputs({"M": m}, False, np.random.default_rng(m))
            try:
                _, comparisons = judged.check(function.name, inputs)
                assert max(one.relative_error for one in comparisons) < most_error, comparisons
            except AssertionError as error:
                raise AssertionError(f"'{seed}' is {links}: {error}") from None


@pytest.mark.usually("cpu", "sm_90a", "gfx942")
def test_chains(backend, first):
    """Each target gets chains of its own."""
    check(backend, [f"{backend.target} {first + n}" for n in range(_IN_A_MODULE)])


@pytest.mark.parametrize("fault", ["SwapFusedOperands", "ForgetALane"])
def test_a_planted_fault_is_found(fault, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    with pytest.raises(AssertionError, match="differs from float64"):
        for seed in range(10):
            check(Backend("sm_89", "sim"), [f"fault {seed}"], passes=(f"faults:{fault}",))
