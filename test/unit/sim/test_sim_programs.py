"""`device="sim"`, as a user meets it. The end-to-end suite covers the programs' variety."""

import ml_dtypes
import numpy as np
import pytest
from planting import matmul_text

import fp8_iree
from fp8_iree.check.sim import program
from fp8_iree.check.sim.errors import SimulationError

TEXT = matmul_text(24, 40, 64)
A, B = (np.random.default_rng(rows).integers(-4, 5, (rows, 64)) for rows in (24, 40))
INPUTS = [each.astype(ml_dtypes.float8_e4m3fn) for each in (A, B)]


@pytest.fixture(scope="module")
def simulated():
    return fp8_iree.compile(TEXT, "gfx950", device="sim")


def test_results_and_statistics_are_those_of_the_last_call(simulated):
    np.testing.assert_array_equal(simulated(*INPUTS), A @ B.T)
    out = fp8_iree.empty((24, 40), np.float32, "sim")
    assert simulated(*(fp8_iree.to_device(each, "sim") for each in INPUTS), out=out) is out
    np.testing.assert_array_equal(out.to_host(), A @ B.T)
    (launch,) = simulated.launches
    assert launch.global_bytes_written == 24 * 40 * 4
    assert any(name.startswith("rocdl.mfma") for name in launch.instructions)


def test_a_launch_past_the_limit_is_refused_and_the_program_still_works(simulated, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(program, "MAX_LAUNCH_BYTES", 4096)
        with pytest.raises(SimulationError, match="the simulator's limit"):
            simulated(*INPUTS)
    assert simulated.launches == []
    np.testing.assert_array_equal(simulated(*INPUTS), A @ B.T)


def test_a_saved_program_is_the_one_for_hardware_and_cannot_be_simulated(simulated, tmp_path):
    simulated.save(tmp_path / "matmul.vmfb")
    fp8_iree.compile(TEXT, "gfx950").save(tmp_path / "hardware.vmfb")
    assert (tmp_path / "matmul.vmfb").read_bytes() == (tmp_path / "hardware.vmfb").read_bytes()
    with pytest.raises(fp8_iree.DeviceError, match=r"cannot simulate .* compile its MLIR"):
        fp8_iree.load(tmp_path / "matmul.vmfb", device="sim")


@pytest.mark.parametrize("target", [None, "cpu"])
def test_it_needs_a_gpu_target(target):
    with pytest.raises(fp8_iree.DeviceError, match="needs one of the targets gfx942"):
        fp8_iree.compile(TEXT, target, device="sim")
