"""Models from PyTorch, JAX and ONNX, against float64 formulas for what each framework computes."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from iree.compiler import ir
from iree.compiler.tools import binaries
from onnx import TensorProto, helper, numpy_helper

import fp8_iree
from compiler_plugin import driver, errors
from compiler_plugin.options import Options
from compiler_plugin.targets import Cpu, find_target
from fp8_iree.check.reference import Accumulation, Reference, compare
from fp8_iree.compiler.reading import read_source

EXPORTS = Path(__file__).parents[1] / "exports"
E4M3, E5M2, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16
E2M1, E8M0, F32 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu, np.float32


def rounded(values, dtype):
    return np.asarray(values).astype(F32).astype(dtype).astype(np.float64)


def saturated(values, dtype=E4M3):
    largest = float(ml_dtypes.finfo(dtype).max)
    return rounded(np.clip(values, -largest, largest), dtype)


def repeated(scales, *blocks, shape=None):
    whole = np.kron(scales, np.ones(blocks))
    return whole[tuple(map(slice, shape or whole.shape))]


def draw(rng, shape, dtype):
    """Small tensors are scales. As powers of two, they make dividing by them exact."""
    if dtype is E8M0 or (dtype is F32 and np.prod(shape) <= 1024):
        return np.asarray(2.0 ** rng.integers(-3, 3, shape), dtype)
    return (rng.standard_normal(shape) * 20).astype(dtype)


def wide(arrays):
    return [each.astype(np.float64) for each in arrays]


def assert_close(result, expected):
    """Within one rounding to the result's type, and the error of an f32 sum."""
    rounding = float(ml_dtypes.finfo(result.dtype).eps)
    floor = 1e-5 * np.abs(expected).max()
    np.testing.assert_allclose(result.astype(np.float64), expected, rtol=rounding, atol=floor)


def assert_checks(source, function, inputs, results):
    """What `fp8-iree run --check` does."""
    estimates = Reference(source)(function, inputs, Accumulation.F32)
    assert all(compare(*pair).passed for pair in zip(results, estimates, strict=True))


def dynamically_quantised(x, w, w_scale, bias):
    scale = np.abs(x).max(1, keepdims=True).astype(F32) / F32(448)
    return (saturated(x.astype(F32) / scale) * scale) @ w.T * w_scale + bias


def flax_dense(x_history, _x, w_history, _w, _history, _gradient, bias, w, x):
    x_scale, w_scale = x_history.max() / 448, w_history.max() / 448
    return saturated(x / x_scale) @ saturated(w / w_scale) * x_scale * w_scale + bias


def scaled(a, b, a_scale, b_scale):
    return a @ b.T * a_scale.reshape(-1, 1) * b_scale.reshape(1, -1)


def mx(*arrays):
    a, b, s, t = (each.reshape(each.shape[-2:]) for each in arrays)
    return (a * repeated(s, 1, 32)) @ (b * repeated(t, 1, 32)).T


