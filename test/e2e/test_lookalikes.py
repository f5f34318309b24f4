"""Programs that only resemble a scaled matmul: they are left to IREE, and stay right."""

from harness import Suite, cases_of
from programs import E4M3, product

M, N, K = 8, 16, 64

suite = Suite(front_end=True)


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


@cases_of(suite)
def test_lookalikes(case, backend):
    case.run(backend)
