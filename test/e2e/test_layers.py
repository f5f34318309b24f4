"""Layers that state their formats, scale types, zero points and layouts, as the op itself does."""

import numpy as np
import pytest

from compiler_plugin.layers import Linear
from compiler_plugin.spec.formats import ELEMENT_BYTES, storage_type
from compiler_plugin.spec.tensors import Dim, TensorSpec
from fp8_iree.compiler.layers import layer_source
from fp8_iree.runtime.dtypes import NUMPY_TYPES

M, N, K = Dim("m"), Dim("n"), Dim("k")
K16, K32, K64 = (Dim("k", block) for block in (16, 32, 64))

LAYERS = {
    "mxfp6_by_mxfp4": Linear(
        None, 24, 96, ((M, K32), (N, K32)), None, ("f6E3M2FN", "f4E2M1FN"), "f32",
        scale_types=("f8E8M0FNU", "f8E8M0FNU"),
    ),
    "nvfp4": Linear(
        9, 24, 48, ((M, K16), (N, K16)), None, ("f4E2M1FN", "f4E2M1FN"), "f32",
        scale_types=("f8E4M3FN", "f8E4M3FN"), tensor_scale=True,
    ),
    "packed_zero_points_and_odd_k": Linear(
        9, 24, 161, (None, (N, K64)), None, ("f16", "ui4"), "f16",
        scale_types=("f32", "f16"), zeros=(None, TensorSpec("ui4", (N, K64))), bias="f16",
    ),
    "packed_along_n": Linear(
        9, 24, 64, (None, (N,)), None, ("bf16", "si4"), "f32",
        layouts=((M, K), (K, N)), result_layout=(N, M),
    ),
    "integers": Linear(
        9, 24, 64, (None, None), None, ("ui8", "si8"), "i32",
        zeros=(TensorSpec("ui8", ()), None), bias="i32",
    ),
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
