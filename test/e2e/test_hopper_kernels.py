"""Each part of the Hopper kernel, pinned, on a grid so small that workgroups take several tiles."""

import numpy as np
import pytest
from programs import E4M3, E5M2, Function, product
from quantisers import amax, by_blocks

pytestmark = pytest.mark.targets("sm_90a")

TMA = "loader=tma,writer=tma"


def pin(tile_m, tile_n, tile_k, stages, *more):
    groups = 1 if "schedule=pingpong" in more else min(2, tile_m // 64)
    tile = f"tile_m={tile_m},tile_n={tile_n},tile_k={tile_k}"
    return ",".join([tile, f"stages={stages}", f"groups_m={groups}", *more])


def linear(m, n, k, result="bf16"):
    """Row and column scales, and a scalar one."""

    def build(f):
        sums = f.matmul(f.tensor(E4M3, m, k), f.tensor(E5M2, n, k))
        inputs = [sums, f.scale(m), f.scale(n), f.scale()]
        return f.map("m n, m, n, -> m n", inputs, lambda *x: product(*x).to(result))

    return build


def blocks(m, n, k, columns, depth, rows_last=False):
    def build(f):
        count = -(-k // depth)
        lhs_scale = f.scale(count, m) if rows_last else f.scale(m, count)
        inputs = [f.tensor(E4M3, m, k), f.tensor(E4M3, n, k), lhs_scale]
        order = f"k/{depth} m" if rows_last else f"m k/{depth}"
        nest = f"m k, n k, {order}, n/{columns} k/{depth} -> m n"
        return f.sum(nest, [*inputs, f.scale(-(-n // columns), count)])

    return build


def quantised(m, n, k):
    def build(f):
        y = linear(m, n, k)(f)
        return *by_blocks(f, y, 32), amax(f, "m n ->", y)

    return build


def paired(m, n, k, columns, quantise=False):
    def build(f):
        x, x_scale = f.tensor(E4M3, m, k), f.scale(m, -(-k // 128))
        nest = f"m k, n k, m k/128, n/{columns} k/128 -> m n"
        first, second = (
            f.sum(nest, [x, f.tensor(E4M3, n, k), x_scale, f.scale(-(-n // columns), -(-k // 128))])
            for _ in "12"
        )
        inputs = [first, second, f.tensor("f32", n)]
        y = f.map("m n, m n, n -> m n", inputs, lambda a, b, c: (a - b * 2.0 + c).to("bf16"))
        return by_blocks(f, y, 128) if quantise else y

    return build


PINGPONG, STREAM_K, DYNAMIC = "schedule=pingpong", "scheduler=streamk", "scheduler=dynamic"
CASES = {
    "cooperative": ("precise", pin(256, 128, 128, 3, TMA), linear(300, 264, 528)),
    "overlapping_stores": ("fast", pin(128, 176, 128, 4, TMA), linear(140, 360, 400)),
    "pingpong": ("fast", pin(128, 48, 128, 3, TMA, PINGPONG), linear(260, 136, 400, "f32")),
    "pingpong_multicast": (
        "precise",
        pin(64, 64, 256, 2, TMA, PINGPONG, "cluster_m=2"),
        linear(200, 136, 656),
    ),
    "multicast_lhs": (
        "precise",
        pin(128, 32, 128, 2, TMA, "cluster_n=2"),
        blocks(130, 136, 656, 128, 128),
    ),
    "dynamic_scheduler": (
        "precise",
        pin(64, 40, 128, 3, TMA, DYNAMIC),
        blocks(200, 120, 400, 1, 128),
    ),
    "dynamic_one_stage": ("precise", pin(64, 16, 128, 2, TMA, DYNAMIC), linear(200, 32, 128)),
    "dynamic_pingpong": ("fast", pin(64, 32, 128, 2, TMA, DYNAMIC, PINGPONG), linear(200, 96, 272)),
    "stream_k": ("fast", pin(128, 32, 256, 2, TMA, STREAM_K), linear(130, 64, 1680)),
    "stream_k_one_tile": ("precise", pin(64, 32, 128, 2, STREAM_K), blocks(60, 30, 1040, 16, 64)),
    "split_k": (
        "precise",
        pin(64, 16, 256, 2, "split_k=3", "swap=true"),
        blocks(5, 130, 1168, 128, 256),
    ),
    "split_k_tma": ("fast", pin(128, 32, 128, 3, TMA, "split_k=2"), linear(130, 64, 656)),
    "decode": ("precise", pin(64, 8, 512, 2, "swap=true"), linear(3, 270, 1552)),
    "short_blocks": ("precise", pin(128, 192, 128, 3, TMA), blocks(130, 400, 416, 128, 32, True)),
    "quantised": ("fast", pin(128, 64, 128, 3, TMA, PINGPONG), quantised(150, 144, 144)),
    "paired_multicast": (
        "precise",
        pin(64, 96, 128, 2, TMA, "cluster_m=2"),
        paired(130, 136, 400, 1),
    ),
    "paired_in_strips": ("precise", pin(128, 256, 128, 3, TMA), paired(70, 208, 272, 32, True)),
    "paired_split_k": ("precise", pin(64, 32, 128, 2, "split_k=2"), paired(5, 40, 400, 16)),
    "three_groups": (
        "precise",
        pin(192, 24, 128, 2, "loader=tma", "groups_m=3"),
        linear(400, 50, 272),
    ),
}


@pytest.mark.parametrize(("accumulate", "config", "build"), CASES.values(), ids=CASES)
def test_pinned(accumulate, config, build, backend):
    function, rng = Function("main", build), np.random.default_rng(0)
    compiled = backend.compile(str(function), accumulate=accumulate, config=config, processors=3)
    assert len(compiled.program.signature().matmuls) == 1
    compiled.check("main", function.inputs({}, True, rng), exact=True)
    # A later launch finds the slots of the tensor maps unlocked.
    inputs = function.inputs({}, False, rng)
    results, _ = compiled.check("main", inputs)
    again = compiled.run("main", inputs, [each.shape for each in results])
    assert [each.tobytes() for each in again] == [each.tobytes() for each in results]


@pytest.mark.parametrize("scheduler", [STREAM_K, DYNAMIC])
def test_schedulers_with_a_workspace_take_any_sizes(scheduler, backend):
    def build(f):
        return f.matmul(f.tensor(E4M3, "M", "K"), f.tensor(E4M3, 24, "K"))

    function, rng = Function("main", build), np.random.default_rng(0)
    compiled = backend.compile(
        str(function), config=pin(64, 24, 128, 2, TMA, scheduler), processors=3
    )
    for m, k in [(0, 128), (5, 16), (5, 256), (70, 656), (192, 384), (300, 528), (250, 1024)]:
        compiled.check("main", function.inputs({"M": m, "K": k}, True, rng), exact=True)


@pytest.mark.hardware
@pytest.mark.parametrize("scales", ["fast", "precise", "blocks"])
def test_a_row_does_not_depend_on_the_batch(scales, backend):
    def build(f):
        if scales != "blocks":
            return linear("M", 384, 8192, "f32")(f)
        inputs = [f.tensor(E4M3, "M", 8192), f.tensor(E4M3, 384, 8192), f.scale("M", 64)]
        return f.sum("m k, n k, m k/128, n/128 k/128 -> m n", [*inputs, f.scale(3, 64)])

    function, rows = Function("main", build), 9000
    accumulate = "fast" if scales == "fast" else "precise"
    program = backend.compile(str(function), accumulate=accumulate, batch_invariant=True).program
    assert len(program.signature().matmuls[0]["kernels"]) > 1
    inputs = function.inputs({"M": rows}, False, np.random.default_rng(0))
    whole = program(*inputs)
    for m in (1, 12, 40, 100, 300, 1000, 3000):
        some = [each[:m] if each.shape[:1] == (rows,) else each for each in inputs]
        assert program(*some).tobytes() == whole[:m].tobytes()
