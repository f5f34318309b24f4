"""Instructions that no stock kernel calibrates, against what the manuals say of them."""

import ast
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from planting import at, small_kernel

from fp8_iree import sim

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def run_lanes(target, operands, result, dtype, text):
    """`operands` maps each name to its type and to its value in each lane. `text` defines `%r`."""
    body, data = "", b""
    for name, (type, lanes) in operands.items():
        body += at(f"%{name}_start", "%in", f"%c{len(data)}", "i8")
        body += at(f"%{name}_at", f"%{name}_start", "%thread", type)
        body += f"%{name} = llvm.load %{name}_at : !llvm.ptr<1> -> {type}\n"
        data += np.ascontiguousarray(lanes).tobytes()
    body += f"{text}\n{at('%result', '%out', '%thread', result)}"
    body += f"llvm.store %r, %result : {result}, !llvm.ptr<1>"
    count = int(result[7:].partition("x")[0]) if result.startswith("vector") else 1
    values = np.empty((len(lanes), count), dtype)
    kernel = small_kernel(body, target, len(lanes))
    kernel.launch((1, 1, 1), [np.frombuffer(data, np.uint8)], [values], [])
    return values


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
    assert interpreter == {("kernel.py", "compiler_plugin.ir")}
