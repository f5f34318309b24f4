"""Attention on FP8 operands, against float64.

Each score is a whole multiple of log 2, so that FP8 holds its probability exactly.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest
from harness import by_default_on, poisoned
from programs import E4M3, E4M3_FNUZ, E5M2, Function, module_text

import fp8_iree
from fp8_iree.runtime.dtypes import NUMPY_TYPES


@dataclass(frozen=True)
class Case:
    """Two heads of keys serve `sharers` heads of queries each. Tokens come before heads."""

    m: int | str
    n: int | str
    d: int = 64
    e: int = 64
    sharers: int = 1
    batch: int | str = 1
    format: str = E4M3
    #: How many keys a query sees before its own, and after it.
    window: tuple = (None, None)
    #: The keys that share a scale, if there is more than one for each head.
    block: int | None = None
    has_lengths: bool = False
    has_bias: bool = False
    runs: tuple = field(default=({},))

    def build(self, f):
        b, m, n = self.batch, self.m, self.n
        blocks = 1 if not self.block else "S" if isinstance(n, str) else -(-n // self.block)
        by_block = f"n/{self.block or 2**30}"

        def scaled(nest, scale, *shape):
            codes, scales = f.tensor(self.format, *shape), f.scale(*scale[1:])
            return f.map(
                f"{nest}, {scale[0]} -> {nest}", [codes, scales], lambda x, s: x.to("f32") * s
            )

        queries = scaled("b m h q d", ("m h", m, 2), b, m, 2, self.sharers, self.d)
        of_keys = (f"h {by_block}", 2, blocks) if self.block else ("h", 2)
        keys, values = (scaled(f"b n h {x}", of_keys, b, n, 2, getattr(self, x)) for x in "de")
        products = f.sum("b m h q d, b n h d -> b h q m n", [queries, keys])
        inputs = {"b h q m n": products}
        inputs |= {"b": f.tensor("i32", b)} if self.has_lengths else {}
        inputs |= {"h m n": f.tensor("f32", 2, m, n)} if self.has_bias else {}

        def score(product, *rest):
            value = (product + rest[-1] if self.has_bias else product) * math.log(2)
            query, key = (f.index(loop).cast("arith.index_cast", "i32") for loop in (3, 4))
            tests = [key.compare("slt", rest[0])] if self.has_lengths else []
            for limit, ends in zip(self.window, ((query, key), (key, query)), strict=True):
                if limit is not None:
                    tests.append(ends[0].apply("arith.subi", ends[1]).compare("sle", limit))
            for test in tests:
                value = test.select(value, -3e38)
            return value

        scores = f.map(f"{', '.join(inputs)} -> b h q m n", list(inputs.values()), score)
        start = f.fill(-3e38, "f32", scores.shape[:-1])
        peaks = f.reduce(
            "b h q m n -> b h q m", [scores], lambda x, y: x.apply("arith.maximumf", y), start
        )
        with_row = "b h q m n, b h q m -> b h q m n"
        powers = f.map(with_row, [scores, peaks], lambda x, peak: (x - peak).apply("math.exp"))
        weights = f.map(
            with_row, [powers, f.sum("b h q m n -> b h q m", [powers])], lambda x, t: x / t
        )
        return f.sum("b h q m n, b n h e -> b m h q e", [weights, values])

    def inputs(self, rng, sizes):
        b, m, n = (sizes.get(size, size) for size in (self.batch, self.m, self.n))
        blocks = (-(-n // self.block),) if self.block else ()

        def codes(shape, density, most=1):
            values = rng.integers(-most, most + 1, shape) * (rng.random(shape) < density)
            return values.astype(np.float32).astype(NUMPY_TYPES[self.format])

        def scales(choices, *shape):
            return rng.choice(np.float32(choices), shape)

        arguments = [
            *(codes((b, m, 2, self.sharers, self.d), 4 / self.d), scales([1, -1, 2, 0], m, 2)),
            *(codes((b, n, 2, self.d), 1), scales([1, -1], 2, *blocks)),
            *(codes((b, n, 2, self.e), 1, 4), scales([0.5, -1, 2], 2, *blocks)),
        ]
        arguments += [np.int32([n, n // 3, 0][:b])] * self.has_lengths
        return arguments + [np.float32(rng.integers(-2, 2, (2, m, n)))] * self.has_bias

    def expected(self, queries, q_scale, keys, k_scale, values, v_scale, *rest):
        def scaled(x, scale):
            by_key = scale.repeat(self.block, 1).T[: x.shape[1]] if self.block else scale
            return x.astype(np.float64) * by_key[..., None]

        queries = queries.astype(np.float64) * q_scale[..., None, None]
        scores = np.einsum("bmhqd,bnhd->bhqmn", queries, scaled(keys, k_scale), optimize=True)
        powers = 2 ** (scores + (rest[-1][:, None] if self.has_bias else 0))
        query, key = np.indices(scores.shape[-2:])
        before, after = (math.inf if limit is None else limit for limit in self.window)
        powers *= (query - key <= before) & (key - query <= after)
        powers *= key < rest[0].reshape(-1, 1, 1, 1, 1) if self.has_lengths else 1
        weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)
        return np.einsum("bhqmn,bnhe->bmhqe", weights, scaled(values, v_scale), optimize=True)


ANY_SIZES = ({"B": 2, "M": 1, "N": 70}, {"B": 1, "M": 140, "N": 140}, {"B": 1, "M": 70, "N": 0})
CASES = {
    "causal": (Case(150, 300, 128, 128, 2, window=(None, 0)), "cpu", "sm_90a", "gfx942", "sm_89"),
    "decoding": (Case(1, 1100, sharers=3, batch=3, has_lengths=True), "sm_90a", "gfx950"),
    "window": (Case(300, 200, window=(70, 5), block=64), "gfx1201"),
    "scales_by_key": (Case(70, 100, block=1, has_bias=True), "sm_90a", "sm_120a"),
    "scales_by_block": (Case(70, 400, 128, 64, block=128, format=E5M2), "sm_80"),
    "wide": (Case(70, 140, 256, 256),),
    "padded": (Case(70, 65, 80, 24, window=(None, 0)),),
    "dynamic": (Case("M", "N", batch="B", sharers=2, window=(None, 0), runs=ANY_SIZES),),
}


def check(backend, name, case):
    program = backend.compile(module_text([Function(name, case.build)])).program
    (record,) = program.signature().attentions
    assert "left_to_iree" not in record and not program.signature().matmuls
    assert ("end" in record["bounds"]) == (case.has_lengths or case.window[1] is not None)
    assert ("first" in record["bounds"]) == (case.window[0] is not None)
    rng = np.random.default_rng(0)
    for sizes in case.runs:
        inputs = case.inputs(rng, sizes)
        expected = case.expected(*inputs)
        result = program(*inputs, out=poisoned(expected.shape, np.dtype(np.float32)))
        np.testing.assert_allclose(result, expected, atol=0.01)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=by_default_on(*row[1:])) for name, row in CASES.items()]
)
def test_attention(backend, name):
    check(backend, name, CASES[name][0])


@pytest.mark.targets("gfx942")
@pytest.mark.extended
def test_the_chips_own_format(backend):
    check(backend, "fnuz", Case(70, 100, format=E4M3_FNUZ))


def test_heads_that_shared_memory_cannot_hold_are_left_to_iree():
    source = module_text([Function("wide", Case(70, 100, 256, 256, format=E5M2).build)])
    assert "do not fit in gfx942's shared memory" in fp8_iree.explain(source, "gfx942")


@pytest.mark.hardware
@pytest.mark.parametrize("size", [64, 128, 256])
def test_more_tiles_than_processors(backend, size):
    check(backend, "many", Case(1100, 1100, size, size, 3, batch=4, window=(None, 0)))


@pytest.mark.hardware
@pytest.mark.parametrize("queries", [1, 130])
def test_the_error_does_not_grow_with_the_keys(backend, queries):
    """The values are all positive, so sums that lost their low bits would fall short."""
    case, rng = Case(queries, "N"), np.random.default_rng(0)
    program = backend.compile(module_text([Function("long", case.build)])).program
    for keys in (512, 131072):
        inputs = case.inputs(rng, {"N": keys})
        inputs[4] = np.abs(inputs[4])
        np.testing.assert_allclose(program(*inputs), case.expected(*inputs), rtol=4e-3)
