"""Options of the test suite. They are here, at its root, so that any pytest command takes them."""

from hypothesis import settings

pytest_plugins = ["selection"]

settings.register_profile("repeatable", derandomize=True)
settings.register_profile("thorough", derandomize=False)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption(
        "--all-imports", action="store_true", help="check imports on every type and node test"
    )
    group = parser.getgroup("fp8_iree", "the end-to-end suite")
    group.addoption("--target", action="append", help="only this target; may be repeated")
    group.addoption("--device", choices=("cpu", "gpu", "sim"), help="only this kind of device")
    group.addoption("--chains", type=int, default=4, help="programs to draw for each backend")
    group.addoption(
        "--prepare",
        action="append",
        metavar="TARGET",
        help="run nothing, and fill $FP8_IREE_CACHE for a machine with this GPU and no compiler",
    )
    group.addoption(
        "--run-as",
        action="append",
        metavar="TARGET",
        help="run an older NVIDIA target's code on the newer GPU of this machine",
    )
