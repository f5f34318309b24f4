"""What all passes have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar, Self

from iree.compiler import ir

from compiler_plugin.options import Options


@dataclass(frozen=True)
class Pass(ABC):
    """A rewrite of a module in place. A pass's fields are the `Options` that it depends on."""

    name: ClassVar[str]

    @abstractmethod
    def run(self, module: ir.Operation) -> None: ...

    @classmethod
    def configured(cls, options: Options) -> Self:
        """The pass, with its fields taken from `options`."""
        return cls(**{field.name: getattr(options, field.name) for field in fields(cls)})

    @property
    def options(self) -> Options:
        """`Options` with the values of this pass's fields, and the defaults for the rest."""
        return Options(**{field.name: getattr(self, field.name) for field in fields(self)})
