"""Scales that are constant along K, and elementwise ops on the result: all in the one kernel."""

import math

from harness import Suite, cases_of
from programs import E4M3, E4M3_FNUZ, E5M2, product

M, N, K = 72, 80, 64


def sums(f, n=N, **how):
    return f.matmul(f.tensor(E4M3, M, K), f.tensor(E4M3, n, K), **how)


scales = Suite(simulated_on="sm_89")


@scales.case(fused=["arith.mulf"])
def tensor_scales_after(f):
    return f.map("m n, , -> m n", [sums(f), f.scale(), f.scale()], product)


@scales.case(fused=["arith.mulf"])
def row_scales_after_with_unit_dimensions(f):
    return f.map("m n, m 0, 0 n -> m n", [sums(f), f.scale(M, 1), f.scale(1, N)], product)


@scales.case(fused=["arith.mulf"])
def row_scales_before(f):
    a = f.map("m k, m -> m k", [f.tensor(E4M3, M, K), f.scale(M)], product)
    b = f.map("n k, n 0 -> n k", [f.tensor(E4M3, N, K), f.scale(N, 1)], product)
    return f.matmul(a, b)


@scales.case(fused=["arith.mulf"])
def dequantised_to_bf16(f):
    def dequantise(x, scale):
        return x.to("bf16") * scale

    a = f.map("m k, -> m k", [f.tensor(E4M3, M, K), f.scale(element="bf16")], dequantise)
    b = f.map("n k, n -> n k", [f.tensor(E4M3, N, K), f.scale(N, element="bf16")], dequantise)
    return f.matmul(a, b)


@scales.case(fused=["arith.mulf", "arith.divf"])
def scales_inside_the_sum(f):
    inputs = [f.tensor(E4M3, M, K), f.tensor(E4M3, N, K), f.scale(M), f.scale(N)]
    return f.sum("m k, n k, m, n -> m n", inputs, lambda a, b, s, t: -product(a, s, b) / t)


@scales.case(fused=["arith.mulf", "arith.addf"])
def scales_before_leave_the_accumulator_alone(f):
    a = f.map("m k, m -> m k", [f.tensor(E4M3, M, K), f.scale(M)], product)
    return f.matmul(a, f.tensor(E4M3, N, K).to("f32"), out=f.tensor("f32", M, N))


activations = Suite(simulated_on="sm_90a gfx950")


@activations.case(fused=["arith.addf", "arith.maximumf", "arith.truncf"])
def bias_relu_f16(f):
    biased = f.map("m n, n -> m n", [sums(f), f.tensor("f32", N)], lambda x, b: x + b)
    return f.each(biased, lambda x: x.apply("arith.maximumf", 0)).to("f16")


@activations.case(fused=["math.tanh"])
def tanh_gelu(f):
    def gelu(x):
        x = x * 0.125
        inner = (x + x * x * x * 0.044715) * 0.7978845608
        return x * 0.5 * (inner.apply("math.tanh") + 1)

    return f.each(sums(f), gelu)


@activations.case(fused=["math.exp", "arith.divf"])
def silu_with_a_residual(f):
    def silu(x, residual):
        x = x * 0.25
        return (x / ((-x).apply("math.exp") + 1) + residual.to("f32")).to("bf16")

    return f.map("m n, m n -> m n", [sums(f), f.tensor("bf16", M, N)], silu)


@activations.case(fused=["arith.addf"])
def a_residual_that_ends_within_a_tile(f):
    def add(x, residual):
        return (x + residual.to("f32")).to("bf16")

    return f.map("m n, m n -> m n", [sums(f, 136), f.tensor("bf16", M, 136)], add)


@activations.case(fused=["arith.mulf", "arith.addf"])
def beta_times_c(f):
    beta = f.argument("f32", role="scale")
    return sums(f, out=f.each(f.tensor("f32", M, N), lambda c: c * beta))


@activations.case(fused=["arith.select"])
def causal_mask(f):
    return f.each(sums(f), lambda x: f.index(1).compare("ule", f.index(0)).select(x, -1e4))


