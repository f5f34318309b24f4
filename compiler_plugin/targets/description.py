"""What the compiler needs to know about a chip."""

from dataclasses import dataclass, field
from typing import Literal

from compiler_plugin.targets.instructions import Instruction


@dataclass(frozen=True)
class Cpu:
    """IREE's own CPU back end, for the instruction-set level `model` (an LLVM CPU name)."""

    model: str = "generic"
    name: str = "cpu"
    chips: str = "any CPU"
    aliases: tuple[str, ...] = ("llvm-cpu", "host")
    driver: str = "local-task"


@dataclass(frozen=True)
class Gpu:
    name: str
    chips: str
    aliases: tuple[str, ...]
    #: The IREE HAL driver that runs it.
    driver: Literal["cuda", "hip"]
    #: LLVM's feature string, which on NVIDIA is the PTX version.
    features: str
    #: Names the kernel that is built for it, in `planning` and in `kernels`.
    kernel: str
    instructions: tuple[Instruction, ...] = field(repr=False)
    wave_size: int
    #: Streaming multiprocessors or compute units.
    processors: int
    #: Shared memory (LDS) that one workgroup may have.
    shared_bytes: int

    def instructions_for(self, lhs: str, rhs: str) -> tuple[Instruction, ...]:
        """The instructions that multiply these two element types, best first."""
        return tuple(each for each in self.instructions if (lhs, rhs) in each.operand_types)


Target = Cpu | Gpu
