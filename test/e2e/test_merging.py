"""A quantiser in its matmul's epilogue, and two matmuls of one input in one kernel."""

from harness import Suite, cases_of
from programs import E4M3, E5M2, product
from quantisers import amax, by_blocks, by_rows, by_tensor, code

kernels, front_end = Suite(), Suite(front_end=True)
large = Suite(hardware_only=True)

MERGED, APART = ({"merges": True, "quantisers": count} for count in (0, 1))


def linear(f, x, n, result="bf16"):
    """With row and column scales, and a bias."""
    m, k = x.shape
    inputs = [f.matmul(x, f.tensor(E5M2, n, k)), f.scale(m), f.scale(n), f.tensor("f32", n)]
    return f.map("m n, m, n, n -> m n", inputs, lambda *e: (product(*e[:3]) + e[3]).to(result))


@kernels.case(**MERGED)
def partial_blocks(f):
    return by_blocks(f, linear(f, f.tensor(E4M3, 130, 64), 336), 128)


@kernels.case(**MERGED)
def given_scale_and_amax(f):
    y = linear(f, f.tensor(E4M3, 70, 64), 200, "f32")
    return f.map("m n,  -> m n", [y, f.scale()], code()), amax(f, "m n ->", y)


@front_end.case(**MERGED)
def short_blocks_and_the_wide_result(f):
    y = linear(f, f.tensor(E4M3, 5, 64), 90)
    return *by_blocks(f, y, 32), y


@front_end.case(**MERGED)
def short_rows(f):
    return by_rows(f, linear(f, f.tensor(E4M3, 40, 64), 52))


@front_end.case(**APART)
def long_rows(f):
    return by_rows(f, linear(f, f.tensor(E4M3, 8, 64), 400))


@front_end.case(**APART)
def whole_tensor(f):
    """The epilogue takes the maximum, and only the cast is left."""
    return by_tensor(f, linear(f, f.tensor(E4M3, 260, 32), 256))


@front_end.case(**MERGED, raised=2, block_scales=("m,k/128", "n/128,k/128"))
def into_the_next_layer(f):
    codes, scales = by_blocks(f, linear(f, f.tensor(E4M3, 20, 64), 256), 128)
    inputs = [codes, f.tensor(E4M3, 136, 256), scales, f.scale(2, 2)]
    return f.sum("m k, n k, m k/128, n/128 k/128 -> m n", inputs)


@large.case(**MERGED, sizes=tuple({"M": m} for m in (0, 1, 16, 100, 700, 3000)))
def dynamic_rows(f):
    y = linear(f, f.tensor(E4M3, "M", 512), 1008)
    return *by_blocks(f, y, 128), amax(f, "m n ->", y)


@cases_of(kernels, front_end, large)
def test_merged(case, backend):
    case.run(backend)
