"""Layers that state their formats, scale types, zero points and layouts, as the op itself does."""

import numpy as np
import pytest

from compiler_plugin.layers import Cast, Layer, Matmul, Operand
from compiler_plugin.spec.formats import ELEMENT_BYTES, storage_type
from compiler_plugin.spec.tensors import Dim
from fp8_iree.compiler.layers import layer_source
from fp8_iree.runtime.dtypes import NUMPY_TYPES

parse = Operand.parse

LAYERS = {
    "mxfp6_by_mxfp4": Layer.of((None, 24, 96), Matmul(
        parse("f6E3M2FN[m,k]", "f8E8M0FNU[m,k/32]"), parse("f4E2M1FN[n,k]", "f8E8M0FNU[n,k/32]"),
    )),
    "nvfp4": Layer.of((9, 24, 48), Matmul(
        parse("f4E2M1FN[m,k]", "f8E4M3FN[m,k/16]"), parse("f4E2M1FN[n,k]", "f8E4M3FN[n,k/16]"),
        tensor_scale=True,
    )),
    "packed_zero_points_and_odd_k": Layer.of((9, 24, 161), Matmul(
        parse("f16[m,k]"), parse("ui4[n,k]", "f16[n,k/64]", "ui4[n,k/64]"), bias="f16",
    ), Cast("f16")),
    "packed_along_n": Layer.of((9, 24, 64), Matmul(
        parse("bf16[m,k]"), parse("si4[k,n]", "f32[n]"),
    ), Cast("f32", layout=(Dim("n"), Dim("m")))),
    "integers": Layer.of((9, 24, 64), Matmul(
        parse("ui8[m,k]", zero="ui8[]"), parse("si8[n,k]"), bias="i32", element="i32",
    )),
}  # fmt: skip


def argument(layer, name, spec, rng):
    shape = [size or 9 for size in layer.shape(spec)]
    if spec.element not in ELEMENT_BYTES:
        return rng.integers(0, 64 if "f6" in spec.element else 256, shape).astype(
            NUMPY_TYPES[storage_type(spec.element)]
        )
    values = 2.0 ** rng.integers(-3, 2, shape) if "scale" in name else rng.integers(-3, 4, shape)
    return np.asarray(values).astype(NUMPY_TYPES[spec.element])


@pytest.mark.usually("cpu")
@pytest.mark.parametrize("name", LAYERS)
def test_layer(backend, name):
    layer, rng = LAYERS[name], np.random.default_rng(0)
    compiled = backend.compile(layer_source(layer))
    compiled.check("main", [argument(layer, *each, rng) for each in layer.arguments.items()])