def unswizzled(scales, rows):
    return scales.reshape(rows // 128, -1, 32, 4, 4).transpose(0, 3, 2, 1, 4).reshape(rows, -1)


FORMULAS = {
    "jax_dot_bf16acc": lambda a, b: a @ b.T,
    "jax_dot_mixed": lambda a, b: a @ b.T,
    "jax_dot_scale": scaled,
    "jax_flax_Fp8DirectDotGeneralOp": flax_dense,
    "jax_scaled_dot": mx,
    "jax_scaled_matmul": lambda *arrays: mx(*arrays)[None],
    "onnx_dq": lambda a, b, s, t: (a * s) @ (b * t),
    "onnx_dq_block": lambda a, b, s, t: (a * s) @ (b * repeated(t, 128, 1)),
    "onnx_q_only": lambda x, s: saturated(x / s) * s,
    "onnx_qdq": lambda x, b, s, t: (saturated(x / s) * s) @ (b * t),
    "torch_dq_mm": scaled,
    "torch_mm_then_scale": scaled,
    "torch_scaled_mm_block": lambda a, b, s, t: (
        (a * repeated(s, 1, 128)) @ (b.T * repeated(t, 128, 128))
    ),
    "torch_scaled_mm_dynquant": dynamically_quantised,
    "torch_scaled_mm_mx": lambda a, b, s, t: mx(a, b, unswizzled(s, 128), unswizzled(t, 256)),
    "torch_scaled_mm_row": scaled,
    "torch_scaled_mm_tensor": scaled,
    "torch_scaled_mm_v2": scaled,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_an_export_computes_what_its_framework_does(name):
    path, rng = EXPORTS / f"{name}.mlir", np.random.default_rng(1)
    program = fp8_iree.compile(path, "cpu")
    inputs = [draw(rng, each.shape, each.dtype.type) for each in program.signature().arguments]
    if "flax" in name:
        # Histories of amax that give powers of two as scales, and no bias that a sum could cancel.
        inputs[0][5], inputs[2][7], inputs[6][:] = 56, 28, inputs[6] * 2**12 + 2**16
        inputs[7] = inputs[7].astype(BF16).astype(F32)  # as the layer rounds its weights
    result = program(*inputs)
    assert_close(result, FORMULAS[name](*wide(inputs)))
    assert_checks(path.read_bytes(), "main", inputs, [result])


def test_an_export_of_groups_reads_its_weights_in_place():
    path, rng = EXPORTS / "torch_scaled_grouped_mm.mlir", np.random.default_rng(1)
    program = fp8_iree.compile(path, "cpu")
    inputs = [draw(rng, each.shape, each.dtype.type) for each in program.signature().arguments[:4]]
    a, b, s, t = wide(inputs)
    groups = [(slice(0, 7), 0), (slice(7, 30), 2), (slice(30, 48), 3)]
    expected = np.concatenate([scaled(a[rows], b[g], s[rows], t[g]) for rows, g in groups])
    assert_close(program(*inputs, np.int32([7, 7, 30, 48])), expected)
    explained = fp8_iree.explain(path, "sm_90a")
    assert "f8E4M3FN[g,n,k]" in explained
    assert "4, whose offsets are read on the device" in explained


@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {"onnx_q_only"}))
def test_an_export_is_one_fp8_kernel_that_gives_the_result(name):
    path = EXPORTS / f"{name}.mlir"
    assert "wgmma" in fp8_iree.explain(path, "sm_90a")
    lines = fp8_iree.lower(path, "sm_90a", stop_after="fuse-epilogue").splitlines()
    (position,) = [number for number, line in enumerate(lines) if "fp8.scaled_matmul" in line]
    assert not any("linalg." in line for line in lines[position:])


@pytest.mark.parametrize("name", ["jax_dot_scale", "onnx_dq", "torch_scaled_mm_v2"])
def test_bytecode_imports_as_its_text_does(name):
    path = EXPORTS / f"{name}.mlir"
    unverified = ["--mlir-very-unsafe-disable-verifier-on-parsing", "--verify-each=false"]
    command = [binaries.find_tool("iree-opt"), path, "--emit-bytecode", *unverified]
    bytecode = subprocess.run(command, capture_output=True, check=True).stdout
    text, binary = (fp8_iree.lower(each, "cpu", stop_after="import") for each in (path, bytecode))
    assert "linalg." in text
    assert binary == text


@pytest.fixture(scope="module")
def torch_calls():
    return fp8_iree.compile(EXPORTS / "torch_variants.mlir", "cpu")


