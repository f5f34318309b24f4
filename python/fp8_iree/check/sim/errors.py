"""What goes wrong in a simulated kernel."""

from fp8_iree.errors import DeviceError


class SimulationError(DeviceError):
    """A kernel did something that is wrong on hardware, or that the simulator cannot follow."""


class Fault(Exception):
    """Raised by an op. Whoever ran the op names it and the kernel, in a `SimulationError`."""
