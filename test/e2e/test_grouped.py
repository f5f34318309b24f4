"""Groups of rows whose bounds are read on the device."""

import numpy as np
import pytest
from programs import E4M3, Function, type_text

import fp8_iree
from fp8_iree.check.reference import Accumulation

G, M, N, K = 5, 100, 40, 288

#: Uneven and empty groups; rows left over; and bounds that are out of order or out of range.
BOUNDS = {
    "offsets": [[0, 67, 68, 68, 100], [3, 3, 20, 41, 90], [50, -7, 20, 2**31 - 1, 60], [0] * G],
    "counts": [[0, 67, 1, 100, 17], [-1, 2**31 - 1, 0, -(2**31), 101]],
}


def affine(dims):
    return f"affine_map<(g, m, n, k) -> ({', '.join(dims.split()).replace('/', ' floordiv ')})>"


def grouped(kind="offsets", scales="row", a="m k", result="m n", sizes=None):
    """Scaled operands, and a bias for each group. Maps are written as in `programs`."""
    sizes = {"g": G, "m": M, "n": N, "k": K} | (sizes or {})
    own = "g " * (kind == "counts")
    lhs_scale, rhs_scale = {
        "tensor": ("", "g"),
        "row": (own + "m", "g n"),
        "block": (own + "m k/128", "g n/16 k/128"),
        "tall": (own + "m/16 k/128", "g n k/128"),
        "int4": ("", "g n k/32"),
    }[scales]

    def shape(dims):
        parts = (each.partition("/") for each in dims.split())
        return [-(-sizes[axis] // int(block)) if block else sizes[axis] for axis, _, block in parts]

    def build(f):
        is_narrow = scales == "int4"
        left, right = ("bf16", "si4") if is_narrow else (E4M3, E4M3)
        operands = [
            f.tensor(left, *shape(own + a)),
            f.bits(*shape("g n k/2")) if is_narrow else f.tensor(right, *shape("g n k")),
            f.scale(*shape(lhs_scale)),
            f.scale(*shape(rhs_scale), element="bf16" if is_narrow else "f32"),
            f.argument("i32", shape("g"), 0),
            f.tensor("f32", *shape("g n")),
        ]
        rows = affine(own + result)
        text = f""""fp8.scaled_matmul"({", ".join(each.name for each in operands)}) ({{
          ^bb0(%sum: f32, %bias: f32):
            %biased = arith.addf %sum, %bias : f32
            %narrow = arith.truncf %biased : f32 to bf16
            "fp8.yield"(%narrow) : (bf16) -> ()
          }}, {{}}) {{
            lhs = {{format = {left}, map = {affine(own + a)}, scale = {affine(lhs_scale)}}},
            rhs = {{format = {right}, map = {affine("g n k")}, scale = {affine(rhs_scale)}}},
            groups = "{kind}", input_maps = [{affine("g n")}], result_maps = [{rows}]
          }} : ({", ".join(each.type for each in operands)})
            -> {type_text(shape(own + result), "bf16")}"""
        return f.emit(text, "bf16", shape(own + result))

    return Function("main", build)


def check(function, backend, every_bounds, sizes=None, **options):
    compiled, rng = backend.compile(str(function), **options), np.random.default_rng(0)
    inputs = function.inputs(sizes or {}, True, rng)
    for bounds in every_bounds:
        inputs[4] = np.array(bounds, np.int32)
        (result,), _ = compiled.check("main", inputs, exact=True)
        if backend.target != "cpu":
            (expected,) = compiled.reference("main", inputs, Accumulation.EXACT)
            assert (np.isnan(result) == np.isnan(expected.value)).all(), "it wrote outside a group"
    inputs = function.inputs(sizes or {}, False, rng)
    inputs[4] = np.array(every_bounds[0], np.int32)
    compiled.check("main", inputs)


FORMS = [
    pytest.param({}, id="row", marks=pytest.mark.usually("gfx942")),
    pytest.param({"scales": "block"}, id="block", marks=pytest.mark.extended),
    pytest.param({"scales": "int4"}, id="int4", marks=pytest.mark.usually("sm_90a")),
    pytest.param({"kind": "counts"}, id="masked", marks=pytest.mark.usually("gfx950")),
    pytest.param(
        {"kind": "counts", "scales": "block"}, id="masked_block", marks=pytest.mark.extended
    ),
    pytest.param(
        {"scales": "tall", "a": "k m", "result": "n m"},
        id="by_columns",
        marks=pytest.mark.usually("sm_89"),
    ),
    pytest.param(
        {"scales": "tensor", "sizes": {"n": 33, "k": 50}}, id="odd", marks=pytest.mark.extended
    ),
]


@pytest.mark.parametrize("form", FORMS)
def test_forms(form, backend):
    check(grouped(**form), backend, BOUNDS[form.get("kind", "offsets")])


@pytest.mark.usually("gfx950")
@pytest.mark.parametrize("kind", BOUNDS)
def test_more_groups_than_a_wave_has_lanes(kind, backend):
    """Most groups are empty. The second bounds are out of order and out of range."""
    rng, sizes = np.random.default_rng(0), {"g": 150, "m": 70 if kind == "offsets" else 3, "k": 64}
    counts = rng.integers(1, 4, 150) * (rng.random(150) < 0.1)
    usual = counts.cumsum() if kind == "offsets" else counts
    wild = np.where(rng.random(150) < 0.05, rng.integers(-50, 90, 150), usual)
    check(grouped(kind, sizes=sizes), backend, [usual, wild])


@pytest.mark.usually("cpu")
def test_dynamic_rows_and_groups(backend):
    function = grouped(sizes={"g": "G", "m": "M"})
    check(function, backend, BOUNDS["offsets"][:2], {"G": G, "M": M})
    check(function, backend, [[0, 0]], {"G": 2, "M": 0})
    with pytest.raises(fp8_iree.Error, match="one offset at least"):
        check(function, backend, [[]], {"G": 0, "M": 4})


@pytest.mark.extended
def test_a_gated_pair_of_experts(backend):
    def build(f):
        x, offsets = f.tensor(E4M3, M, K), f.argument("i32", (G,), tuple(BOUNDS["offsets"][0]))
        both = [experts(f, x, offsets) for _ in "12"]
        return f.map("m n, m n -> m n", both, lambda gate, up: gate * up)

    def experts(f, x, offsets):
        """With each group's number added."""
        weights = f.tensor(E4M3, G, N, K)
        text = f""""fp8.scaled_matmul"({x.name}, {weights.name}, {offsets.name}) ({{
          ^bb0(%sum: f32):
            %group = "fp8.index"() {{axis = "g"}} : () -> index
            %integer = arith.index_cast %group : index to i32
            %number = arith.sitofp %integer : i32 to f32
            %total = arith.addf %sum, %number : f32
            "fp8.yield"(%total) : (f32) -> ()
          }}, {{}}) {{
            lhs = {{format = {E4M3}, map = {affine("m k")}}}, groups = "offsets",
            rhs = {{format = {E4M3}, map = {affine("g n k")}}}, result_maps = [{affine("m n")}]
          }} : ({x.type}, {weights.type}, {offsets.type}) -> {type_text((M, N), "f32")}"""
        return f.emit(text, "f32", (M, N))

    function = Function("main", build)
    compiled = backend.compile(str(function))
    assert backend.target == "cpu" or compiled.program.signature().matmuls[0]["paired"]
    compiled.check("main", function.inputs({}, True, np.random.default_rng(0)), exact=True)


TMA = "tile_k=128,stages=2,loader=tma,writer=tma"
PINNED = {
    "multicast": (f"tile_m=64,tile_n=16,{TMA},cluster_n=2", {"scales": "block"}),
    "pingpong": (f"tile_m=64,tile_n=32,{TMA},schedule=pingpong", {"kind": "counts"}),
    "swapped": (f"tile_m=64,tile_n=24,{TMA},swap=true", {}),
}


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize(("config", "form"), PINNED.values(), ids=PINNED)
def test_tma_keeps_to_each_group(config, form, backend):
    bounds = BOUNDS[form.get("kind", "offsets")][:3]
    check(grouped(**form), backend, bounds, config=config, processors=4)


@pytest.mark.hardware
@pytest.mark.parametrize("scales", ["row", "block", "int4"])
def test_many_groups(scales, backend):
    sizes, rng = {"g": 40, "m": 1500, "n": 400, "k": 512}, np.random.default_rng(0)
    offsets = np.sort(rng.integers(0, 1500, 40))
    check(grouped(scales=scales, sizes=sizes), backend, [offsets])
