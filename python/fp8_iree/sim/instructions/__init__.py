"""What each op does. Importing a module here registers its rules with the decoder."""

from fp8_iree.sim.code import Code
from fp8_iree.sim.instructions import (
    amd,
    arithmetic,
    functions,
    memory,
    mfma,
    mma,
    nvidia,
    structure,
)

__all__ = [
    "amd",
    "arithmetic",
    "finish",
    "functions",
    "memory",
    "mfma",
    "mma",
    "nvidia",
    "structure",
]


def finish(code: Code) -> None:
    """Add the checks that need the whole kernel."""
