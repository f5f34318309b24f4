"""`fp8-iree`, and stock IREE's tools on what it writes."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from fp8_iree import ArgumentError
from fp8_iree.check.reference import Reference
from fp8_iree.cli import main, npy, running
from fp8_iree.runtime import hardware
from fp8_iree.runtime.dtypes import MLIR_NAMES
from fp8_iree.runtime.hardware import LocalGpu

SAMPLES = Path(__file__).parents[2] / "samples" / "mlir"
TOOLS = Path(sys.executable).parent

SOURCE = """
func.func @main(%x: tensor<?xf8E5M2>, %scale: f32) -> tensor<?xbf16> {
  %c0 = arith.constant 0 : index
  %size = tensor.dim %x, %c0 : tensor<?xf8E5M2>
  %scales = tensor.splat %scale[%size] : tensor<?xf32>
  %wide = arith.extf %x : tensor<?xf8E5M2> to tensor<?xf32>
  %scaled = arith.mulf %wide, %scales : tensor<?xf32>
  %narrow = arith.truncf %scaled : tensor<?xf32> to tensor<?xbf16>
  return %narrow : tensor<?xbf16>
}
"""
X = np.array([1, -2, 6], ml_dtypes.float8_e5m2)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scale.mlir").write_text(SOURCE)

    def call(*words):
        try:
            status = main([word for each in words for word in str(each).split(" ")])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return call


def test_run_checks_random_inputs_that_follow_the_seed(cli):
    first, again, other = (cli("run scale.mlir --target cpu --check --seed", n) for n in (1, 1, 2))
    assert first[0] == 0 and "tensor<100xbf16>" in first[1] and "matches float64" in first[1]
    assert first == again != other
    assert "tensor<7xbf16>" in cli("run scale.mlir --target cpu random:7 random")[1]
    assert "[-3. -3.]" in cli("run scale.mlir --target cpu --dynamic-size 2 -- 2 -1.5")[1]


def test_check_fails_on_a_wrong_result(cli, monkeypatch):
    other = SOURCE.replace("mulf", "addf").encode()
    monkeypatch.setattr(running, "Reference", lambda *_: Reference(other))
    status, _, errors = cli("run scale.mlir --target cpu --check")
    assert status == 1 and "differs from float64" in errors


@pytest.mark.parametrize("stored", [X, X.view("u1"), X.view("i1"), X.view("V1")])
def test_fp8_comes_from_npy_files_in_any_labelling(cli, stored):
    np.save("x.npy", stored)
    assert cli("run scale.mlir --target cpu -o y.npy x.npy 0.5")[0] == 0
    assert np.load("y.npy").view(ml_dtypes.bfloat16).tolist() == [0.5, -1, 3]


@pytest.mark.parametrize(
    ("saved", "wanted", "message"),
    [
        ("float8_e5m2", "float8_e4m3fn", "has dtype float8_e5m2"),
        ("float8_e4m3fn", "float8_e5m2", "saved from another format than float8_e5m2"),
        ("bfloat16", "float16", "has dtype bfloat16"),
    ],
)
def test_a_file_of_another_format_is_not_read_as_bits(cli, saved, wanted, message):
    type = f"tensor<3x{MLIR_NAMES[np.dtype(wanted)]}>"
    Path("same.mlir").write_text(f"func.func @f(%x: {type}) -> {type} {{ return %x : {type} }}")
    np.save("x.npy", X.astype(np.float32).astype(saved))
    status, _, errors = cli("run same.mlir --target cpu x.npy")
    assert status == 1 and message in errors


def test_a_result_file_states_its_format(cli):
    for name in ("f8E4M3FNUZ", "f8E4M3FN"):
        type = f"tensor<3x{name}>"
        Path(name).write_text(f"func.func @f(%x: {type}) -> {type} {{ return %x : {type} }}")
    assert cli("run f8E4M3FNUZ --target cpu 2 -o y.npy")[0] == 0
    assert np.load("y.npy").tolist() == [0x48] * 3
    assert "[2. 2. 2.]" in cli("run f8E4M3FNUZ --target cpu y.npy")[1]
    assert "has dtype float8_e4m3fnuz" in cli("run f8E4M3FN --target cpu y.npy")[2]
    assert "does not fit" in cli("run f8E4M3FN --target cpu 1000")[2]
    assert "two results would be saved" in cli("run f8E4M3FN -o y.npy -o ./y.npy")[2]


@pytest.mark.parametrize("wanted", ["float4_e2m1fn", "float6_e2m3fn", "bool"])
def test_fp8_is_not_read_as_a_narrower_type(wanted, tmp_path):
    np.save(tmp_path / "x.npy", X.astype(np.float32).astype(ml_dtypes.float8_e4m3fn))
    with pytest.raises(ArgumentError, match="saved from another format"):
        npy.read(tmp_path / "x.npy", np.dtype(wanted))


def test_records_are_not_read_as_bits(cli):
    np.save("x.npy", np.zeros(3, [("flag", "u1")]))
    assert "has dtype [('flag'" in cli("run scale.mlir --target cpu x.npy 1")[2]


def test_the_bits_of_bf16_in_either_byte_order(tmp_path):
    for order in "<>":
        np.save(tmp_path / "x.npy", np.array([0x3F80, 0xC0C0], f"{order}u2"))
        assert npy.read(tmp_path / "x.npy", np.dtype(ml_dtypes.bfloat16)).tolist() == [1, -6]
        labelled = (tmp_path / "x.npy").read_bytes().replace(b"u2", b"V2")
        (tmp_path / "x.npy").write_bytes(labelled)
        assert npy.read(tmp_path / "x.npy", np.dtype(ml_dtypes.bfloat16)).tolist() == [1, -6]


def test_a_compiled_file_runs_here_and_in_iree_run_module(cli):
    assert cli("compile scale.mlir --target cpu -o scale.vmfb")[0] == 0
    assert "[6.]" in cli("run scale.vmfb --dynamic-size 1 2 3")[1]
    flags = ["--module=scale.vmfb", "--function=main", "--input=2xf8E5M2=1 2", "--input=4"]
    assert b"2xbf16=4 8" in subprocess.check_output([TOOLS / "iree-run-module", *flags])


def test_a_compiled_file_needs_no_target_for_the_local_gpu(cli, monkeypatch):
    assert cli("compile scale.mlir --target cpu -o scale.vmfb")[0] == 0
    monkeypatch.setattr(hardware, "local_gpus", lambda: (LocalGpu("cuda", 0, "X", "sm_990", 1),))
    assert "compiled for cpu, and cannot run on X" in cli("run scale.vmfb --device cuda")[2]


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_lowered_text_compiles_with_no_flags(target, tmp_path):
    lower = [sys.executable, "-m", "fp8_iree", "lower", "-", "--target", target]
    text = subprocess.check_output(lower, input=(SAMPLES / "matmul_fnuz.mlir").read_bytes())
    module = subprocess.check_output([TOOLS / "iree-compile", "-"], input=text)
    assert (b"wgmma" in module) == (target == "sm_90a") and b"fp8_iree" in module


def test_lower_stops_after_a_stage(cli):
    _, text, _ = cli("lower", SAMPLES / "mlp.mlir", "--target sm_90a --stop-after fuse-epilogue")
    assert text.count('"fp8.scaled_matmul"') == 2 and "linalg." not in text


def test_explain_names_the_instruction_and_what_was_fused(cli):
    words = "explain", SAMPLES / "mlp.mlir", "--target h100 --accumulate fast"
    _, text, _ = cli(*words)
    assert "wgmma.m64" in text and "arith.maximumf" in text
    records = json.loads(cli(*words, "--json")[1])["main"]
    assert [each["accumulate"] for each in records] == ["fast", "fast"]


def test_targets(cli):
    assert {"cpu", "sm_90a"} <= {line.split()[0] for line in cli("targets")[1].splitlines()}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run", "required: FILE"),
        ("explain scale.mlir --targ cpu", "unrecognized arguments"),
        ("run scale.mlir --seed -1", "not a whole number"),
        ("run absent.mlir", "cannot read absent.mlir"),
        ("run bad.mlir", "bad.mlir:1:1: "),
        ("run scale.mlir --target z80", "unknown target 'z80'"),
        ("run scale.mlir --target cpu --device abacus", "unknown device 'abacus'"),
        ("run scale.mlir --target cpu 1", "takes 2 arguments, but was given 1"),
        ("run scale.mlir --target cpu absent.npy 1", "cannot read absent.npy"),
        ("run scale.mlir --target cpu bad.mlir 1", "not a whole .npy file"),
        ("run scale.mlir --target cpu wide.npy 1", "has dtype float64"),
        ("run scale.mlir --target cpu random:2x2 1", "has shape (2, 2)"),
        ("run scale.mlir --target cpu -o a.npy -o b.npy", "once for each result"),
        ("run scale.mlir --target cpu random:2,2 1", "as in random:8x512"),
        (f"run scale.mlir --target cpu random:{10**20} 1", "cannot make tensor<?xf8E5M2>"),
        ("run scale.mlir --target cpu -o scale.mlir", "would overwrite"),
        ("run empty.vmfb", "empty.vmfb: not a whole IREE module"),
        ("run empty.vmfb --check", "need the MLIR"),
        ("compile scale.mlir --target cpu -o absent/x.vmfb", "cannot write absent/x.vmfb"),
        ("compile scale.mlir --target cpu -o scale.mlir", "would overwrite"),
        ("lower scale.mlir --stop-after tea", "unknown stage 'tea'"),
    ],
)
def test_an_error_is_one_line(cli, command, message):
    Path("bad.mlir").write_text("nonsense")
    Path("empty.vmfb").touch()
    np.save("wide.npy", np.ones(3))
    status, output, errors = cli(command)
    (line,) = errors.splitlines()
    assert status != 0 and not output
    assert line.startswith("fp8-iree: error: ") and message in line


def test_a_negative_float_keeps_its_place_among_the_inputs(cli):
    assert "[-0.5 -0.5]" in cli("run scale.mlir -25e-2 2 --dynamic-size 2 --target cpu")[1]


def test_a_check_of_groups_has_all_the_rows_in_some_group(cli, monkeypatch):
    monkeypatch.setattr(running.Program, "__call__", lambda _, *inputs: seen.extend(inputs) or 0)
    seen = []
    cli("run", SAMPLES / "grouped.mlir", "--target cpu")
    (offsets,) = (array for array in seen if array.dtype == np.int32)
    assert offsets[-1] == len(seen[0])


def test_a_lowered_program_is_run_for_the_target_that_it_names(cli):
    cli("lower", SAMPLES / "one_mfma.mlir", "--target mi300x --stop-after raise -o raised.mlir")
    assert "on gfx942" in cli("run raised.mlir --device sim")[1]


def test_an_output_keeps_its_mode_and_a_log_its_content(cli):
    (private := Path("private.mlir")).touch(0o600)
    cli("lower scale.mlir --target cpu -o private.mlir")
    assert private.stat().st_mode & 0o777 == 0o600
    with Path("log").open("a") as log:
        print("earlier", file=log, flush=True)
        cli(f"lower scale.mlir --target cpu -o /dev/fd/{log.fileno()}")
    assert Path("log").read_text() == "earlier\n" + private.read_text()


def test_only_the_matmuls_of_the_timed_function_are_tuned(cli):
    text = (SAMPLES / "one_mfma.mlir").read_text()
    other = text[text.index("func.func") :].replace("@main", "@other").replace("x32x", "x64x")
    Path("two.mlir").write_text(text + other)
    listing = cli("tune two.mlir --function other --target mi300x --list --limit 1")[1]
    assert "16x16x64" in listing and "16x16x32" not in listing
