"""2:4 sparse weights: on the sparse instructions, and expanded as they are loaded."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from harness import by_default_on

import fp8_iree
from compiler_plugin.layers import SCALE_FORMS, Grouped, Linear
from compiler_plugin.spec.formats import E8M0, ELEMENT_BYTES
from compiler_plugin.spec.tensors import SPARSE_VALUES, Dim, G, TensorSpec
from fp8_iree.compiler.layers import layer_source
from fp8_iree.runtime.dtypes import NUMPY_TYPES

M, N, K = Dim("m"), Dim("n"), Dim("k")
E4M3, E5M2 = "f8E4M3FN", "f8E5M2"
NVIDIA = ("sm_80", "sm_89", "sm_90a", "sm_100a", "sm_100f", "sm_120a", "sm_120f")
WITH_FP8 = ("sm_89", "sm_90a", "sm_120a", "sm_120f")

Sparse = partial(Linear, scales=SCALE_FORMS["row"], result="f32", sparse=True)
Exact = partial(Sparse, scales=(None, None), result="i32")


def arguments(layer, rng, **sizes):
    """Small integers and powers of two, so that sums are exact. Metadata is any bytes at all."""
    sized = replace(layer, **sizes)

    def draw(name, spec):
        shape = sized.shape(spec)
        if "metadata" in name or spec.element not in ELEMENT_BYTES:
            return rng.integers(-128, 128, shape).astype(np.int8)
        values = (
            2.0 ** rng.integers(-2, 1, shape) if "scale" in name else rng.integers(-3, 4, shape)
        )
        return np.asarray(values).astype(NUMPY_TYPES[spec.element])

    return [draw(*each) for each in layer.arguments.items()]


def check(backend, layer, sizes=({},), **options):
    """Gives the record of the last matmul."""
    compiled, rng = backend.compile(layer_source(layer), **options), np.random.default_rng(0)
    is_exact = layer.result in ("f32", "i32") and layer.operands[0] != "bf16"
    for each in sizes:
        compiled.check("main", arguments(layer, rng, **each), exact=is_exact)
    return compiled.program.signature().matmuls[-1]


def skips_zeros(record):
    return [".sp" in each["instruction"] for each in record["kernels"]]


def cases(table, **simulated):
    """A parameter for each row. By default it runs on the targets that are named for it."""
    marks = {name: by_default_on(*simulated.get(name, ())) for name in table}
    return [pytest.param(*row, id=name, marks=marks[name]) for name, row in table.items()]


K32, ZERO = Dim("k", 32), TensorSpec("si8", ())
#: Each with the targets on which a sparse instruction must multiply it.
LAYERS = {
    "edges": (Sparse(21, 83, 384, operands=(E5M2, E4M3)), WITH_FP8),
    "integers": (Exact(40, 72, 256, operands=("ui8", "si8")), NVIDIA),
    "zero_point": (Exact(9, 24, 128, operands=("si8", "ui8"), zeros=(ZERO, None)), NVIDIA),
    "gelu": (Sparse(48, 136, 512, gelu="tanh", result="bf16"), WITH_FP8),
    "amax": (Sparse(48, 144, 256, result=E4M3, result_scale=True, amax=True), WITH_FP8),
    "quantised": (Sparse(16, 256, 256, result=E4M3, result_block=(M, Dim("n", 128))), WITH_FP8),
    "gated": (Sparse(16, 64, 256, gate="silu", result="bf16"), WITH_FP8),
    "blocks": (Sparse(24, 200, 640, scales=SCALE_FORMS["block"]), WITH_FP8),
    "transposed": (Sparse(32, 64, 512, layouts=((K, M), (N, K))), WITH_FP8),
    "one_column": (Sparse(5, 1, 128), WITH_FP8),
    "short_k": (Sparse(9, 40, 160), ()),
    "short_blocks": (Sparse(9, 40, 128, scales=(None, (N, K32))), ()),
    "mx": (Sparse(16, 40, 256, scales=((M, K32), (N, K32)), scale_types=(E8M0, E8M0)), ()),
    "widened": (Sparse(9, 40, 128, operands=("bf16", "si8")), ()),
}


@pytest.mark.parametrize(
    ("layer", "native"),
    cases(
        LAYERS,
        edges=["sm_89", "gfx942"],
        integers=["sm_80", "sm_90a"],
        short_k=["sm_90a"],
        widened=["cpu", "gfx950"],
    ),
)
def test_layer(backend, layer, native):
    record = check(backend, layer, repack=False)
    assert all(each == (backend.target in native) for each in skips_zeros(record))
    is_warned = any("with its zeros" in each for each in record["warnings"])
    assert is_warned == (backend.target in NVIDIA and backend.target not in native)


@pytest.mark.usually("cpu")
def test_dynamic_k(backend):
    record = check(backend, Sparse(20, 48, None), [{"k": k} for k in (256, 96, 0)])
    if backend.target in WITH_FP8:
        assert skips_zeros(record)[0] and not skips_zeros(record)[-1]
    with pytest.raises(fp8_iree.Error, match="K must be a multiple of 32"):
        check(backend, Sparse(20, 48, None), [{"k": 40}])


@pytest.mark.extended
def test_dynamic_rows(backend):
    check(backend, Sparse(None, 136, 256), [{"m": m} for m in (0, 1, 70, 300)])


@pytest.mark.usually("cpu", "sm_90a")
def test_compressed_weights_give_the_dense_product(backend):
    layer, rng = Sparse(24, 80, 256), np.random.default_rng(0)
    program = backend.compile(layer_source(layer), accumulate="fast").program
    a, _, a_scale, b_scale, _ = arguments(layer, rng)
    is_kept = rng.permuted(np.tile([1, 1, 0, 0], (80, 64, 1)), axis=2).reshape(80, 256)
    b = rng.integers(-3, 4, (80, 256)) * is_kept
    values, metadata = fp8_iree.compress_2to4(b.astype(a.dtype))
    expected = a.astype(np.float64) @ b.T * a_scale[:, None] * b_scale
    np.testing.assert_array_equal(program(a, values, a_scale, b_scale, metadata), expected)


@pytest.mark.extended
@pytest.mark.parametrize("kind", [None, "offsets"])
def test_experts(backend, kind):
    a, a_scale = (TensorSpec(*each, () if kind else G) for each in ((E4M3, (M, K)), ("f32", (M,))))
    b, b_scale = TensorSpec(E4M3, (N, SPARSE_VALUES), G), TensorSpec("f32", (N,), G)
    layer = Grouped(3, 50, 72, 256, (a, b), (a_scale, b_scale), kind)
    compiled, inputs = (
        backend.compile(layer_source(layer)),
        arguments(layer, np.random.default_rng(0)),
    )
    if kind:
        inputs[-1] = np.array([19, 19, 50], np.int32)
    compiled.check("main", inputs)
    (record,) = compiled.program.signature().matmuls
    assert set(skips_zeros(record)) <= {backend.target in WITH_FP8}


def pinned(m, n, k, more):
    return f"tile_m={m},tile_n={n},tile_k={k},stages=2,swap=true,loader=tma,writer=tma,{more}"


HOPPER_KERNELS = {
    "two_slabs": (pinned(256, 32, 256, "groups_m=2,cluster_n=2"), "precise", "bf16"),
    "three_groups": (pinned(192, 48, 128, "groups_m=3,cluster_m=2"), "fast", "f32"),
    "long_stages": (pinned(64, 8, 512, "split_k=2"), "precise", "bf16"),
    "stream": (pinned(128, 88, 256, "groups_m=2,scheduler=streamk"), "fast", "bf16"),
    "turns": (pinned(128, 32, 128, "schedule=pingpong"), "fast", "bf16"),
    "copied": (pinned(64, 24, 256, "loader=copy,writer=direct"), "fast", "f32"),
}


@pytest.mark.parametrize(
    ("config", "accumulate", "result"), cases(HOPPER_KERNELS, two_slabs=["sm_90a"])
)
def test_hopper_kernel(backend, config, accumulate, result):
    if backend.target != "sm_90a":
        pytest.skip("the configuration is Hopper's")
    layer = Sparse(56, 264, 1152, result=result)
    assert skips_zeros(check(backend, layer, config=config, accumulate=accumulate)) == [True]


def test_a_pinned_kernel_that_expands_is_reported():
    pytest.importorskip("iree.compiler", reason="explaining needs the compiler")
    config = "tile_m=64,tile_n=64,tile_k=128,stages=3,loader=tma"
    text = fp8_iree.explain(layer_source(Sparse(40, 72, 256)), "sm_90a", config=config)
    assert "rhs is expanded" in text and "with its zeros: it is the kernel's right operand" in text
