"""Gives each test a `device`: the CPU and this machine's GPU, or what the options ask for."""

from contextlib import nullcontext

import pytest
import torch
from selection import EXTENDED, deselect, is_default_run

from fp8_iree.torch.dtypes import as_bits
from fp8_iree.torch.nn.ahead import Compiling
from fp8_iree.torch.ops.bound import Bound


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    option = metafunc.config.getoption
    kinds = ["gpu"] if option("--prepare") else [option("--device") or "cpu", "gpu"]
    kinds = kinds[:1] if option("--device") else kinds
    if metafunc.definition.get_closest_marker("hardware"):
        kinds = [each for each in kinds if each == "gpu"]
    # One worker compiles a file's kernels.
    group = pytest.mark.xdist_group(metafunc.module.__name__)
    metafunc.parametrize("device", [pytest.param(k, marks=group) for k in kinds], indirect=True)


def pytest_collection_modifyitems(config, items):
    def why_left_out(item):
        on_cpu = hasattr(item, "callspec") and item.callspec.params.get("device") == "cpu"
        is_simulated = {"simulate", "device"} & set(item.fixturenames) == {"simulate"}
        is_extended = (on_cpu or is_simulated) and item.get_closest_marker("extended")
        return EXTENDED if is_extended and is_default_run(config) else None

    deselect(config, items, why_left_out)


@pytest.fixture
def device(request, simulate):
    """With `--prepare`, a test runs on the CPU, and what it calls is compiled for the GPU too."""
    prepared = request.config.getoption("--prepare")
    if request.param == "sim":
        simulate((request.config.getoption("--target") or ["sm_90a"])[0])
    on_gpu = request.param == "gpu" and not prepared
    if on_gpu and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    torch.manual_seed(0)
    with Compiling(prepared[0]) if prepared else nullcontext(), torch.no_grad():
        yield torch.device("cuda" if on_gpu else "cpu")


@pytest.fixture
def simulate(monkeypatch, tmp_path):
    """Sends calls on CPU tensors down the CUDA or HIP path, for a target."""

    def start(target):
        pytest.importorskip("iree.compiler", reason="the simulator needs the compiler")
        from simulated_cuda import SimulatedCuda
        from simulated_hip import SimulatedHip

        monkeypatch.setenv("FP8_IREE_CACHE", str(tmp_path))
        return (SimulatedHip if target.startswith("gfx") else SimulatedCuda)(target, monkeypatch)

    return start


@pytest.fixture(autouse=True)
def poisoned_results(monkeypatch):
    """All ones is a NaN, so an element that no kernel writes shows."""
    allocate = Bound._allocate

    def poisoned(bound):
        return [as_bits(each).fill_(-1).view(each.dtype) for each in allocate(bound)]

    monkeypatch.setattr(Bound, "_allocate", poisoned)
