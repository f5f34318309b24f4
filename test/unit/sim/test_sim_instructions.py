"""Instructions that no stock kernel calibrates, against what the manuals say of them."""

import ast
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from planting import run_lanes

from fp8_iree.check import sim
from fp8_iree.check.sim.errors import SimulationError

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E3M2, E2M1, E8M0 = ml_dtypes.float6_e3m2fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu


def test_the_scaled_mfma_scales_blocks_of_k_and_not_a_lanes_own_data():
    rng = np.random.default_rng(0)
    a, b = rng.integers(-3, 4, (2, 16, 128))
    exponents = rng.integers(-2, 3, (2, 16, 4))
    lane, e = np.arange(64)[:, None], np.arange(32)
    row, group = lane % 16, lane // 16
    k = 16 * group + e % 16 + 64 * (e // 16)
    operands = {
        "a": ("vector<8xi32>", a[row, k].astype(E4M3)),
        "b": ("vector<8xi32>", b[row, k].astype(E5M2)),
        "sums": ("vector<4xf32>", np.ones((64, 4), np.float32)),
        "sa": ("i32", (exponents[0][row, group] + 127).astype(np.uint32)),
        "sb": ("i32", (exponents[1][row, group] + 127).astype(np.uint32) << 16),
    }
    text = """%r = rocdl.mfma.scale.f32.16x16x128.f8f6f4
        %a, %b, %sums, fp8_e4m3, fp8_e5m2, 0, %sa, 2, %sb
        : (vector<8xi32>, vector<8xi32>, vector<4xf32>, i32, i32) -> vector<4xf32>"""
    result = run_lanes("gfx950", operands, "vector<4xf32>", np.float32, text)
    a, b = np.array([a, b]) * 2.0 ** exponents.repeat(32, axis=2)
    np.testing.assert_array_equal(result, (a @ b.T + 1)[4 * group + np.arange(4), row])


def block_scale(kind, types, count, selectors, a, b, scales):
    """`a` and `b` are each lane's bytes. Every scale byte that is not selected is a NaN."""
    is_nvfp4, k = count == 4, 32 * min(count, 2)
    words = np.full((2, 32, 4), 0x7F if is_nvfp4 else 0xFF, np.uint8)
    codes = [each.astype(E4M3 if is_nvfp4 else E8M0).view(np.uint8) for each in scales]
    (byte_a, thread_a), (byte_b, thread_b) = selectors
    for row in range(16):
        words[0, 4 * (row % 8) + 2 * thread_a + row // 8, byte_a:][:count] = codes[0][row]
    for column in range(8):
        words[1, 4 * column + thread_b, byte_b:][:count] = codes[1][column]
    operands = {
        **{f"a{i}": ("i32", a[:, 4 * i : 4 * i + 4]) for i in range(4)},
        **{f"b{i}": ("i32", b[:, 4 * i : 4 * i + 4]) for i in range(2)},
        "sa": ("i32", words[0]),
        "sb": ("i32", words[1]),
        "one": ("f32", np.ones(32, np.float32)),
    }
    sums = "!llvm.struct<(f32, f32, f32, f32)>"
    text = "".join(f"%s{i} = llvm.mlir.constant({i} : i16) : i16\n" for i in range(4))
    text += f"""%d = nvvm.mma.block_scale A[%a0, %a1, %a2, %a3] B[%b0, %b1]
        C[%one, %one, %one, %one]
        scaleA[%sa, %s{byte_a}, %s{thread_a}] scaleB[%sb, %s{byte_b}, %s{thread_b}]
        shape = <m = 16, n = 8, k = {k}>,
        multiplicand_a_ptx_type = {types[0]}, multiplicand_b_ptx_type = {types[1]},
        scale_vec_size = x{count}, block_scale_format = {"ue4m3" if is_nvfp4 else "ue8m0"},
        kind = {kind} : (i32, i32, f32) -> {sums}
        %r0 = llvm.mlir.poison : vector<4xf32>\n"""
    for i, name in enumerate(("%r1", "%r2", "%r3", "%r")):
        text += f"%d{i} = llvm.extractvalue %d[{i}] : {sums}\n"
        text += f"{name} = llvm.insertelement %d{i}, %r{i}[%s{i} : i16] : vector<4xf32>\n"
    return run_lanes("sm_120a", operands, "vector<4xf32>", np.float32, text)


@pytest.mark.parametrize(
    ("kind", "types", "count", "selectors"),
    [
        ("mxf8f6f4", ("e4m3", "e5m2"), 1, ((0, 0), (0, 0))),
        ("mxf8f6f4", ("e3m2", "e2m1"), 1, ((3, 1), (1, 2))),
        ("mxf4", ("e2m1", "e2m1"), 2, ((2, 0), (0, 3))),
        ("mxf4nvf4", ("e2m1", "e2m1"), 4, ((0, 1), (0, 1))),
    ],
)
def test_block_scale_reads_only_the_scales_that_its_selectors_name(kind, types, count, selectors):
    rng, k = np.random.default_rng(0), 32 * min(count, 2)
    matrices = [rng.integers(-3, 4, (rows, k)) for rows in (16, 8)]
    scales = [2.0 ** rng.integers(-3, 4, (rows, count)) for rows in (16, 8)]
    quad, t, run = np.arange(32)[:, None] // 4, np.arange(32)[:, None] % 4, k // 8

    def in_lanes(matrix, name):
        e, halves = np.arange(matrix.size // 32), len(matrix) // 8
        held = matrix[
            quad + 8 * (e // run % halves), run * t + e % run + k // 2 * (e // run // halves)
        ]
        dtype = {"e4m3": E4M3, "e5m2": E5M2, "e3m2": E3M2, "e2m1": E2M1}[name]
        codes = held.astype(np.float32).astype(dtype).view(np.uint8)
        return codes[:, ::2] | codes[:, 1::2] << 4 if k == 64 else codes << 2 * (name == "e2m1")

    result = block_scale(kind, types, count, selectors, *map(in_lanes, matrices, types), scales)
    a, b = (x * s.repeat(k // count, axis=1) for x, s in zip(matrices, scales, strict=True))
    e = np.arange(4)
    np.testing.assert_array_equal(result, (a @ b.T + 1)[quad + 8 * (e // 2), 2 * t + e % 2])


def test_block_scale_refuses_a_selector_that_the_manual_does():
    zeros, scales = np.zeros((32, 16), np.uint8), np.ones((2, 16, 2))
    with pytest.raises(SimulationError, match=r"the selector \(1, 0\) for A"):
        block_scale("mxf4", ("e2m1", "e2m1"), 2, ((1, 0), (0, 0)), zeros, zeros, scales)


@pytest.mark.parametrize(("target", "value"), [("gfx942", 0.5), ("gfx950", 1.0)])
def test_fp8_means_fnuz_on_gfx942_alone(target, value):
    operands = {
        "a": ("i64", np.full((64, 8), 0x38, np.uint8)),
        "sums": ("vector<4xf32>", np.zeros((64, 4), np.float32)),
    }
    text = """%r = rocdl.mfma.f32.16x16x32.fp8.fp8 %a, %a, %sums, 0, 0, none
        : (i64, i64, vector<4xf32>) -> vector<4xf32>"""
    assert set(run_lanes(target, operands, "vector<4xf32>", np.float32, text).flat) == {
        32 * value**2
    }


def test_nvidias_conversion_saturates_and_puts_its_first_operand_high():
    high = np.float32([1, 1e9, -np.inf, np.nan, 17, 19])
    operands = {"high": ("f32", high), "low": ("f32", np.full(6, 2, np.float32))}
    text = """%r = nvvm.convert.f32x2.to.f8x2 %high, %low rnd = <rn> sat = <satfinite>
        : vector<2xi8> (f8E4M3FN)"""
    result = run_lanes("sm_89", operands, "vector<2xi8>", E4M3, text).astype(np.float32)
    np.testing.assert_array_equal(result.T, [[2] * 6, [1, 448, -448, np.nan, 16, 20]])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("llvm.sdiv %a, %b : i32", [-3, -3, 3, 0]),
        ("llvm.srem %a, %b : i32", [-1, 1, -1, 1]),
        ("llvm.udiv %a, %b : i32", [2**31 - 4, 0, 0, 0]),
        ("llvm.ashr %a, %c1 : i32", [-4, 3, -4, 0]),
        ("llvm.lshr %a, %c30 : i32", [3, 0, 3, 0]),
        ("llvm.intr.smin(%a, %b) : (i32, i32) -> i32", [-7, -2, -7, 1]),
        ("llvm.intr.umin(%a, %b) : (i32, i32) -> i32", [2, 7, -7, 1]),
    ],
)
def test_integers_have_a_sign_only_where_an_op_says_so(text, expected):
    operands = {"a": ("i32", np.int32([-7, 7, -7, 1])), "b": ("i32", np.int32([2, -2, -2, 2]))}
    assert run_lanes("sm_89", operands, "i32", np.int32, f"%r = {text}")[:, 0].tolist() == expected


@pytest.mark.parametrize("relation", ["eq", "gt", "ge", "lt", "le", "ne"])
@pytest.mark.parametrize("ordering", "ou")
def test_float_comparisons(ordering, relation):
    operands = {"a": ("f32", np.float32([0, 1, 2, np.nan])), "b": ("f32", np.ones(4, np.float32))}
    text = f'%is = llvm.fcmp "{ordering}{relation}" %a, %b : f32  %r = llvm.zext %is : i1 to i32'
    expected = [getattr(each, f"__{relation}__")(1) for each in range(3)] + [ordering == "u"]
    assert run_lanes("sm_89", operands, "i32", np.int32, text)[:, 0].tolist() == expected


def test_semantics_take_nothing_from_the_compilers_tables():
    imported = {
        (path.name, node.module)
        for path in Path(sim.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("compiler_plugin")
    }
    interpreter = {each for each in imported if each[0] not in ("host.py", "program.py")}
    assert interpreter == {
        ("kernel.py", "compiler_plugin.ir"),
        ("kernel.py", "compiler_plugin.abi"),
    }


@pytest.mark.parametrize(
    ("target", "intrinsic", "words"),
    [
        # The first operand has bytes 0 to 3. A pick's top bit asks for that byte's sign.
        ("sm_89", "nvvm.prmt", {0x7410: 0x87041100, 0x0BF2: 0x0000FF22}),
        # The second has them. 8 to 11 are the halves' signs, 12 is zeros and 13 ones.
        ("gfx942", "amdgcn.perm", {0x07040100: 0x33000504, 0x0D0C0B09: 0xFF0000FF}),
    ],
)
def test_byte_permutations(target, intrinsic, words):
    count = 16 if target == "sm_89" else 32
    picks = np.tile(np.array(list(words), np.uint32), count)
    lanes = {"a": np.full_like(picks, 0x33221100), "b": np.full_like(picks, 0x87060504), "s": picks}
    text = f'%r = llvm.call_intrinsic "llvm.{intrinsic}"(%a, %b, %s) : (i32, i32, i32) -> i32'
    result = run_lanes(target, {n: ("i32", v) for n, v in lanes.items()}, "i32", np.uint32, text)
    assert result[:, 0].tolist() == list(words.values()) * count


def test_lanes_meet_at_a_block_that_is_written_before_a_branch_to_it():
    text = """%odd = llvm.trunc %thread : i32 to i1
        llvm.br ^fork
      ^join(%own: i1):
        %all = llvm.mlir.constant(-1 : i32) : i32
        %r = nvvm.vote.sync ballot %all, %own -> i32
        llvm.br ^end
      ^fork:
        llvm.cond_br %odd, ^join(%odd : i1), ^detour
      ^detour:
        llvm.br ^join(%odd : i1)
      ^end:"""
    unused = {"x": ("i32", np.zeros(32, np.int32))}
    assert (run_lanes("sm_89", unused, "i32", np.uint32, text) == 0xAAAA_AAAA).all()
