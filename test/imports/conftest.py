"""Leaves the longer comparisons with the frameworks to `--all-imports`."""

from selection import deselect

LONG = "compare imports on more types and on all of ONNX's node tests; --all-imports runs them"


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all-imports"):
        deselect(config, items, lambda item: item.get_closest_marker("all_imports") and LONG)
