"""What the `tile` pass needs from a kind of kernel."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from iree.compiler import ir

from compiler_plugin.gpu.arguments import Arguments, Sizes
from compiler_plugin.ir.values import Int
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.spec.problems import Problem
from compiler_plugin.targets import Gpu

WorkspaceAccess = Literal["write", "read", "update"]


class Launchable(ABC):
    """Anything that can be dispatched. Its workgroups and its grid are 1-D."""

    target: Gpu

    @property
    def workspace_access(self) -> WorkspaceAccess | None:
        """A kernel that writes a workspace has no other result. The next reads or updates it."""
        return None

    def workspace_words(self, sizes: Sizes) -> Int:
        """The size of the workspace, in 32-bit words."""
        return 0

    @property
    def cluster(self) -> int:
        return 1

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @abstractmethod
    def workgroups(self, sizes: Sizes) -> Int:
        """The size of the grid. Called for the host's launch, and may be called in the kernel."""

    @abstractmethod
    def build(self, arguments: Arguments) -> None:
        """Emit the kernel's body."""

    def attributes(self) -> dict[str, ir.Attribute]:
        """The attributes of the kernel's function."""
        return {}


@dataclass(frozen=True)
class Kernel(Launchable):
    """A matmul's kernel. `problem` is as the kernel sees it, after any swap."""

    problem: Problem
    config: KernelConfig
    target: Gpu

    @property
    def cluster(self) -> int:
        return self.config.cluster

    def dispatches(self) -> "tuple[Kernel, ...]":
        """The kernels that are launched in turn to compute the matmul."""
        return (self,)
