"""Arguments of small integers and powers of two, where a layer's sums may have no error at all."""

from typing import Any

import ml_dtypes
import numpy as np

from compiler_plugin.layers import Layer
from compiler_plugin.spec.formats import ELEMENT_BYTES
from compiler_plugin.spec.tensors import TensorSpec
from fp8_iree.quant.sparsity import compress_2to4
from fp8_iree.runtime.arrays import Array
from fp8_iree.runtime.dtypes import NUMPY_TYPES

_INTEGERS = {"si8": np.int8, "ui8": np.uint8, "si4": ml_dtypes.int4}


def arguments(layer: Layer, seed: int) -> list[Array]:
    rng = np.random.default_rng(seed)
    return [_draw(layer, name, spec, rng) for name, spec in layer.arguments.items()]


def _draw(layer: Layer, name: str, spec: TensorSpec, rng: np.random.Generator) -> Array:
    shape: Any = layer.shape(spec)
    if name == "bounds":
        rows = layer.m or 0
        return np.sort([*rng.integers(0, rows, shape[0] - 1), rows]).astype(np.int32)
    if name in ("choices", "lengths"):
        return np.asarray(rng.integers(0, layer.g if name == "choices" else layer.n, shape), "i4")
    if name.endswith("metadata"):
        kept = rng.random((shape[0], 2 * shape[1], 4)).argsort() < 2
        return compress_2to4(kept.reshape(shape[0], -1).astype(np.int8))[1]
    if name.endswith("scale"):
        values = 2.0 ** rng.integers(-1, 2, shape)
    else:
        shape[-1] *= spec.packing
        values = rng.integers(0 if spec.element.startswith("u") else -3, 4, shape)
    codes = np.asarray(values, np.float32).astype((NUMPY_TYPES | _INTEGERS)[spec.element])
    if spec.element in ELEMENT_BYTES:
        return codes
    codes = codes.view(np.uint8)
    if spec.packing == 2:
        codes = codes[..., ::2] & 0xF | codes[..., 1::2] << 4
    return codes.view(np.int8)
