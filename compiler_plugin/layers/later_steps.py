"""The steps that change a layer's matrix, or add a result."""

from __future__ import annotations

from dataclasses import dataclass, replace

from compiler_plugin.layers.layer import Step, Tensors
from compiler_plugin.spec.tensors import (
    MN,
    Dim,
    Indexing,
    TensorSpec,
)

_M = Dim("m")

#: How the scales of a quantised M x N matrix are indexed.
BLOCKS: dict[str, Indexing] = {
    "tensor": (),
    "row": (_M,),
    "1x128": (_M, Dim("n", 128)),
    "128x128": (Dim("m", 128), Dim("n", 128)),
    "1x32": (_M, Dim("n", 32)),
}


@dataclass(frozen=True)
class Activation(Step):
    """A step that applies "silu", or GELU in its "tanh" or its "erf" form."""

    kind: str


@dataclass(frozen=True)
class Cast(Step):
    """A step that rounds the matrix to a float type or to "si8". A cast to 8 bits saturates."""

    element: str
    #: The indexing of an argument of f32 scales by which to divide first, if there is one.
    divisor: Indexing | None = None
    layout: Indexing = MN

    @property
    def arguments(self) -> Tensors:
        return {} if self.divisor is None else {"result_scale": TensorSpec("f32", self.divisor)}

    def results(self, before: Tensors) -> Tensors:
        return before | {"result": TensorSpec(self.element, self.layout, before["result"].stack)}


@dataclass(frozen=True)
class Quantise(Step):
    """A step that gives codes, and a scale for each block. `layers.quantising` has the rules."""

    #: The indexing of the scales, whose axes may come in either order.
    block: Indexing
    #: The codes' type: an FP8 one, "si8" or "f4E2M1FN".
    element: str = "f8E4M3FN"
    #: The scales' type: "f32", MX's "f8E8M0FNU" or NVFP4's "f8E4M3FN".
    scale: str = "f32"
    #: The indexing of an argument that holds NVFP4's second level of scales, in f32.
    divisor: Indexing | None = None

    @property
    def arguments(self) -> Tensors:
        return Cast(self.element, self.divisor).arguments

    def results(self, before: Tensors) -> Tensors:
        codes = replace(before["result"], element=self.element)
        return before | {"result": codes, "scale": TensorSpec(self.scale, self.block)}


@dataclass(frozen=True)
class Amax(Step):
    """A step that adds a result: the largest magnitude of the matrix as it is at this step."""

    def results(self, before: Tensors) -> Tensors:
        return before | {"amax": TensorSpec("f32", ())}
