"""Gives each test a `backend`: the CPU, and every GPU target on hardware and in the simulator."""

import importlib.util

import pytest

from compiler_plugin.targets import TARGETS, Gpu, find_target
from fp8_iree import devices, hardware

pytest.register_assert_rewrite("harness")

from harness import Backend  # noqa: E402


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", list(_backends(metafunc.config)))


def pytest_collection_modifyitems(config, items):
    """Drop the cases that are for hardware alone from the other devices, and likewise targets."""

    def is_wanted(item):
        backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
        only = item.get_closest_marker("targets")
        if only and backend.target not in only.args:
            return False
        is_slow = isinstance(backend, Backend) and backend.device in ("cpu", "sim")
        return not (is_slow and item.get_closest_marker("hardware"))

    items[:] = filter(is_wanted, items)


def _backends(config):
    def named(option):
        return [find_target(name) for name in config.getoption(option) or ()]

    prepared, older = named("--prepare"), named("--run-as")
    kinds = ["gpu"] if prepared or older else ["cpu", "gpu", "sim"]
    kinds = [each for each in kinds if config.getoption("--device") in (None, each)]
    for target in prepared or older + named("--target") or TARGETS:
        if not isinstance(target, Gpu):
            if "cpu" in kinds:
                yield pytest.param(Backend(target.name, "cpu"), id="cpu")
            continue
        if "gpu" in kinds:
            local = [g for g in hardware.local_gpus() if devices.target_of(g) == target]
            device = f"{target.driver}:{local[0].index}" if local else target.driver
            absent = not (local or target in prepared + older)
            skip = pytest.mark.skipif(absent, reason=f"this machine has no {target.name} GPU")
            backend = Backend(target.name, device, prepare=bool(prepared))
            yield pytest.param(backend, id=target.name, marks=skip)
        if "sim" in kinds and importlib.util.find_spec("fp8_iree.sim"):
            yield pytest.param(Backend(target.name, "sim"), id=f"{target.name}-sim")
