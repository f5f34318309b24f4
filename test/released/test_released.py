"""What version 0.1.0 stored still opens whole. test_checkpoints.py loads its state dicts."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fp8_iree
from fp8_iree.compiler import explanation
from fp8_iree.compiler.request import Request
from fp8_iree.runtime import hardware
from fp8_iree.runtime.signature import Signature

HERE = Path(__file__).parent
SAMPLES = HERE.parents[1] / "samples" / "mlir"


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_a_module_runs(target):
    program = fp8_iree.load(HERE / f"{target}.vmfb")
    assert program.target == target and program.signature().matmuls[0]["shape"] == "32x32x32"
    if target != "cpu" and "sm_90" not in (gpu.architecture for gpu in hardware.local_gpus()):
        pytest.skip("it loads, but this machine has no sm_90a GPU")
    ones = np.ones((32, 32), ml_dtypes.float8_e4m3fnuz).view(np.int8)
    assert (program(ones, ones, np.ones((32, 32), np.float32)) == 33).all()


def test_a_record_with_parameters_is_read():
    signature = Signature.parse("main", (HERE / "record.json").read_text())
    assert str(signature) == "main(tensor<?x64xf8E4M3FN>) -> (tensor<?x48xf32>)"
    assert list(map(str, signature.parameters)) == ["'model::layer.weight'"]
    assert "wgmma.m64" in explanation.render([signature])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("target", "samples"),
    [
        ("sm_90a", ("linear_gelu", "gated", "int4_weights", "sparse_weights", "grouped")),
        ("gfx942", ("linear_gelu", "batched")),
        ("sm_120a", ("mxfp4",)),
    ],
)
def test_tuning_files_choose_the_kernels(target, samples, tmp_path, monkeypatch):
    shutil.copytree(HERE / "tuning", tmp_path / "tuning")
    monkeypatch.setenv("FP8_IREE_CACHE", str(tmp_path))
    requests = (Request.of(SAMPLES / f"{sample}.mlir", target, None, {}) for sample in samples)
    functions = (function for request in requests for function in explanation.signatures(request))
    chosen = {m["key"]: m["kernels"][0]["config"] for f in functions for m in f.matmuls}
    records = [json.loads(path.read_bytes()) for path in HERE.glob(f"tuning/{target}-*/*.json")]
    assert chosen == {record["problem"]: record["config"] for record in records}


def test_sparse_arrays_keep_their_meaning():
    stored = np.load(HERE / "sparse.npz")
    values = stored["values"].view(ml_dtypes.float8_e4m3fn)
    dense = fp8_iree.expand_2to4(values, stored["metadata"])
    assert (dense.astype(np.float32) == stored["dense"]).all()
    assert (fp8_iree.compress_2to4(dense)[1] == stored["metadata"]).all()
