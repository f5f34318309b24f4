"""A rotary embedding is the epilogue of the matmul that it follows."""

import numpy as np
import pytest
from harness import GPUS_ONLY, by_default_on
from programs import E4M3, Function

K, HEADS = 256, 3


def rotated(m, size, heads_first=False, cut=None):
    """`x * cos + rotate_half(x) * sin`, as transformers writes it. `cut` is where a head parts."""
    cut = cut or size // 2

    def build(f):
        sums = f.matmul(f.tensor(E4M3, m, K), f.tensor(E4M3, HEADS * size, K))
        x = f.expand(sums, [m], [HEADS, size])
        nest = "h m d" if heads_first else "m h d"
        x = f.map(f"m h d -> {nest}", [x], lambda e: e)
        low, high = (
            f.slice(x, [0, 0, first], [*x.shape[:2], length])
            for first, length in ((0, cut), (cut, size - cut))
        )
        turned = f.concat(2, f.each(high, lambda e: -e), low)
        return f.map(
            f"{nest}, {nest}, m d, m d -> {nest}",
            [x, turned, f.scale(m, size), f.tensor("bf16", m, size)],
            lambda own, other, cos, sin: (own * cos + other * sin.to("f32")).to("bf16"),
        )

    return Function("main", build)


def fuses(backend, function, rows=(None,), **options):
    compiled, rng = backend.compile(str(function), **options), np.random.default_rng(0)
    for m in rows:
        compiled.check("main", function.inputs({"M": m}, True, rng), exact=True)
    (matmul,) = compiled.program.signature().matmuls
    return "fp8.join_halves" in matmul["fused"]


@GPUS_ONLY
@pytest.mark.parametrize(
    "form",
    [
        pytest.param((3, 128), id="decoding", marks=by_default_on("sm_90a")),
        pytest.param((150, 64, True), id="heads_first", marks=by_default_on("gfx942")),
        pytest.param((70, 32), id="small_heads", marks=by_default_on()),
    ],
)
def test_the_rotation_is_fused(backend, form):
    """Off Hopper, the cost model may prefer tiles for a few rows that hold no whole head."""
    assert fuses(backend, rotated(*form)) or (form[0] < 16 and backend.target != "sm_90a")


@GPUS_ONLY
@pytest.mark.extended
def test_dynamic_rows(backend):
    assert fuses(backend, rotated("M", 64), rows=(1, 20, 300))


@pytest.mark.usually("sm_89")
def test_parts_that_are_not_halves_are_left_to_iree(backend):
    assert not fuses(backend, rotated(5, 64, cut=16))


@pytest.mark.targets("sm_90a")
@pytest.mark.extended
@pytest.mark.parametrize(
    "config",
    [
        "tile_m=64,tile_n=128,loader=tma,writer=tma",
        "tile_m=128,tile_n=16,swap=true,split_k=2",
        "tile_m=256,tile_n=128,groups_m=2,loader=tma,writer=tma",
    ],
)
def test_either_axis_of_a_tile_may_hold_the_heads(backend, config):
    assert fuses(backend, rotated(100, 128), config=f"{config},tile_k=128,stages=2")
