"""Batches of matmuls, in each spelling and through each loader and writer."""

import numpy as np
import pytest
from harness import Suite, cases_of
from programs import E4M3, E5M2, Function, product

B, M, N, K = 3, 20, 24, 160

suite = Suite()


@suite.case(fused=["arith.addf"])
def named_with_rows_that_start_at_any_byte(f):
    inputs = [f.tensor(E4M3, B, 5, 33), f.tensor(E5M2, B, 33, 7)]
    return f.named("linalg.batch_matmul", inputs, f.tensor("f32", B, 5, 7))


@suite.case(block_scales=["g,m,k/128", "n/16,k/128"], fused=["arith.mulf", "arith.uitofp"])
def two_batch_dimensions_and_shared_scales(f):
    a, b = f.tensor(E4M3, 2, 2, M, K), f.tensor(E4M3, 2, 2, N, K)
    nest = "b h m k, b h n k, b h m k/128, n/16 k/128, b, h -> b h m n"
    sums = f.sum(nest, [a, b, f.scale(2, 2, M, 2), f.scale(2, 2), f.scale(2), f.scale(2)])
    flat = f.collapse(sums, [2, 2], [M], [N])

    def finish(x, bias):
        number = f.index(0).cast("arith.index_cast", "i32").cast("arith.uitofp", "f32")
        return (x + bias + number).to("bf16")

    return f.map("g m n, g n -> g n m", [flat, f.tensor("f32", 4, N)], finish)


@suite.case()
def a_shared_left_operand(f):
    return f.sum("m k, b n k -> b m n", [f.tensor(E4M3, M, K), f.tensor(E4M3, B, N, K)])


@suite.case(raised=0, left="batch dimensions of its result")
def a_batch_in_the_middle(f):
    return f.sum("b m k, b n k -> m b n", [f.tensor(E4M3, B, 4, 16), f.tensor(E4M3, B, 8, 16)])


more = Suite()


@more.case(sizes=[{"B": 0}, {"B": 1}, {"B": 4}], fused=["arith.mulf"])
def a_dynamic_batch(f):
    a, b = f.tensor(E4M3, "B", 1, K), f.tensor(E4M3, "B", N, K)
    return f.sum("b m k, b n k, b n -> b m n", [a, b, f.scale("B", N)])


@more.case(zero_points=["si8[g]", "si8[g,n]"])
def integers_with_zero_points(f):
    def term(a, b, x, y, total):
        a, b, x, y = (each.cast("arith.extsi", "i32") for each in (a, b, x, y))
        left, right = a.apply("arith.subi", x), b.apply("arith.subi", y)
        return total.apply("arith.addi", left.apply("arith.muli", right))

    inputs = [f.bits(B, M, 32), f.bits(B, N, 32), f.bits(B), f.bits(B, N)]
    return f.reduce("b m k, b n k, b, b n -> b m n", inputs, term, "i32")


@more.case(raised=2, merges=True)
def a_gated_pair(f):
    x = f.tensor(E4M3, B, M, K)
    both = [f.sum("b m k, b n k -> b m n", [x, f.tensor(E4M3, B, N, K)]) for _ in "12"]
    return f.map("b m n, b m n -> b m n", both, lambda gate, up: (gate * up).to("bf16"))


large = Suite(hardware_only=True)


@large.case(sizes=[{"B": 5, "M": 1}, {"B": 40, "M": 300}])
def many_tiles(f):
    inputs = [f.tensor(E4M3, "B", "M", 512), f.tensor(E4M3, "B", 328, 512), f.scale("B", "M")]
    return f.each(f.sum("b m k, b n k, b m -> b m n", inputs), lambda x: x.to("bf16"))


@pytest.mark.usually("cpu", "sm_89")
@cases_of(suite, large)
def test_batches(case, backend):
    case.run(backend)


@pytest.mark.extended
@cases_of(more)
def test_batches_with_other_features(case, backend):
    case.run(backend)


@pytest.mark.targets("cpu")
def test_shared_weights_fold_the_batch_into_m(backend):
    def build(f):
        inputs = [f.tensor(E4M3, B, M, K), f.tensor(E4M3, N, K), f.scale(B)]
        return f.sum("b m k, n k, b -> b m n", inputs)

    (matmul,) = backend.compile(str(Function("main", build))).program.signature().matmuls
    assert (matmul["shape"], matmul.get("batch")) == (f"{B * M}x{N}x{K}", None)


TMA = "tile_k=128,stages=2,loader=tma,writer=tma"
#: A batch of three, in which no size is whole tiles.
PINNED = {
    "short_matrices": (f"tile_m=64,tile_n=32,{TMA},scheduler=streamk", 21, 40, "m n"),
    "tiles_that_move_back": (f"tile_m=64,tile_n=32,{TMA},cluster_n=2", 72, 88, "m n"),
    "column_major": (f"tile_m=64,tile_n=32,{TMA},scheduler=dynamic", 24, 21, "n m"),
}


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize(("config", "m", "n", "layout"), PINNED.values(), ids=PINNED)
def test_tma_keeps_to_each_matrix(config, m, n, layout, backend):
    def build(f):
        inputs = [f.tensor(E4M3, B, m, 400), f.tensor(E4M3, B, n, 400), f.scale(B, m), f.scale(B)]
        sums = f.sum("b m k, b n k, b m, b -> b m n", inputs, product)
        return f.map(f"b m n -> b {layout}", [sums], lambda x: x.to("bf16"))

    function = Function("main", build)
    compiled = backend.compile(str(function), config=config, processors=4)
    compiled.check("main", function.inputs({}, True, np.random.default_rng(0)), exact=True)
