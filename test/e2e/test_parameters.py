"""Weights that a program names as IREE parameters."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from iree import runtime

import fp8_iree
from fp8_iree import cli

PROGRAM = r"""
util.global private @w = #flow.parameter.named<"model"::"layer.weight"> : tensor<64x48xf8E4M3FN>
util.global private @c = #stream.parameter.named<"offsets \C3\A9%41"> : tensor<16x48xf32>
func.func @main(%x: tensor<16x64xf8E4M3FN>) -> tensor<16x48xf32> {
  %w = util.global.load @w : tensor<64x48xf8E4M3FN>
  %c = util.global.load @c : tensor<16x48xf32>
  %sums = linalg.matmul ins(%x, %w : tensor<16x64xf8E4M3FN>, tensor<64x48xf8E4M3FN>)
                        outs(%c : tensor<16x48xf32>) -> tensor<16x48xf32>
  return %sums : tensor<16x48xf32>
}
"""
X, W, C = (
    np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32)
    for shape in [(16, 64), (64, 48), (16, 48)]
)
EXPECTED = X.astype(np.float64) @ W + C
X, W = (each.astype(ml_dtypes.float8_e4m3fn) for each in (X, W))
WEIGHTS = {"layer.weight": W, "offsets é%41": C}


def irpa(path, weights):
    index = runtime.ParameterIndex()
    for key, array in weights.items():
        index.add_buffer(key, array.reshape(-1).view(np.uint8))
    index.create_archive_file(str(path))
    return path


def safetensors(path, weights):
    names = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float32": "F32"}
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for key, array in weights.items():
        span = [len(data), len(data := data + array.tobytes())]
        header[key] = {"dtype": names[array.dtype.name], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


@pytest.mark.usually("cpu", "sm_90a")
def test_parameters_come_from_archives_and_arrays(backend, tmp_path):
    backend.compile(PROGRAM)
    first, second = ({key: array} for key, array in WEIGHTS.items())
    for parameters in (
        irpa(tmp_path / "all.irpa", WEIGHTS),
        str(safetensors(tmp_path / "all.safetensors", WEIGHTS)),
        [{"model": irpa(tmp_path / "model.irpa", first)}, second],
    ):
        where = {"target": backend.target, "device": backend.device}
        result = fp8_iree.compile_and_run(PROGRAM, X, parameters=parameters, **where)
        np.testing.assert_array_equal(result, EXPECTED)


@pytest.mark.targets("cpu")
def test_the_command_line_runs_and_checks_with_parameters(backend, tmp_path, capsys):
    source, module = tmp_path / "layer.mlir", tmp_path / "layer.vmfb"
    source.write_text(PROGRAM)
    flag = f"--parameters={safetensors(tmp_path / 'all.safetensors', WEIGHTS)}"
    assert cli.main(["run", str(source), "--target=cpu", "--check", flag]) == 0
    assert "check: result 0" in capsys.readouterr().out

    backend.compile(PROGRAM).program.save(module)
    np.save(tmp_path / "x.npy", X.view(np.uint8))
    run = ["run", str(module), str(tmp_path / "x.npy"), "-o", str(tmp_path / "y.npy")]
    scoped = [f"--parameters={scope}={tmp_path / 'all.safetensors'}" for scope in ("model", "")]
    assert cli.main([*run, *scoped]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), EXPECTED)
    assert cli.main(run) == 1
    assert "needs the parameter 'model::layer.weight'" in capsys.readouterr().err


@pytest.mark.targets("cpu")
def test_parameters_that_do_not_fit_are_refused(backend, tmp_path):
    def changed(weight):
        return WEIGHTS | {"layer.weight": weight}

    good = irpa(tmp_path / "good.irpa", WEIGHTS)
    (tmp_path / "cut.irpa").write_bytes(good.read_bytes()[:200])
    for parameters, message in [
        (irpa(tmp_path / "long.irpa", changed(np.tile(W, 2))), "has 6144 bytes, not 3072"),
        (safetensors(tmp_path / "a.safetensors", changed(W.T)), "of shape (48, 64)"),
        (safetensors(tmp_path / "b.safetensors", changed(W.astype("float8_e5m2"))), "float8_e5m2"),
        ({"other": good}, "which was not given"),
        ([good, WEIGHTS], "good.irpa and in the given arrays"),
        (tmp_path / "cut.irpa", "is damaged"),
        (tmp_path / "absent.irpa", "cannot read"),
        (tmp_path / "weights.npy", "is no parameter archive"),
        (7, "not int"),
    ]:
        with pytest.raises(fp8_iree.Error, match=re.escape(message)):
            fp8_iree.compile(PROGRAM, backend.target, parameters=parameters)
