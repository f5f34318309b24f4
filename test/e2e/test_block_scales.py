"""Scales that vary along K, in each of the ways that programs write them."""

from harness import Suite, cases_of
from programs import E4M3, E5M2, product

INFERENCE = ("m,k/128", "n/128,k/128")
GRADIENT = ("m,k/128", "n,k/128")


def blocks(size, block):
    return -(-size // block)


def indexed(f, m, n, k, lhs="m k/128", rhs="n/128 k/128", rhs_format=E4M3):
    """One generic, which reads the scales through floordiv maps."""
    sizes = {"m": m, "n": n, "k": k}

    def scale(index):
        dimensions = [each.partition("/") for each in index.split()]
        return f.scale(*(blocks(sizes[d], int(b)) if b else sizes[d] for d, _, b in dimensions))

    inputs = [f.tensor(E4M3, m, k), f.tensor(rhs_format, n, k), scale(lhs), scale(rhs)]
    return f.sum(f"m k, n k, {lhs}, {rhs} -> m n", inputs)


spellings = Suite(simulated_on="sm_89")
M, N, K = 24, 256, 384


@spellings.case(block_scales=INFERENCE)
def one_generic_over_blocked_dimensions(f):
    a = f.expand(f.tensor(E4M3, M, K), [M], [3, 128])
    b = f.expand(f.tensor(E4M3, N, K), [2, 128], [3, 128])
    sums = f.sum("m j k, i n j k, m j, i j -> m i n", [a, b, f.scale(M, 3), f.scale(2, 3)])
    return f.collapse(sums, [M], [2, 128])


@spellings.case(block_scales=GRADIENT)
def partial_sums_then_a_scaled_sum(f):
    a = f.expand(f.tensor(E4M3, M, K), [M], [3, 128])
    b = f.expand(f.tensor(E4M3, 40, K), [40], [3, 128])
    partial = f.sum("m j k, n j k -> m n j", [a, b])
    return f.sum("m n j, m j, n j -> m n", [partial, f.scale(M, 3), f.scale(40, 3)])


@spellings.case(block_scales=INFERENCE, fused=["arith.addf", "arith.truncf"])
def dequantised_through_reshapes(f):
    a = f.expand(f.tensor(E4M3, M, K), [M], [3, 128])
    b = f.expand(f.tensor(E4M3, N, K), [2, 128], [3, 128])
    a = f.map("m j k, m j -> m j k", [a, f.scale(M, 3)], product)
    b = f.map("i n j k, i j -> i n j k", [b, f.scale(2, 3)], product)
    sums = f.matmul(f.collapse(a, [M], [3, 128]), f.collapse(b, [2, 128], [3, 128]))
    return f.map("m n, n -> m n", [sums, f.tensor("f32", N)], lambda x, b: (x + b).to("bf16"))


@spellings.case(block_scales=INFERENCE)
def scales_repeated_and_trimmed(f):
    """As `repeat_interleave` and a slice export, for a weight whose last blocks are partial."""
    a = f.map("m k, m k/128 -> m k", [f.tensor(E4M3, M, 320), f.scale(M, 3)], product)
    repeated = f.map("i j -> i n=128 j k=128", [f.scale(2, 3)], lambda s: s)
    scale = f.slice(f.collapse(repeated, [2, 128], [3, 128]), [0, 0], [136, 320])
    return f.matmul(a, f.map("n k, n k -> n k", [f.tensor(E4M3, 136, 320), scale], product))


@spellings.case(block_scales=["n/128,k/128"], fused=["arith.mulf"])
def gathered_by_index_beside_row_scales(f):
    scale = f.scale(2, 3)

    def dequantise(x):
        where = (f.index(loop).apply("arith.divui", 128) for loop in (0, 1))
        return product(x, f.extract(scale, *where))

    a = f.map("m k, m -> m k", [f.tensor(E4M3, M, K), f.scale(M)], product)
    return f.matmul(a, f.each(f.tensor(E4M3, N, K), dequantise))


shapes = Suite()


@shapes.case(block_scales=["k/128,m", "k/128,n/128"])
def scales_in_column_major_order(f):
    return indexed(f, 70, 200, 256, "k/128 m", "k/128 n/128")


@shapes.case(block_scales=["m,k/32", "n,k/32"])
def blocks_of_32(f):
    return indexed(f, 20, 24, 160, "m k/32", "n k/32", E5M2)


@shapes.case(block_scales=["m/16,k/64", "n/48,k/256"])
def different_blocks_on_each_side(f):
    return indexed(f, 40, 104, 512, "m/16 k/64", "n/48 k/256")


@shapes.case(block_scales=["m,k/96", "n,k/96"])
def blocks_of_96_with_an_odd_k(f):
    return indexed(f, 5, 24, 203, "m k/96", "n k/96")


@shapes.case(block_scales=["k/128", "n/128,k/128"])
def one_row_and_nine_blocks(f):
    return indexed(f, 1, 136, 1152)


dynamic = Suite(simulated_on="sm_90a")


@dynamic.case(block_scales=INFERENCE, sizes=[{"M": m} for m in (1, 3, 5, 130)])
def any_number_of_rows(f):
    return indexed(f, "M", 136, 256)


large = Suite(hardware_only=True)


@large.case(block_scales=INFERENCE)
def weight_of_four_and_a_half_blocks(f):
    return indexed(f, 300, 576, 2048)


@large.case(block_scales=INFERENCE)
def several_waves_of_inference(f):
    return indexed(f, 2100, 2112, 1152).to("bf16")


@large.case(block_scales=GRADIENT)
def several_waves_of_gradients(f):
    return indexed(f, 2048, 2304, 640, rhs="n k/128")


@large.case(block_scales=INFERENCE)
def decoding(f):
    return indexed(f, 16, 2112, 7168).to("bf16")


@cases_of(spellings, shapes, dynamic, large)
def test_block_scales(case, backend):
    case.run(backend)
