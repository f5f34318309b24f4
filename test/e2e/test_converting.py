"""Operands that kernels transpose, realign, widen or scale as they load them."""

import warnings
from itertools import product

import ml_dtypes
import numpy as np
import pytest
from harness import GPUS_ONLY, by_default_on
from programs import E4M3, E4M3_B11, E4M3_FNUZ, E5M2, E5M2_FNUZ

import fp8_iree
from compiler_plugin.layers import Cast, Layer, Matmul, Operand
from compiler_plugin.spec.formats import E8M0, ELEMENT_BYTES, INTEGERS, MINIFLOATS
from compiler_plugin.spec.tensors import TensorSpec
from fp8_iree.compiler.layers import layer_source
from fp8_iree.runtime.dtypes import NUMPY_TYPES

E2M1, E2M3, E3M2 = "f4E2M1FN", "f6E2M3FN", "f6E3M2FN"
INTEGER_TYPES = {"si4": ml_dtypes.int4, "ui4": ml_dtypes.uint4, "si8": np.int8, "si32": np.int32}
TYPES = NUMPY_TYPES | INTEGER_TYPES
WIDE_ZEROS = ("f16", "bf16", "f32", "si32")


def layer(shape, a, b, scales=(None, None), zeros=(None, None), result="f32"):
    operands = map(Operand.parse, (a, b), scales, zeros)
    if result == "i32":
        return Layer.of(shape, Matmul(*operands, element=result))
    return Layer.of(shape, Matmul(*operands), Cast(result))


def stored(numbers, tensor):
    """Narrow codes as bytes. The bits that hold no code are ones."""
    if tensor.element in ELEMENT_BYTES or tensor.bits == 32:
        return numbers
    codes = numbers.view(np.uint8)
    if tensor.packing == 2 and tensor.indexing:
        codes = np.pad(
            codes & 15, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)], constant_values=15
        )
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    return (codes | (0xC0 if tensor.element in (E2M3, E3M2) else 0)).astype(np.uint8).view(np.int8)


def draw(name, tensor, shape, rng):
    """Numbers whose sums of products any accumulator gets exactly."""
    if name.endswith("scale"):
        numbers = 2.0 ** rng.integers(-1, 2, shape)
    elif integer := INTEGERS.get(tensor.element):
        span = 1 << min(integer.width, 8)
        numbers = rng.integers(0, span, shape) - span // 2 * integer.is_signed
    else:
        numbers = rng.integers(-3, 4, shape)
    return np.asarray(numbers).astype(np.float32).astype(TYPES[tensor.element])


