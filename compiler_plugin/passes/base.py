"""What all passes have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar, Self

from iree.compiler import ir

from compiler_plugin.options import Options


@dataclass(frozen=True)
class Pass(ABC):
    """Rewrites a module in place. Its fields are the `Options` that it depends on."""

    name: ClassVar[str]

    @abstractmethod
    def run(self, module: ir.Operation) -> None: ...

    @classmethod
    def configured(cls, options: Options) -> Self:
        return cls(**{each.name: getattr(options, each.name) for each in fields(cls)})

    @property
    def options(self) -> Options:
        """Its own fields, and the defaults of the rest."""
        return Options(**{each.name: getattr(self, each.name) for each in fields(self)})
