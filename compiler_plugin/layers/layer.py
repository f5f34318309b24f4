"""A layer, and what each of its steps must say."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.tensors import (
    TensorSpec,
)

#: A function's arguments or results, by name and in order.
Tensors = dict[str, TensorSpec]


class Step:
    """One step of a layer, which may take arguments of its own and change the layer's results."""

    #: For a first step, the layer's sizes that may change from call to call.
    dynamic: ClassVar[str] = "m"

    @property
    def arguments(self) -> Tensors:
        return {}

    @property
    def sizes(self) -> dict[str, int]:
        """For a first step, the sizes of any axes that it has besides the layer's."""
        return {}

    def results(self, before: Tensors) -> Tensors:
        """The results of a layer that ends with this step, given those of one that ends before."""
        return before


@dataclass(frozen=True)
class Layer:
    """A program with one function. A size is `None` if it is dynamic, or if no tensor has it."""

    steps: tuple[Step, ...]
    m: int | None
    n: int | None
    k: int | None = None
    g: int | None = None
    #: Whether the right operands are a model's weights, which are the same from call to call.
    has_weights: bool = False

    @staticmethod
    def of(sizes: Sequence[int | None], *steps: Step) -> Layer:
        """A layer whose `sizes` are M and N, and then K and G if it has them."""
        return Layer(steps, **dict[str, Any](zip("mnkg", sizes, strict=False)))

    @property
    def weights(self) -> tuple[int, ...]:
        """The numbers of the arguments that hold the codes of a model's weights."""
        names = enumerate(self.arguments if self.has_weights else ())
        return tuple(number for number, name in names if name.rpartition("_")[2] == "b")

    def then(self, *steps: Step) -> Layer:
        return replace(self, steps=self.steps + steps)

    @property
    def arguments(self) -> Tensors:
        return {name: spec for step in self.steps for name, spec in step.arguments.items()}

    @property
    def results(self) -> Tensors:
        results: Tensors = {}
        for step in self.steps:
            results = step.results(results)
        return results

    def shape(self, spec: TensorSpec) -> list[int | None]:
        """A tensor's shape as it is stored, with `None` where that is dynamic."""
        known = {"m": self.m, "n": self.n, "k": self.k, "g": self.g, "b": self.g}
        sizes = [((known | self.steps[0].sizes)[d.axis], d.block) for d in spec.stored_indexing]
        return [size and ceil_div(size, block) for size, block in sizes]