def check(program, layer, sizes=None, **given):
    sizes = {"m": layer.m, "n": layer.n, "k": layer.k} | (sizes or {})
    rng, inputs, spread = np.random.default_rng(0), [], {}
    for name, tensor in layer.arguments.items():
        shape = [-(-sizes[dim.axis] // dim.block) for dim in tensor.indexing]
        numbers = given[name] if name in given else draw(name, tensor, shape, rng)
        inputs.append(stored(numbers, tensor))
        rows, ks = np.indices((sizes["m" if name[0] == "a" else "n"], sizes["k"]))
        index = tuple((ks if dim.axis == "k" else rows) // dim.block for dim in tensor.indexing)
        spread[name] = numbers.astype(np.float32).astype(np.float64)[index]
    a, b = ((spread[x] - spread.get(f"{x}_zero", 0)) * spread.get(f"{x}_scale", 1) for x in "ab")
    with np.errstate(invalid="ignore", over="ignore"):
        expected = (a @ b.T).astype(TYPES[layer.results["result"].element])
    np.testing.assert_array_equal(program(*inputs), expected)


def build(backend, layer, **options):
    with warnings.catch_warnings(action="ignore", category=fp8_iree.SlowPathWarning):
        program = fp8_iree.compile(
            layer_source(layer), backend.target, device=backend.device, **options
        )
    if backend.prepare:
        pytest.skip("compiled only")
    return program


def on(targets, *values, name=None):
    """A case that CI simulates on these targets. The others take it when they are asked for."""
    return pytest.param(*values, id=name, marks=by_default_on(*targets.split()))


def mx(a, b, shape=(70, 72, 320), block=32, scale=E8M0):
    scales = [f"{scale}[{axis},k/{block}]" for axis in "mn"]
    return layer(shape, f"{a}[m,k]", f"{b}[n,k]", scales)


def grouped(a, b, group, zero=None, shape=(24, 72, 320)):
    layout = b.partition("[")[2].replace("k", f"k/{group}")
    return layer(
        shape, f"{a}[m,k]", b, (None, f"f16[{layout}"), (None, zero and f"{zero}[{layout}")
    )


def cases(**named):
    return [on(targets, *values, name=name) for name, (targets, *values) in named.items()]


def fp8(shape, a, b):
    return layer(shape, f"{E4M3}[{a}]", f"{E5M2}[{b}]")


def exact(shape, a, b, zeros=(None, None)):
    return layer(shape, a, b, zeros=zeros, result="i32")


@pytest.mark.parametrize(
    "layer",
    cases(
        both_transposed=("sm_90a gfx950", fp8((144, 80, 272), "k,m", "k,n")),
        whole_tiles_n_major=("sm_89", fp8((128, 256, 512), "m,k", "k,n")),
        odd_sizes_transposed=("sm_90a gfx942", fp8((37, 51, 133), "k,m", "k,n")),
        odd_k=("gfx950", fp8((37, 51, 133), "m,k", "n,k")),
        k_of_whole_words=("sm_90a", fp8((5, 52, 100), "m,k", "k,n")),
        halves_transposed=("sm_80", layer((40, 51, 77), "bf16[k,m]", f"{E4M3}[k,n]")),
        bytes=("sm_90a gfx950", exact((70, 72, 400), "si8[m,k]", "si8[n,k]")),
        unsigned_transposed=("sm_80 gfx942", exact((80, 48, 403), "ui8[k,m]", "ui8[k,n]")),
        unsigned_by_nibbles=("sm_90a gfx950", exact((7, 48, 403), "ui8[m,k]", "si4[n,k]")),
        signed_by_n_major_nibbles=("sm_89", exact((40, 46, 160), "si8[m,k]", "ui4[k,n]")),
        mxfp8=("sm_90a gfx942", mx(E4M3, E4M3)),
        mxfp4=("sm_90a gfx942", mx(E2M1, E2M1)),
        mxfp6=("sm_89", mx(E2M3, E3M2, (20, 72, 100))),
        mxfp8_by_mxfp4=("sm_90a", mx(E5M2, E2M1, (16, 136, 1024))),
        nvfp4=("sm_90a", mx(E2M1, E2M1, block=16, scale=E4M3)),
        f16_by_groups_of_ui4=("sm_80", grouped("f16", "ui4[n,k]", 128, "ui4")),
        bf16_by_n_major_ui4=("sm_90a", grouped("bf16", "ui4[k,n]", 32, "ui4")),
        bf16_by_ui8=("gfx942", grouped("bf16", "ui8[n,k]", 64, "ui8")),
        fp8_by_n_major_si4=("sm_89", grouped(E4M3, "si4[k,n]", 128)),
        float_zero_points=("gfx950", grouped("f16", "si8[n,k]", 16, "f16", (24, 40, 77))),
        narrow_on_the_left=(
            "",
            layer((72, 24, 96), "si8[m,k]", "bf16[n,k]", zeros=("si32[]", None)),
        ),
    ),
)
def test_one_dispatch_converts_without_bank_conflicts(layer, backend):
    program = build(backend, layer, repack=False)
    check(program, layer)
    if backend.device == "sim":
        *corrections, launch = program.launches
        # Only a zero point that 16 bits cannot subtract takes a matmul of its own.
        zeros = [spec.element for name, spec in layer.arguments.items() if "zero" in name]
        assert not corrections or any(element in WIDE_ZEROS for element in zeros)
        # A ring of scales may have a few where it wraps, and so may the buffers of TMA's stores.
        record = str(program.signature().matmuls)
        has_ring = backend.target.startswith(("sm_90", "sm_100")) and "partial sums" in record
        assert has_ring or "writer=tma" in record or not launch.bank_conflicts["llvm.store"]


@pytest.mark.parametrize(
    ("layer", "config"),
    cases(
        two_producers=(
            "sm_90a",
            mx(E2M1, E2M1, (200, 300, 448)),
            "tile_m=256,tile_n=128,tile_k=64,stages=3,groups_m=2,producers=2,writer=tma",
        ),
        beside_tma_and_split=(
            "sm_90a",
            exact((16, 256, 1664), "ui8[m,k]", "ui8[k,n]"),
            "tile_m=128,tile_n=16,tile_k=256,stages=4,split_k=2,producers=2,loader=tma,swap=true",
        ),
        stream_k_and_odd_width=(
            "",
            fp8((130, 96, 1680), "m,k", "k,n"),
            "tile_m=64,tile_n=48,tile_k=128,stages=4,scheduler=streamk",
        ),
        pingpong=(
            "",
            exact((200, 96, 400), "si8[k,m]", "si8[n,k]"),
            "tile_m=64,tile_n=48,tile_k=128,stages=4,schedule=pingpong,loader=tma",
        ),
    ),
)
def test_hopper_teams_take_stages_in_turn_across_tiles(layer, config, backend):
    if backend.target != "sm_90a":
        pytest.skip("these are Hopper's kernels")
    check(build(backend, layer, config=config, processors=3, repack=False), layer)


UNPACK = "swap=true,unpack=true,groups_m=2,tile_m=128"


@pytest.mark.parametrize(
    ("layer", "config"),
    cases(
        decode=(
            "sm_90a",
            grouped("bf16", "ui4[n,k]", 128, "ui4", (5, 200, 1312)),
            f"{UNPACK},tile_n=8,tile_k=512,stages=2,split_k=2",
        ),
        multicast_and_transposed_stores=(
            "sm_90a",
            layer((100, 264, 336), "f16[m,k]", "si8[n,k]", zeros=(None, "si8[n]"), result="f16"),
            f"{UNPACK},tile_n=48,tile_k=64,stages=3,loader=tma,writer=tma,cluster_n=2",
        ),
        mxfp4_in_two_slabs=(
            "sm_90a",
            layer((40, 132, 416), "bf16[m,k]", f"{E2M1}[n,k]", (None, f"{E8M0}[n,k/32]")),
            "swap=true,unpack=true,tile_m=128,tile_n=40,tile_k=64,stages=3,loader=tma,writer=tma",
        ),
        fp8_by_nibbles=(
            "sm_90a",
            layer((136, 24, 544), "si4[m,k]", f"{E4M3}[n,k]", ("f32[m,k/64]", "f32[n,k/128]")),
            "unpack=true,groups_m=2,tile_m=128,tile_n=24,tile_k=256,stages=2,loader=tma",
        ),
        wide_groups_in_stream_k=(
            "",
            grouped("f16", "ui8[n,k]", 256, "f16", (170, 130, 1040)),
            f"{UNPACK},tile_n=144,tile_k=128,stages=3,loader=tma,scheduler=streamk",
        ),
    ),
)
def test_hopper_unpacks_a_narrow_operand_in_registers(layer, config, backend):
    if backend.target != "sm_90a":
        pytest.skip("these are Hopper's kernels")
    check(build(backend, layer, config=config, processors=4), layer)


@pytest.mark.parametrize(
    "layer",
    cases(
        k_major=("sm_90a gfx942", fp8((None, 24, None), "m,k", "n,k")),
        transposed=("sm_89", fp8((None, None, None), "k,m", "k,n")),
        mxfp4=("", mx(E2M1, E2M1, (None, 24, None))),
    ),
)
@GPUS_ONLY
def test_dynamic_sizes(layer, backend):
    special = {"sm_90a": "", **dict.fromkeys(("sm_100a", "sm_100f"), ",groups_m=4,groups_n=2")}
    waves = special.get(backend.target, ",groups_m=4")
    program = build(backend, layer, config=f"tile_m=64,tile_n=32,tile_k=128,stages=2{waves}")
    for m, n, k in [(3, 5, 0), (70, 33, 160), (5, 2, 134)]:
        check(program, layer, {"m": m, "n": layer.n or n, "k": k})


@pytest.mark.usually("sm_80")
def test_integer_zero_points_leave_the_sum_exact(backend):
    both = exact((20, 24, 4000), "ui8[m,k]", "si8[k,n]", ("ui8[m]", "si32[]"))
    check(build(backend, both), both)


#: By format and the other operand's, which between them decide what it is converted to.
SIMULATED_CODES = {
    (E4M3, "f16"): "sm_89 gfx942",
    (E4M3, "bf16"): "sm_80",
    (E5M2, "bf16"): "gfx942",
    (E5M2, "f16"): "sm_80",
    (E4M3_FNUZ, "bf16"): "gfx950",
    (E5M2_FNUZ, "f16"): "sm_89",
    (E4M3_B11, E4M3): "gfx942",
    (E2M1, E4M3): "sm_89 gfx942",
    (E3M2, "f16"): "sm_80",
    ("si8", "bf16"): "sm_80",
}


@pytest.mark.parametrize(
    ("format", "other"),
    [
        on(SIMULATED_CODES.get(pair, ""), *pair)
        for pair in product((*MINIFLOATS, "si8", "ui8", "si4", "ui4"), ("f16", "bf16", E4M3))
    ],
)
def test_every_code_in_every_place_of_a_word(format, other, backend):
    width = (MINIFLOATS | INTEGERS)[format].width
    one = layer((1 << width, 8, 32), f"{format}[m,k]", f"{other}[n,k]")
    program = build(backend, one)
    for k in (0, 9, 18, 27, 4, 13, 22, 31)[: 8 if width == 4 else 4]:
        codes = np.zeros((1 << width, 32), np.uint8)
        codes[:, k] = np.arange(1 << width)
        check(program, one, a=codes.view(TYPES[format]), b=np.ones((8, 32), TYPES[other]))


@pytest.mark.parametrize(
    "format", [on("sm_90a", E2M1), on("sm_89", E4M3), on("", E2M3), on("", E3M2), on("", E5M2)]
)
@GPUS_ONLY
def test_scales_at_the_ends_of_e8m0(format, backend):
    """Row i has the scale byte i, and its products are brought back into range by the other's."""
    one = mx(format, format, (256, 8, 32))
    program, info = build(backend, one), ml_dtypes.finfo(TYPES[format])
    scales = np.arange(256, dtype=np.uint8)[:, None]
    for value, rows, other in [
        (info.smallest_subnormal, np.where(scales < 200, scales, 255), 160),
        (info.max, np.maximum(scales, 120), 0),
    ]:
        a = np.zeros((256, 32), TYPES[format])
        a[:, 5] = value
        given = {"a_scale": rows, "b_scale": np.full((8, 1), other)}
        given = {name: each.astype(np.uint8).view(TYPES[E8M0]) for name, each in given.items()}
        check(program, one, a=a, b=np.ones((8, 32), TYPES[format]), **given)


@pytest.mark.parametrize(
    ("layer", "dispatches"),
    cases(
        transposed=("sm_90a", fp8((None, 144, 272), "k,m", "k,n"), 3),
        padded=("sm_90a", layer((133, 50, 141), "bf16[m,k]", "bf16[k,n]"), 3),
    ),
)
def test_operands_are_repacked_for_a_kernel_that_cannot_convert(layer, dispatches, backend):
    if backend.target != "sm_90a":
        pytest.skip("only Hopper has such kernels")
    program = build(
        backend, layer, config="tile_m=64,tile_n=32,tile_k=128,stages=2,loader=tma,cluster_m=2"
    )
    assert len(program.signature().matmuls[0]["warnings"]) == 2
    check(program, layer, {"m": 133})
    assert backend.device != "sim" or len(program.launches) == dispatches


@pytest.mark.usually("sm_80")
@GPUS_ONLY
def test_constant_nibbles_become_k_major_at_compile_time(backend):
    rng, maps = (
        np.random.default_rng(0),
        [f"affine_map<(m, n, k) -> ({e})>" for e in ("m, k", "k, n", "m, n")],
    )
    a, b = (
        rng.integers(-99, 99, (5, 64), np.int8),
        rng.integers(-8, 8, (64, 24)).astype(TYPES["si4"]),
    )
    codes = stored(b, TensorSpec.parse("si4[k,n]")).tobytes().hex()
    text = f"""func.func @main(%a: tensor<5x64xi8>) -> tensor<5x24xi32> {{
      %b = arith.constant dense<"0x{codes}"> : tensor<64x12xi8>
      %c = "fp8.scaled_matmul"(%a, %b) ({{ ^bb0(%s: i32): "fp8.yield"(%s) : (i32) -> () }}, {{}})
        {{lhs = {{format = si8, map = {maps[0]}}}, rhs = {{format = si4, map = {maps[1]}}},
          result_maps = [{maps[2]}]}} : (tensor<5x64xi8>, tensor<64x12xi8>) -> tensor<5x24xi32>
      return %c : tensor<5x24xi32>
    }}"""
    program = fp8_iree.compile(text, backend.target, device=backend.device)
    if backend.prepare:
        pytest.skip("compiled only")
    (matmul,) = program.signature().matmuls
    assert (matmul["operands"][1], matmul["warnings"]) == ("si4[n,k]", [])
    np.testing.assert_array_equal(program(a), a.astype(np.int32) @ b.astype(np.int32))