@activations.case(fused=["arith.select", "arith.extf"])
def mask_and_transposed_fp8_input(f):
    inputs = [sums(f), f.tensor("i1", M, N), f.tensor(E5M2, N, M)]
    return f.map("m n, m n, n m -> m n", inputs, lambda x, keep, y: keep.select(x, y.to("f32")))


@activations.case(fused=["arith.select", "arith.sitofp"])
def scalar_arguments(f):
    half, brain = f.argument("f16", role="scale"), f.argument("bf16")
    count, enabled = f.argument("i32", role=-3), f.argument("i1", role=1)

    def body(x):
        return enabled.select(x * half.to("f32") + brain.to("f32"), x) + count.cast(
            "arith.sitofp", "f32"
        )

    return f.each(sums(f), body)


@activations.case(fused=["arith.minimumf", "math.log", "arith.cmpf"])
def functions_that_iree_lacks(f):
    low, high = (f.constant(each, "f32").name for each in (1, 50))

    def body(x, mask):
        clamped = f.emit(f"math.clampf {x.name} to [{low}, {high}] : f32", "f32")
        is_infinite = f.emit(f"math.isinf {mask.name} : f32", "i1")
        return is_infinite.select(x, clamped.apply("math.log10"))

    masks = f.argument("f32", (N,), role=[math.inf, 0, -math.inf, 1] * (N // 4))
    return f.map("m n, n -> m n", [sums(f), masks], body)


results = Suite(simulated_on="sm_90a sm_89 gfx942")

for element, largest in [(E4M3, 448), (E5M2, 57344), (E4M3_FNUZ, 240)]:

    @results.case(f"quantised_to_{element}", fused=["arith.truncf"])
    def quantised(f, element=element, largest=largest):
        def quantise(x, scale):
            return (x * scale * 16).clamp(-largest, largest).to(element)

        return f.map("m n, -> m n", [sums(f), f.scale()], quantise)


@results.case(fused=["arith.fptosi"])
def rounded_to_i8(f):
    def body(x):
        return x.apply("math.roundeven").clamp(-128, 127).cast("arith.fptosi", "i8")

    return f.each(sums(f), body)


@results.case(fused=["arith.truncf"])
def through_fp8_and_back(f):
    return sums(f).to(E4M3).to("f32")


@results.case()
def several_results(f):
    x = sums(f)
    positive = f.each(x, lambda x: x.compare("ogt", 0))
    return x, f.map("m n -> n m", [x], lambda x: (x * 2).to("bf16")), positive


@results.case()
def odd_width_of_bf16(f):
    return f.map("m n, n -> m n", [sums(f, n=37), f.scale(37)], lambda x, s: (x * s).to("bf16"))


graphs = Suite(simulated_on="gfx950")


@graphs.case(raised=2, fused=["math.exp"])
def gated_pair(f):
    x = f.tensor(E4M3, M, K)
    gate, up = f.matmul(x, f.tensor(E4M3, N, K)), f.matmul(x, f.tensor(E4M3, N, K))

    def swiglu(gate, up):
        return gate / ((gate * -0.25).apply("math.exp") + 1) * up

    return f.map("m n, m n -> m n", [gate, up], swiglu)


@graphs.case(raised=2, fused=["arith.addf"])
def one_accumulates_into_another(f):
    return sums(f, out=sums(f))


@graphs.case(complete=False, fused=["arith.mulf"])
def divided_by_its_row_maximum(f):
    x = f.each(sums(f), lambda x: x * 0.5)
    peak = f.reduce(
        "m n -> m", [x], lambda x, top: top.apply("arith.maximumf", x.apply("math.absf"))
    )
    return f.map("m n, m -> m n", [x, peak], lambda x, top: x / top)


@graphs.case(complete=False)
def added_to_its_own_transpose(f):
    x = sums(f, n=M)
    return f.map("m n, n m -> m n", [x, x], lambda x, y: x + y)


@graphs.case(complete=False)
def more_tensors_than_a_kernel_takes(f):
    x = sums(f)
    return tuple(f.map("m n, n -> m n", [x, f.scale(x.shape[1])], product) for _ in range(8))


@cases_of(scales, activations, results, graphs)
def test_epilogues(case, backend):
    case.run(backend)
