"""Gives each test a `backend`: the CPU, and every GPU target on hardware and in the simulator."""

import zlib

import pytest

from compiler_plugin.targets import TARGETS, Gpu, find_target
from fp8_iree import devices, hardware

pytest.register_assert_rewrite("harness")

from harness import Backend, Case  # noqa: E402

#: Simulating every case on every target takes too long for CI. Unless a target or a device is
#: asked for, these stand for the rest, and they share out the suites about the front end.
_SIMULATED = ("sm_90a", "sm_89", "gfx942", "gfx950")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", list(_backends(metafunc.config)))


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    items[:] = [each for each in items if not _backend(each) or _is_wanted(each, config)]
    for item in filter(_backend, items):
        # The cases of a suite share a module, which one worker should compile.
        case, backend = item.callspec.params.get("case"), _backend(item)
        suite = case.suite.cases[0].function.name if isinstance(case, Case) else item.path.stem
        item.add_marker(pytest.mark.xdist_group(f"{suite}-{backend.target}-{backend.device}"))


def _backend(item):
    backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
    return backend if isinstance(backend, Backend) else None


def _is_wanted(item, config):
    backend, only = _backend(item), item.get_closest_marker("targets")
    if only and backend.target not in only.args:
        return False
    if backend.device not in ("cpu", "sim"):
        return True
    if item.get_closest_marker("hardware"):
        return False
    if config.getoption("--target") or config.getoption("--device"):
        return True
    marker = item.get_closest_marker("usually") or only
    usual = marker.args if marker else ("cpu", *_SIMULATED)
    one = _SIMULATED[zlib.crc32(_program(item).encode()) % len(_SIMULATED)]
    return backend.target in usual or ("any" in usual and backend.target == one)


def _program(item):
    """A name for what the test compiles, which is the same on every backend."""
    case = item.callspec.params.get("case")
    if isinstance(case, Case):
        return case.suite.cases[0].function.name
    return item.name.replace(f"{_backend(item).target}-sim", "")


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
        if "sim" in kinds:
            yield pytest.param(Backend(target.name, "sim"), id=f"{target.name}-sim")
