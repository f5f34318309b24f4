"""What the selection needs to know about a kind of kernel."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Generic, Protocol, TypeVar

from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.staging import chunk_multiple
from compiler_plugin.spec.problems import Problem
from compiler_plugin.spec.tensors import Indexing
from compiler_plugin.targets import Gpu
from compiler_plugin.targets.instructions import Instruction


@dataclass(frozen=True)
class Requirement:
    """A kernel runs only if the size of `axis` is a positive multiple of `multiple`."""

    axis: str
    multiple: int

    def holds(self, size: int) -> bool:
        return size > 0 and size % self.multiple == 0

    def __str__(self) -> str:
        detail = "positive" if self.multiple == 1 else f"a positive multiple of {self.multiple}"
        return f"{self.axis.upper()} is {detail}"


class Plan(Protocol):
    """A kernel's resources, for a problem as the kernel sees it."""

    @property
    def instruction(self) -> Instruction:
        """The matrix instruction that the main loop uses."""


P = TypeVar("P", bound=Plan, covariant=True)


@dataclass(frozen=True)
class Planner(ABC, Generic[P]):
    """Plans `problem`, given as the program has it: before any `swap`."""

    #: How many kernels a dynamic M is worth, since each takes time to compile.
    max_variants: ClassVar[int] = 12

    problem: Problem
    target: Gpu
    _plans: dict[KernelConfig, P] = field(default_factory=dict, compare=False)

    def oriented(self, config: KernelConfig) -> Problem:
        """The problem as the kernel sees it."""
        return self._transposed if config.swap else self.problem

    @cached_property
    def _transposed(self) -> Problem:
        return self.problem.transposed()

    def plan(self, config: KernelConfig) -> P:
        if config not in self._plans:
            self._plans[config] = self._new_plan(config)
        return self._plans[config]

    @abstractmethod
    def _new_plan(self, config: KernelConfig) -> P: ...

    @abstractmethod
    def candidates(self) -> Iterator[KernelConfig]:
        """The configurations worth scoring. Some may be illegal."""

    @abstractmethod
    def broken_rules(self, config: KernelConfig) -> Iterator[str]:
        """The reasons that a configuration is illegal.

        Each may assume that no earlier one applied.
        """

    @abstractmethod
    def microseconds(self, config: KernelConfig, m: int, n: int, k: int, g: int = 1) -> float:
        """The predicted time for `g` matmuls of these sizes, which are the program's."""

    @abstractmethod
    def wave_block(self, config: KernelConfig) -> Indexing:
        """The largest blocks of the result that each lie in one wave, as the kernel sees them."""

    def dispatches(self, config: KernelConfig) -> int:
        """How many launches the kernel takes."""
        return 1

    def instruction_name(self, config: KernelConfig) -> str:
        return self.plan(config).instruction.name(config.tile_n // config.groups_n)

    def requirements(self, config: KernelConfig) -> tuple[Requirement, ...]:
        """What the program's sizes must satisfy. Dynamic ones are tested at run time."""
        is_assumed = len(self.raggedness) > 1 and not config.ragged
        return (Requirement("k", chunk_multiple(self.problem)),) if is_assumed else ()

    @property
    def raggedness(self) -> tuple[bool, ...]:
        """The values of `ragged` that make different kernels."""
        matters = self.problem.k is None and chunk_multiple(self.problem) > 1
        return (False, True) if matters else (False,)


AnyPlanner = Planner[Plan]
