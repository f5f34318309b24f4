"""The parts of the benchmark and the tuner that need no GPU."""

import numpy as np
import pytest

from fp8_iree import Error
from fp8_iree.measure import tuner
from fp8_iree.measure.timing import import_torch
from fp8_iree.runtime import devices
from fp8_iree_bench import drawn, memory
from fp8_iree_bench.cases import Case
from fp8_iree_bench.checking import checked_error
from fp8_iree_bench.operands import Operands


@pytest.mark.parametrize("form", ["row-fast", "block"])
@pytest.mark.parametrize("fault", [0.5, float("nan")])
def test_one_wrong_element_is_found(form, fault):
    operands = Operands(Case((8, 160, 256), form, "erf"), device="cpu")
    result = operands.exact.to(operands.dtype)
    operands.check(result, "ours")
    operands.check_peer(result, "theirs")
    result[3, 150] += fault
    with pytest.raises(Error, match=r"ours is wrong .* 1 elements, first at \[3, 150\]"):
        operands.check(result, "ours")
    with pytest.raises(Error, match="theirs has a relative error"):
        operands.check_peer(result, "theirs")


@pytest.mark.parametrize("wrong", [1.2, np.nan])
def test_a_contender_is_held_to_its_relative_error(wrong):
    ones = import_torch().ones(4)
    assert checked_error("peer", ones * 1.05, ones, 0.1) == pytest.approx(0.05, 1e-4)
    with pytest.raises(Error, match="'peer' is wrong"):
        checked_error("peer", ones * wrong, ones, 0.1)


def test_drawn_shapes_follow_the_seed_and_meet_the_fastest_peer():
    assert drawn.shapes(1) == drawn.shapes(1) != drawn.shapes(2)
    rows = [
        {"form": "block", "ours": 2.0, "torch": 8.0, "deep_gemm": 1.0},
        {"form": "block", "ours": 1.0, "torch": 8.0},
    ]
    (summary,) = drawn.Drawn(None, [], drawn.FORMS).summary(rows)
    assert (summary["geomean"], summary["worst"]) == (pytest.approx(2.0), 0.5)


def test_memory_is_measured_for_each_way_of_calling_that_the_target_has():
    assert len(memory.Memory("h100").trials()) == 4
    section = memory.Memory("cpu", counts=(2, 5))
    (trial,) = section.trials()
    assert list(section.measure(*trial)) == ["device", "call", "host_mib_2", "host_mib_5"]


def test_a_leak_shows_even_below_an_earlier_peak():
    np.ones(128 << 20, np.uint8)
    kept = []

    def leak():
        kept.append(np.ones(33 << 20, np.uint8))  # too large to come from freed memory

    row, _ = memory._after_calls(leak, devices.get_device("cpu"), (1, 3))
    assert row["host_mib_3"] - row["host_mib_1"] > 60


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_the_tuner_refuses_a_kernel_that_alone_is_not_finite(fault):
    want = np.ones(4096, np.float32)
    got = want * 1.01
    assert tuner._agrees(want, got)
    got[7] = fault
    assert not tuner._agrees(want, got)
    want[7] = fault
    assert tuner._agrees(want, got)
