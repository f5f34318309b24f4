"""Programs that only resemble a scaled matmul: whatever becomes of them, they stay right."""

import numpy as np
import pytest
from harness import Suite, cases_of
from programs import E4M3, E5M2, Function, module_text, product

M, N, K = 8, 16, 64

suite = Suite(simulated_on="gfx942")


def operands(f):
    return [f.tensor(E4M3, M, K), f.tensor(E4M3, N, K)]


@suite.case(raised=0, left="blocks of 1,")
def a_scale_for_each_k(f):
    return f.sum("m k, n k, k -> m n", [*operands(f), f.scale(K)])


@suite.case(raised=0, left="blocks of 8,")
def blocks_of_8(f):
    return f.sum("m k, n k, m k/8 -> m n", [*operands(f), f.scale(M, K // 8)])


@suite.case(raised=0, left="or by f16 or bf16")
def an_operand_of_f32(f):
    return f.sum("m k, n k -> m n", [f.tensor("f32", M, K), f.tensor(E4M3, N, K)])


@suite.case(raised=0, left="zero point varies along K in blocks of 1,")
def a_zero_point_for_each_k(f):
    inputs = [*operands(f), f.tensor("f32", K)]
    return f.sum("m k, n k, k -> m n", inputs, lambda a, b, z: (a.to("f32") - z) * b.to("f32"))


@suite.case(raised=0, left="not quantised")
def a_matmul_of_f16(f):
    return f.matmul(f.tensor("f16", M, K), f.tensor("f16", N, K))


@suite.case(raised=0, left="not a sum")
def the_largest_product(f):
    def update(a, b, top):
        return top.apply("arith.maximumf", product(a, b))

    return f.reduce("m k, n k -> m n", operands(f), update)


@suite.case(raised=0, left="not a sum")
def a_decaying_sum(f):
    return f.reduce("m k, n k -> m n", operands(f), lambda a, b, sum: sum * 0.5 + product(a, b))


@suite.case(raised=0, left="batch")
def a_dot_product_for_each_row(f):
    return f.sum("m k, m k -> m", [f.tensor(E4M3, M, K), f.tensor(E4M3, M, K)])


@suite.case(raised=0, left="not quantised")
def a_matmul_of_f32(f):
    return f.matmul(f.tensor("f32", M, K), f.tensor("f32", N, K))


def as_float(index):
    return index.cast("arith.index_cast", "i32").cast("arith.sitofp", "f32")


hard_for_iree = Suite(simulated_on="gfx950")


@hard_for_iree.case(raised=0, left="not a sum")
def an_alternating_sum(f):
    return f.reduce("m k, n k -> m n", operands(f), lambda a, b, sum: product(a, b) - sum)


@hard_for_iree.case(raised=0, left="blocks of 1,")
def terms_weighted_by_their_index(f):
    return f.sum("m k, n k -> m n", operands(f), lambda a, b: product(a, b, as_float(f.index(2))))


@hard_for_iree.case(raised=0, left="gathers")
def block_scales_that_repeat(f):
    scale = f.scale(2)

    def term(a, b):
        block = f.index(2).apply("arith.divui", 16).apply("arith.remui", 2)
        return product(a, b, f.extract(scale, block))

    return f.sum("m k, n k -> m n", operands(f), term)


@hard_for_iree.case(raised=0, left="does not multiply")
def products_that_wrap_in_a_byte(f):
    def update(a, b, sum):
        return sum.apply("arith.addi", a.apply("arith.muli", b).cast("arith.extsi", "i32"))

    return f.reduce("m k, n k -> m n", [f.bits(M, K), f.bits(N, K)], update, out="i32")


still_matmuls = Suite(simulated_on="sm_89")


@still_matmuls.case(fused=["arith.mulf", "arith.addf"])
def products_taken_away(f):
    start = f.tensor("f32", M, N)
    return f.reduce("m k, n k -> m n", operands(f), lambda a, b, c: c - product(a, b), out=start)


@still_matmuls.case(sums_exactly=False)
def an_operand_that_is_rounded_again(f):
    inputs = [*operands(f), f.scale(M)]
    return f.sum("m k, n k, m -> m n", inputs, lambda a, b, s: product(product(a, s).to(E5M2), b))


@still_matmuls.case(block_scales=["m,k/32"])
def the_dequantised_operand_is_returned_too(f):
    a, b = operands(f)
    a = f.map("m k, m k/32 -> m k", [a, f.scale(M, K // 32)], product)
    return f.matmul(a, b.to("f32")), a


@still_matmuls.case(fused=["arith.remui", "arith.divui"])
def indices_of_the_reshaped_result(f):
    sums = f.expand(f.matmul(*operands(f)), [2, M // 2], [2, N // 2])
    return f.each(sums, lambda x: x + as_float(f.index(1)) * as_float(f.index(2)))


@cases_of(suite, hard_for_iree, still_matmuls)
def test_lookalikes(case, backend):
    case.run(backend)


@pytest.mark.usually("sm_90a")
def test_extremes_keep_a_nan(backend):
    def columns(op, element, rows):
        def build(f):
            x, start = f.tensor(element, rows, 6), f.tensor(element, 6)
            return f.reduce("m n -> n", [x], lambda a, b: a.apply(f"arith.{op}f", b), out=start)

        return Function(op, build)

    functions = [columns("maximum", "f32", 512), columns("minimum", "f16", "M")]
    program = backend.compile(module_text(functions)).program
    x = np.random.default_rng(0).standard_normal((512, 6))
    x[:, 1], x[:, 2], x[300, 3], x[7, 4] = -abs(x[:, 1]), abs(x[:, 2]), np.nan, -np.inf
    start = np.array([np.nan, -9, 9, 0, 0, 0])
    for op, dtype in ((np.maximum, np.float32), (np.minimum, np.float16)):
        result = program(x.astype(dtype), start.astype(dtype), function=op.__name__)
        np.testing.assert_array_equal(result, op(op.reduce(x), start).astype(dtype))
