"""The supported chips: one frozen description each."""

from compiler_plugin.errors import CompileError
from compiler_plugin.targets import instructions
from compiler_plugin.targets.description import Cpu, Gpu, Target

__all__ = ["TARGETS", "Cpu", "Gpu", "Target", "find_target"]

TARGETS: tuple[Target, ...] = (
    Cpu(),
    Gpu(
        name="sm_90a",
        chips="NVIDIA H100, H200",
        aliases=("sm_90", "hopper", "h100", "h200", "h800", "gh200"),
        driver="cuda",
        features="+ptx84",
        kernel="hopper",
        instructions=instructions.WGMMA,
        wave_size=32,
        processors=132,
        shared_bytes=227 * 1024,
    ),
)


def find_target(name: str) -> Target:
    """The target called `name`, ignoring letter case, spaces, hyphens and underscores."""
    for target in TARGETS:
        if _squash(name) in map(_squash, (target.name, *target.aliases)):
            return target
    supported = ", ".join(target.name for target in TARGETS)
    raise CompileError(f"unknown target '{name}'; the supported targets are {supported}")


def _squash(name: str) -> str:
    return "".join(character for character in name.lower() if character not in " -_")
