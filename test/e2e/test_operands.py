"""Formats, layouts and spellings of the multiply itself."""

import numpy as np
from harness import Suite, cases_of
from programs import E4M3, E4M3_B11, E4M3_FNUZ, E5M2, E5M2_FNUZ, product

from fp8_iree.runtime.dtypes import NUMPY_TYPES

M, N, K = 40, 48, 160

formats = Suite()
for lhs, rhs in [
    (E4M3, E4M3),
    (E4M3, E5M2),
    (E5M2, E4M3),
    (E5M2, E5M2),
    (E4M3_FNUZ, E5M2_FNUZ),
    (E5M2_FNUZ, E4M3),
    (E4M3_B11, E4M3_FNUZ),
]:

    @formats.case(f"{lhs}_by_{rhs}")
    def pair(f, lhs=lhs, rhs=rhs):
        return f.matmul(f.tensor(lhs, M, K), f.tensor(rhs, N, K))


@formats.case()
def bitcast_bytes(f):
    return f.matmul(f.bitcast_bytes(E4M3, M, K), f.bitcast_bytes(E5M2, N, K))


layouts = Suite(simulated_on="gfx942")
for nest in ["m k, k n -> m n", "k m, n k -> m n", "k m, k n -> n m"]:

    @layouts.case("_".join(nest.replace(" ", "").replace("->", ",").split(",")))
    def layout(f, nest=nest):
        sizes = {"m": M, "n": N, "k": K}
        shapes = [map(sizes.get, each.split()) for each in nest.split("->")[0].split(",")]
        return f.matmul(f.tensor(E4M3, *shapes[0]), f.tensor(E4M3, *shapes[1]), nest)


@layouts.case()
def explicit_transpose(f):
    a, b = f.tensor(E4M3, M, K), f.tensor(E4M3, N, K)
    return f.matmul(a, f.map("n k -> k n", [b], lambda x: x), "m k, k n -> m n")


@layouts.case()
def activations_collapsed_to_rows(f):
    x, w, bias = f.tensor(E4M3, 2, 20, K), f.tensor(E4M3, N, K), f.tensor("f32", N)
    sums = f.expand(f.matmul(f.collapse(x, [2, 20], [K]), w), [2, 20], [N])
    return f.map("b s n, n -> b s n", [sums, bias], lambda x, b: (x + b).to("bf16"))


@layouts.case()
def activations_of_rank_three(f):
    return f.sum("b s k, n k -> b s n", [f.tensor(E4M3, 2, 20, K), f.tensor(E4M3, N, K)])


spellings = Suite(simulated_on="sm_90a")


@spellings.case()
def generic_with_swapped_operands(f):
    return f.sum("n k, m k -> m n", [f.tensor(E5M2, N, K), f.tensor(E4M3, M, K)])


@spellings.case()
def generic_with_fma(f):
    def update(a, b, total):
        return a.to("f32").apply("math.fma", b.to("f32"), total)

    return f.reduce("m k, n k -> m n", [f.tensor(E4M3, M, K), f.tensor(E4M3, N, K)], update)


@spellings.case()
def two_loops_of_k(f):
    return f.sum("m j k, n j k -> m n", [f.tensor(E4M3, M, 5, 32), f.tensor(E4M3, N, 5, 32)])


@spellings.case()
def widened_beforehand(f):
    return f.matmul(f.tensor(E4M3, M, K).to("f16"), f.tensor(E4M3, N, K).to("f16"))


@spellings.case(fused=["arith.truncf"])
def bf16_accumulator(f):
    return f.matmul(f.tensor(E4M3, M, K), f.tensor(E4M3, N, K), out="bf16")


@spellings.case(fused=["arith.addf"])
def into_an_argument(f):
    return f.matmul(f.tensor(E4M3, M, K), f.tensor(E4M3, N, K), out=f.tensor("f32", M, N))


@spellings.case()
def matrix_by_vector(f):
    return f.named(
        "linalg.matvec", [f.tensor(E4M3, M, K), f.tensor(E4M3, K)], f.fill(0, "f32", [M])
    )


@spellings.case()
def gram_matrix(f):
    a = f.tensor(E4M3, M, K)
    return f.matmul(a, a)


sources = Suite(simulated_on="gfx950")


def weights(element):
    return np.random.default_rng(0).integers(-3, 4, (N, 32)).astype(NUMPY_TYPES[element]).tobytes()


@sources.case()
def constant_weights(f):
    text = f'arith.constant dense<"0x{weights(E4M3).hex()}"> : tensor<{N}x32x{E4M3}>'
    return f.matmul(f.tensor(E4M3, M, 32), f.emit(text, E4M3, (N, 32)))


@sources.case()
def resource_weights_stored_n_major(f):
    f.resources["blob"] = weights(E5M2)
    w = f.emit(f"arith.constant dense_resource<blob> : tensor<32x{N}x{E5M2}>", E5M2, (32, N))
    return f.matmul(f.tensor(E4M3, M, 32), w, "m k, k n -> m n")


@sources.case()
def global_weights(f):
    type = f"tensor<{N}x32x{E4M3}>"
    f.preamble = f'util.global private @weights = dense<"0x{weights(E4M3).hex()}"> : {type}\n'
    w = f.emit(f"util.global.load @weights : {type}", E4M3, (N, 32))
    return f.matmul(f.tensor(E4M3, M, 32), w)


@sources.case()
def sliced_rows_and_columns(f):
    a, b = f.tensor(E4M3, M + 3, K), f.tensor(E4M3, N, K + 7)
    return f.matmul(f.slice(a, [3, 0], [M, K]), f.slice(b, [0, 5], [N, K]))


@sources.case(fused=["arith.mulf"])
def slices_at_unaligned_offsets(f):
    flat, b, scales = f.tensor(E4M3, M * K + 3), f.tensor(E4M3, N, K), f.scale(N + 1)
    sums = f.matmul(f.expand(f.slice(flat, [3], [M * K]), [M, K]), b)
    return f.map("m n, n -> m n", [sums, f.slice(scales, [1], [N])], product)


@sources.case(complete=False)
def intermediates_at_unaligned_offsets(f):
    """IREE would hand the kernel both of these in place."""
    flat = f.tensor("f32", M * K + 3).to(E4M3)
    sums = f.matmul(f.expand(f.slice(flat, [3], [M * K]), [M, K]), f.tensor(E4M3, N, K))
    head, tail = f.tensor("f32", 3), f.collapse(sums, [M, N])
    text = f"({head.type}, {tail.type}) -> tensor<{M * N + 3}xf32>"
    return flat, f.emit(
        f"tensor.concat dim(0) {head.name}, {tail.name} : {text}", "f32", [M * N + 3]
    )


@sources.case()
def quantised_in_the_program(f):
    x = f.each(f.tensor("f32", M, K), lambda x: (x * 2).clamp(-448, 448).to(E4M3))
    return f.matmul(x, f.tensor(E4M3, N, K))


@cases_of(formats, layouts, spellings, sources)
def test_operands(case, backend):
    case.run(backend)