@pytest.mark.xdist_group("torch_variants")
class TestScaledMm:
    def operands(self, *scale_shapes, m=5, k=272):
        rng = np.random.default_rng(2)
        matrices = draw(rng, (m, k), E4M3), draw(rng, (k, 144), E5M2)
        return *matrices, *(draw(rng, shape, F32) for shape in scale_shapes)

    def test_an_fp8_result_is_divided_by_its_scale_and_saturates(self, torch_calls):
        rng = np.random.default_rng(3)
        a, b = rng.integers(-8, 9, (5, 272)), rng.integers(-8, 9, (272, 144))
        bias, scales = rng.integers(-99, 99, 144), [np.array(s, F32) for s in (2, 0.25, 0.5)]
        inputs = a.astype(E4M3), b.astype(E5M2), bias.astype(BF16), *scales
        result = torch_calls(*inputs, function="quantised").astype(np.float64)
        np.testing.assert_array_equal(result, saturated((a @ b * 2 * 0.25 + bias) / 0.5))
        assert result.max() == 448

    def test_only_the_call_that_asks_accumulates_fast(self, torch_calls):
        modes = {name: f.matmuls[0]["accumulate"] for name, f in torch_calls.functions.items()}
        assert modes == {"quantised": "fast", "blocks": "precise", "padded_blocks": "precise"}

    @pytest.mark.parametrize(("m", "k"), [(5, 272), (130, 128)])
    def test_dynamic_sizes_with_partial_blocks(self, torch_calls, m, k):
        inputs = self.operands((m, -(-k // 128)), (-(-k // 128), 2), m=m, k=k)
        a, b, s, t = wide(inputs)
        left, right = repeated(s, 1, 128, shape=a.shape), repeated(t, 128, 128, shape=b.shape)
        assert_close(torch_calls(*inputs, function="blocks"), (a * left) @ (b * right))

    def test_too_few_scales_stop_the_call(self, torch_calls):
        with pytest.raises(fp8_iree.Error, match="size 1 of scale_a does not match"):
            torch_calls(*self.operands((5, 2), (3, 2)), function="blocks")

    def test_the_second_version_has_its_own_layouts(self, torch_calls):
        inputs = self.operands((4, 1), (144, 3))
        a, b, s, t = wide(inputs)
        left, right = repeated(s.T, 128, 128, shape=a.shape), repeated(t.T, 128, 1, shape=b.shape)
        assert_close(torch_calls(*inputs, function="padded_blocks"), (a * left) @ (b * right))


def unpacked(words):
    codes = np.stack([words & 15, words >> 4], axis=-1).reshape(len(words), -1)
    return codes.view(E2M1).astype(np.float64)


def swizzled(scales):
    """PyTorch's layout, with NaN for its padding."""
    rows, columns = scales.shape
    padded = np.full((-(-rows // 128) * 128, -(-columns // 4) * 4), np.nan, scales.dtype)
    padded[:rows, :columns] = scales
    return padded.reshape(-1, 4, 32, padded.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4).ravel()


@pytest.mark.parametrize(("name", "block", "dtype"), [("mxfp4", 32, E8M0), ("nvfp4", 16, E4M3)])
def test_four_bit_torch_exports_with_swizzled_scales(name, block, dtype):
    program, rng = fp8_iree.compile(EXPORTS / f"torch_{name}.mlir", "cpu"), np.random.default_rng(3)
    a, b = (rng.integers(0, 256, (rows, 80), np.uint8) for rows in (144, 48))
    s, t = (draw(rng, (len(x), 160 // block), E8M0).astype(F32).astype(dtype) for x in (a, b))
    overall = [np.array([3], F32), np.array([0.25], F32)] * (name == "nvfp4")
    left, right = (unpacked(x) * repeated(*wide([y]), 1, block) for x, y in ((a, s), (b, t)))
    assert_close(
        program(a, b, swizzled(s), swizzled(t), *overall), left @ right.T * np.prod(overall)
    )
    (matmul,) = program.signature().matmuls
    assert (matmul["operands"], matmul["warnings"]) == (["f4E2M1FN[m,k]", "f4E2M1FN[n,k]"], [])


def onnx_model(nodes, inputs, outputs, opset=21, **weights):
    """`inputs` and `outputs` give each name a numpy type and a shape."""

    def declared(values):
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(t)), shape)
            for name, (t, shape) in values.items()
        ]

    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "main", declared(inputs), declared(outputs), tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def node(kind, inputs, output, **attributes):
    return helper.make_node(kind, inputs.split(), [output], **attributes)


def test_onnx_quantises_by_tensor_axis_and_block():
    rng = np.random.default_rng(4)
    x = (rng.standard_normal((6, 10)) * 300).astype(F32)
    x[0, :4] = 1e6, -1e6, 2.5, -0.5
    weights = {
        "one": np.array(1, F32),
        "rows": draw(rng, 6, F32),
        "blocks": draw(rng, (6, 3), F32),
        "offsets": rng.integers(100, 150, 6).astype(np.uint8),
        "block_offsets": rng.integers(-9, 9, (6, 3)).astype(np.int8),
        "fp8_offset": np.array(3, E4M3),
    }
    in_blocks = {"axis": -1, "block_size": 4}
    nodes = [
        node("QuantizeLinear", "x one zero", "saturating"),
        node("QuantizeLinear", "x one zero", "overflowing", saturate=0),
        node("Cast", "x", "cast", to=TensorProto.FLOAT8E5M2),
        node("QuantizeLinear", "x rows offsets", "unsigned", axis=0),
        node("DequantizeLinear", "unsigned rows offsets", "from_unsigned", axis=0),
        node("QuantizeLinear", "x blocks block_offsets", "signed", **in_blocks),
        node("DequantizeLinear", "signed blocks block_offsets", "from_signed", **in_blocks),
        node("DequantizeLinear", "saturating one fp8_offset", "shifted"),
    ]
    rows, offsets = weights["rows"][:, None], weights["offsets"][:, None]
    blocks, block_offsets = (
        repeated(weights[name], 1, 4, shape=x.shape) for name in ("blocks", "block_offsets")
    )
    unsigned = np.clip(np.rint(x / rows) + offsets, 0, 255)
    signed = np.clip(np.rint(x / blocks) + block_offsets, -128, 127)
    expected = {
        "saturating": (E4M3, saturated(x)),
        "overflowing": (E4M3, rounded(x, E4M3)),
        "cast": (E5M2, saturated(x, E5M2)),
        "unsigned": (np.uint8, unsigned),
        "from_unsigned": (F32, (unsigned - offsets) * rows),
        "signed": (np.int8, signed),
        "from_signed": (F32, (signed - block_offsets) * blocks),
        "shifted": (F32, saturated(x) - 3),
    }
    outputs = {name: (dtype, x.shape) for name, (dtype, _) in expected.items()}
    model = onnx_model(nodes, {"x": (F32, x.shape)}, outputs, **weights)
    model.graph.initializer.append(helper.make_tensor("zero", TensorProto.FLOAT8E4M3FN, [], [0]))
    results = fp8_iree.compile_and_run(model.SerializeToString(), x, target="cpu")
    for result, (name, (dtype, values)) in zip(results, expected.items(), strict=True):
        assert result.dtype == dtype, name
        np.testing.assert_array_equal(result.astype(np.float64), values, name)
    assert_checks(model.SerializeToString(), "main", [x], results)


def test_onnx_four_bit_types():
    rng, half = np.random.default_rng(11), np.float16
    weights = {
        "w": rng.integers(0, 16, (7, 96)).astype(ml_dtypes.uint4),
        "w_zero": rng.integers(0, 16, (7, 3)).astype(ml_dtypes.uint4),
        "w_scale": draw(rng, (7, 3), F32).astype(half),
        "v": (rng.standard_normal((7, 96)) * 3).astype(E2M1),
        "two": np.array(2, half),
        "one": np.array(1, ml_dtypes.int4),
    }
    nodes = [
        node("DequantizeLinear", "w w_scale w_zero", "integers", axis=1, block_size=32),
        node("DequantizeLinear", "v w_scale", "floats", axis=1, block_size=32),
        node("Gemm", "x integers", "by_integers", transB=1),
        node("Gemm", "x floats", "by_floats", transB=1),
        node("QuantizeLinear", "x two one", "q"),
        node("DequantizeLinear", "q two one", "rounded"),
    ]
    outputs = {
        "by_integers": (half, [5, 7]),
        "by_floats": (half, [5, 7]),
        "rounded": (half, [5, 96]),
    }
    model = onnx_model(nodes, {"x": (half, [5, 96])}, outputs, opset=23, **weights)
    program = fp8_iree.compile(model.SerializeToString(), "cpu")
    x = rng.integers(-20, 21, (5, 96)).astype(half)
    w, zero, scale, v, _, _ = wide(weights.values())
    zero, scale = repeated(zero, 1, 32), repeated(scale, 1, 32)
    expected = x @ ((w - zero) * scale).T, x @ (v * scale).T, np.clip(np.rint(x / 2), -9, 6) * 2
    for result, values in zip(program(x), expected, strict=True):
        assert_close(result, values)
    formats = [each["operands"][1] for each in program.signature().matmuls]
    assert formats == ["ui4[n,k]", "f4E2M1FN[n,k]"]


def onnx_layer(seed):
    rng = np.random.default_rng(seed)
    weights = {
        "w": draw(rng, (96, 160), E4M3),
        "w_scale": draw(rng, (96, 3), F32),
        "x_scale": np.array(0.125, F32),
        "zero": np.zeros((), E4M3),
        "bias": draw(rng, 96, F32) * 1000,
    }
    nodes = [
        node("QuantizeLinear", "x x_scale zero", "q"),
        node("DequantizeLinear", "q x_scale zero", "left"),
        node("DequantizeLinear", "w w_scale", "right", axis=1, block_size=64),
        node("Gemm", "left right bias", "sums", transB=1),
        node("Relu", "sums", "y"),
    ]
    model = onnx_model(nodes, {"x": (F32, ["m", 160])}, {"y": (F32, ["m", 96])}, **weights)
    w, w_scale, x_scale, _, bias = wide(weights.values())
    right = w * repeated(w_scale, 1, 64, shape=w.shape)
    return model, lambda x: np.maximum(saturated(x / x_scale) * x_scale @ right.T + bias, 0)


def test_an_onnx_file_follows_the_weights_beside_it(tmp_path):
    path, x = tmp_path / "layer.onnx", draw(np.random.default_rng(5), (7, 160), F32)
    model, formula = onnx_layer(6)
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_close(fp8_iree.compile_and_run(path, x, target="cpu"), formula(x))
    cache_key = read_source(path).data
    (tmp_path / "weights").write_bytes((tmp_path / "weights").read_bytes()[::-1])
    assert read_source(path).data != cache_key
    with pytest.raises(fp8_iree.CompileError, match="weights in other files; pass its Path"):
        fp8_iree.compile(path.read_bytes(), "cpu")
    (tmp_path / "weights").unlink()
    with pytest.raises(fp8_iree.CompileError, match=r"cannot read the ONNX model: .*weights"):
        fp8_iree.compile(path, "cpu")


def test_an_onnx_layer_with_a_dynamic_size_is_one_kernel():
    explanation = fp8_iree.explain(onnx_layer(7)[0].SerializeToString(), "gfx950")
    assert "mfma" in explanation
    assert "?x96x160" in explanation
    assert "arith.addf, arith.cmpf, arith.select" in explanation


@pytest.mark.parametrize("form", ["onnx", "dense", "dense_resource"])
def test_weights_are_never_printed(form, monkeypatch):
    source = onnx_layer(8)[0].SerializeToString()
    if form != "onnx":
        data, type = bytes(range(256)).hex() * 64, "tensor<128x128xf8E4M3FN>"
        value = f'dense<"0x{data}">' if form == "dense" else "dense_resource<w>"
        body = f"%w = arith.constant {value} : {type} return %w : {type}"
        text = f"func.func @f() -> {type} {{ {body} }}"
        text += f'{{-# dialect_resources: {{ builtin: {{ w: "0x40000000{data}" }} }} #-}}'
        source = text.encode()
    lengths = [0]

    def spy(printer):
        def printing(*arguments, **options):
            lengths.append(len(text := printer(*arguments, **options)))
            return text

        return printing

    for owner, name in ((ir.Attribute, "__str__"), (ir.Operation, "get_asm")):
        monkeypatch.setattr(owner, name, spy(getattr(owner, name)))
    driver.compile(source, "weights", Options(find_target("sm_89")))
    assert 0 < max(lengths) < 4096
    # A CPU's compile pauses as text, for `keep-subnormals`, so there only the bytes are checked.
    program = fp8_iree.Program(driver.compile(source, "weights", Options(Cpu("generic"))))
    assert form == "onnx" or program().tobytes().hex() == data


def test_a_backend_config_that_is_no_json_is_refused():
    source = (EXPORTS / "jax_scaled_matmul.mlir").read_text().replace('config = "{', 'config = "')
    with pytest.raises(fp8_iree.CompileError, match="cannot read the backend_config"):
        fp8_iree.explain(source, "cpu")


def test_a_damaged_onnx_model_is_refused():
    with pytest.raises(fp8_iree.CompileError, match="cannot read the ONNX model"):
        fp8_iree.compile(onnx_layer(9)[0].SerializeToString()[:-99], "cpu")


def test_a_missing_onnx_package_is_named(monkeypatch):
    source = onnx_layer(10)[0].SerializeToString()
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(errors.CompileError, match="pip install onnx"):
        driver.compile(source, "model", Options(Cpu()))


@pytest.mark.parametrize(
    ("name", "matmuls", "quantisers"), [("quantise_blocks", 0, 1), ("gated_mlp", 2, 2)]
)
def test_quantising_and_gating_leave_nothing_to_iree(name, matmuls, quantisers):
    text = fp8_iree.lower(EXPORTS / f"torch_{name}.mlir", "sm_90a", stop_after="merge")
    assert (text.count("fp8.scaled_matmul"), text.count("fp8.quantise")) == (matmuls, quantisers)
    assert "linalg." not in text


def test_a_torch_clamp_keeps_a_nan():
    x = np.ones((2, 200), BF16)
    x[1, 130] = np.nan
    codes, scales = fp8_iree.compile(EXPORTS / "torch_quantise_blocks.mlir", "cpu")(x)
    np.testing.assert_array_equal(scales, F32([[1, 1], [1, np.nan]]) / F32(448))
    assert np.isnan(codes[1, 128:].astype(F32)).all() and (codes[:, :128] == 448).all()
