"""Layers of any format and layout, with random operands on the GPU as they are stored."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from compiler_plugin.layers import Layer
from compiler_plugin.spec.formats import E8M0, FLOAT8, INTEGERS
from compiler_plugin.spec.tensors import TensorSpec
from fp8_iree import api
from fp8_iree.compiler.layers import layer_source
from fp8_iree.measure.tables import Row
from fp8_iree.measure.timing import torch_on_gpu
from fp8_iree.runtime.dtypes import NUMPY_TYPES
from fp8_iree.runtime.program import Program
from fp8_iree_bench.checking import BoundCall, Checker


@dataclass(frozen=True)
class LayerCase:
    """A layer to time. Its sizes are static, and it has no zero points and no activation."""

    layer: Layer
    repack: bool = True
    config: str | None = None

    @property
    def label(self) -> Row:
        layer = self.layer
        operands = {name: str(layer.arguments[name]) for name in "ab"}
        return {"shape": f"{layer.m}x{layer.n}x{layer.k}", **operands}

    def compile(self, target: str | None) -> Program:
        return api.compile(layer_source(self.layer), target, repack=self.repack, config=self.config)


class StoredOperands(Checker):
    def __init__(self, layer: Layer) -> None:
        super().__init__(layer, _torch_type(layer.results["result"].element))
        torch_on_gpu().manual_seed(0)
        self.layer = layer
        drawn = {name: self._draw(spec) for name, spec in layer.arguments.items()}
        #: The tensors that are passed, by argument name.
        self.stored = {name: stored for name, (stored, _) in drawn.items()}
        self._values = {name: values for name, (_, values) in drawn.items()}

    def _draw(self, spec: TensorSpec) -> tuple[Any, Any]:
        torch = torch_on_gpu()
        shape = [getattr(self.layer, dim.axis) // dim.block for dim in spec.indexing]
        if spec.element in (*FLOAT8, "f16", "bf16"):
            # Sums of bytes would overflow f16.
            size = 1 / 16 if spec.element == "f16" else 1
            stored = (torch.randn(shape, device="cuda") * size).to(_torch_type(spec.element))
            values = stored.float()
        else:
            low, high = (124, 130) if spec.element == E8M0 else (0, 1 << spec.bits)
            stored = torch.randint(low, high, shape, dtype=torch.uint8, device="cuda")
            values = torch.tensor(_values_of_codes(spec.element), device="cuda")[stored.int()]
            if spec.packing == 2:
                stored = stored[:, ::2] | stored[:, 1::2] << 4
            elif spec.element == E8M0:
                stored = stored.view(torch.float8_e8m0fnu)
        for dimension, dim in enumerate(spec.indexing):
            values = values.repeat_interleave(dim.block, dimension)
        if "k" not in spec.axes:
            return stored, values[:, None]
        return stored, values if spec.axes[-1] == "k" else values.T

    def dequantised(self, name: str) -> Any:
        return self._values[name].double() * self._values.get(f"{name}_scale", 1)

    def epilogue(self, sums: Any) -> Any:
        return sums + self.stored.get("bias", 0)

    def bind(self, program: Program) -> BoundCall:
        out = torch_on_gpu().empty((self.layer.m, self.layer.n), dtype=self.dtype, device="cuda")
        return BoundCall(program, list(self.stored.values()), out)


def _torch_type(element: str) -> Any:
    return getattr(torch_on_gpu(), NUMPY_TYPES[element].name)


def _values_of_codes(format: str) -> list[float]:
    integers = {"si8": np.int8, "ui8": np.uint8, "si4": ml_dtypes.int4, "ui4": ml_dtypes.uint4}
    dtype = integers[format] if format in INTEGERS else NUMPY_TYPES[format]
    return list(map(float, np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)))
