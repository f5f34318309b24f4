"""Leaves tests out of a run, and counts them at its end, which pytest-xdist would not do."""

from collections import Counter

import pytest

EXTENDED = "are marked extended; --device cpu or --device sim runs them"
OTHER_TARGET = "repeat a test on another target; --device sim or --target runs them"
NO_GPU = "need a GPU that this machine lacks"
TOO_LARGE = "are too large for the CPU and the simulator, and run on a GPU"

_COUNTS = pytest.StashKey[Counter]()


def is_default_run(config):
    return not (config.getoption("--target") or config.getoption("--device"))


def deselect(config, items, why_left_out):
    """Remove from `items` each test for which `why_left_out` gives a reason."""
    reasons = {item: reason for item in items if (reason := why_left_out(item))}
    items[:] = [item for item in items if item not in reasons]
    config.hook.pytest_deselected(items=list(reasons))
    config.stash.setdefault(_COUNTS, Counter()).update(reasons.values())


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["deselected"] = dict(session.config.stash.get(_COUNTS, {}))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Every worker collects the whole suite, so any one's counts are the run's."""
    if counts := getattr(node, "workeroutput", {}).get("deselected"):
        node.config.stash[_COUNTS] = Counter(counts)


def pytest_terminal_summary(terminalreporter, config):
    for reason, count in config.stash.get(_COUNTS, Counter()).most_common():
        terminalreporter.write_line(f"deselected: {count} tests {reason}")
