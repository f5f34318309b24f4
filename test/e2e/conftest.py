"""Gives each test a `backend`: the CPU, and every GPU target on hardware and in the simulator."""

import pytest
from selection import EXTENDED, NO_GPU, OTHER_TARGET, TOO_LARGE, deselect, is_default_run

from compiler_plugin.targets import TARGETS, Gpu, find_target
from fp8_iree.runtime import compatibility, hardware

pytest.register_assert_rewrite("harness")

from harness import Backend, Case  # noqa: E402

#: Simulating every case on every target takes too long for CI. Unless a target or a device is
#: asked for, these stand for the rest, or those that a test's `usually` mark names.
_SIMULATED = ("sm_90a", "sm_89", "gfx942", "gfx950")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", list(_backends(metafunc.config)))


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    items[:] = filter(_applies, items)
    deselect(config, items, _why_left_out)
    for item in filter(_backend, items):
        # The cases of a suite share a module, which one worker should compile.
        case, backend = item.callspec.params.get("case"), _backend(item)
        suite = case.suite.cases[0].function.name if isinstance(case, Case) else item.path.stem
        item.add_marker(pytest.mark.xdist_group(f"{suite}-{backend.target}-{backend.device}"))


def _backend(item):
    backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
    return backend if isinstance(backend, Backend) else None


def _applies(item):
    only = item.get_closest_marker("targets")
    return not (only and _backend(item)) or _backend(item).target in only.args


def _why_left_out(item):
    backend = _backend(item)
    if not backend:
        return None
    if backend.device not in ("cpu", "sim"):
        # A card that is asked for and absent is reported as a skip.
        is_absent = any(mark.args[0] for mark in item.callspec.marks if mark.name == "skipif")
        return NO_GPU if is_absent and is_default_run(item.config) else None
    if item.get_closest_marker("hardware"):
        return TOO_LARGE
    if not is_default_run(item.config):
        return None
    marks = [mark for mark in item.iter_markers() if mark.name in ("extended", "usually")]
    mark = marks[0] if marks else item.get_closest_marker("targets")
    if mark and mark.name == "extended":
        return EXTENDED
    if mark and not mark.args:
        raise pytest.UsageError(f"{item.nodeid} must name its targets, or be marked extended")
    return None if backend.target in (mark.args if mark else ("cpu", *_SIMULATED)) else OTHER_TARGET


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
            local = [g for g in hardware.local_gpus() if compatibility.target_of(g) == target]
            device = f"{target.driver}:{local[0].index}" if local else target.driver
            absent = not (local or target in prepared + older)
            skip = pytest.mark.skipif(absent, reason=f"this machine has no {target.name} GPU")
            backend = Backend(target.name, device, prepare=bool(prepared))
            yield pytest.param(backend, id=target.name, marks=skip)
        if "sim" in kinds:
            yield pytest.param(Backend(target.name, "sim"), id=f"{target.name}-sim")
