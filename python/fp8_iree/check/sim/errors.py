"""The errors of a simulated kernel."""

from fp8_iree.errors import DeviceError


class SimulationError(DeviceError):
    """A kernel did something that is wrong on hardware, or that the simulator cannot follow."""


class Fault(Exception):
    """An error raised by an op. The caller names the op and the kernel, in a `SimulationError`."""
