"""Calling programs from Python, and the errors that bad calls get."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fp8_iree
from fp8_iree import ArgumentError, CompileError, DeviceError, LoadError
from fp8_iree.runtime import hardware
from fp8_iree.runtime.hardware import LocalGpu
from fp8_iree.runtime.signature import Signature, ValueType

FP8 = ml_dtypes.float8_e4m3fn
SAMPLES = Path(__file__).parents[2] / "samples" / "mlir"

SOURCE = """
!a = tensor<?x?xf8E4M3FN>
func.func @main(%a: !a, %b: !a, %c: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %d = linalg.matmul ins(%a, %b : !a, !a) outs(%c : tensor<?x?xf32>) -> tensor<?x?xf32>
  return %d : tensor<?x?xf32>
}
func.func @add(%x: tensor<?x2xf32>, %y: tensor<?x2xf32>) -> tensor<?x2xf32> {
  %z = arith.addf %x, %y : tensor<?x2xf32>
  return %z : tensor<?x2xf32>
}
func.func @scalars(%a: i1, %b: i8, %c: i64, %d: f16, %e: bf16, %f: f32, %g: f8E5M2)
    -> (i1, i8, i64, f16, bf16, f32, f8E5M2) {
  return %a, %b, %c, %d, %e, %f, %g : i1, i8, i64, f16, bf16, f32, f8E5M2
}
"""

A, B = np.arange(6).reshape(2, 3).astype(FP8), np.arange(12).reshape(3, 4).astype(FP8)
C = np.ones((2, 4), np.float32)
EXPECTED = A.astype(np.float32) @ B.astype(np.float32) + C


@pytest.fixture(scope="module")
def program():
    return fp8_iree.compile(SOURCE, "cpu")


def test_strided_and_byte_swapped_arguments_equal_their_copies(program):
    strided = np.repeat(B, 2, axis=1)[:, ::2]
    result = program(np.asfortranarray(A), strided, C.astype(">f4"))
    np.testing.assert_array_equal(result, EXPECTED)


def test_results_stay_on_the_device_with_the_arguments(program):
    result = program(fp8_iree.to_device(A, "cpu"), B, C)
    assert isinstance(result, fp8_iree.DeviceArray)
    np.testing.assert_array_equal(program(A, B, result).to_host(), 2 * EXPECTED - C)


@pytest.mark.parametrize(
    "make",
    [
        lambda: fp8_iree.empty((2, 4), np.float32, "cpu"),
        lambda: np.zeros((4, 2), "f4").T,
        lambda: np.zeros((2, 4), ">f4"),
    ],
)
def test_results_go_into_the_callers_storage(program, make):
    out = make()
    assert program(A, B, C, out=out) is out
    np.testing.assert_array_equal(np.asarray(out), EXPECTED)


def test_empty_takes_the_shapes_that_numpy_does():
    for shape in (3, (), [2, 0], np.array([2, 3])):
        assert fp8_iree.empty(shape, FP8, "cpu").to_host().shape == np.empty(shape).shape
    for shape in [(None, 2), (-2, -2), (2.0,)]:
        with pytest.raises(ArgumentError, match="a shape must be whole numbers"):
            fp8_iree.empty(shape, FP8, "cpu")


def test_scalars_keep_their_values(program):
    given = (True, -100, 2**40, 0.5, -3.0, 0.25, 1.5)
    assert program(*given, function="scalars") == given


def test_threads_share_a_program(program):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: program(A, B, C + n), range(32)))
    np.testing.assert_array_equal(results, [EXPECTED + n for n in range(32)])


def test_threads_that_make_the_first_call_together_share_its_state():
    counter = """
    util.global private mutable @calls = 0 : i32
    func.func @main() -> i32 {
      %one = arith.constant 1 : i32
      %before = util.global.load @calls : i32
      %after = arith.addi %before, %one : i32
      util.global.store %after, @calls : i32
      return %after : i32
    }"""
    program, together = fp8_iree.compile(counter, "cpu"), threading.Barrier(4)
    load = program._load
    program._load = lambda: time.sleep(0.05) or load()

    def call(_):
        together.wait()
        return program()

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(call, range(4))) == [1, 2, 3, 4]


def test_a_saved_program_loads(program, tmp_path):
    program.save(tmp_path / "saved.vmfb")
    loaded = fp8_iree.load(tmp_path / "saved.vmfb", function="add")
    np.testing.assert_array_equal(loaded(C.T, C.T), 2 * C.T)
    assert loaded.functions == program.functions


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((A, B), {}, r"<mlir>:3:1: main\(.* takes 3 arguments, but was given 2"),
        ((A, B, C.astype(np.float64)), {}, "argument 2 of main .* has dtype float64"),
        ((A.view(ml_dtypes.float8_e5m2), B, C), {}, "argument 0 .* has dtype float8_e5m2"),
        ((A, B, C[0]), {}, r"argument 2 .* has shape \(4,\)"),
        ((A, None, C), {}, "argument 1 .* has dtype object"),
        ((A, [[1], [2, 3]], C), {}, "not an array"),
        ((A, B[:2], C), {}, "<mlir>:4:8: .* along K does not match"),
        ((np.empty((2**31, 0), FP8), B[:0, :0], C), {}, r"M must be less than 2\^31"),
        ((C.T, C.T[:3]), {"function": "add"}, "<mlir>:8:8: size 0 .* does not match"),
        ((1, 300, 0, 0, 0, 0, 0), {"function": "scalars"}, "must be i8, but is 300"),
        ((1, 0, 0.5, 0, 0, 0, 0), {"function": "scalars"}, "must be i64, but is 0.5"),
        ((1, 0, 0, 0, 0, "1", 0), {"function": "scalars"}, "must be f32, but is '1'"),
        ((), {"function": "absent"}, "no function 'absent'; the module has"),
        ((A, B, C), {"out": (C, C)}, "an array for each result"),
        ((A, B, C), {"out": np.empty((4, 2), "f4")}, r"out 0 has shape \(4, 2\)"),
        ((A, B, C), {"out": np.empty((1, 1), "f4")}, "out 0|too small"),
        ((A, B, C), {"out": read_only(C)}, "out 0 .* cannot be written"),
    ],
)
def test_a_bad_call_names_its_cause(program, inputs, options, message):
    with pytest.raises(ArgumentError, match=message):
        program(*inputs, **options)
    np.testing.assert_array_equal(program(A, B, C), EXPECTED)


def test_out_may_not_be_an_argument(program):
    c = fp8_iree.to_device(C, "cpu")
    with pytest.raises(ArgumentError, match="shares memory"):
        program(A, B, c, out=c)


@pytest.mark.parametrize(
    ("mlir", "options", "message"),
    [
        ("func.func @f( {", {}, "<mlir>:1:14: expected"),
        ("", {}, "no public function"),
        ("model.mlir", {}, r"pass Path\('model.mlir'\)"),
        (Path("absent.mlir"), {}, "cannot read absent.mlir"),
        (3, {}, "must be MLIR text, bytes or a Path"),
        (SOURCE, {"target": "sm_1"}, "unknown target 'sm_1'"),
        (SOURCE, {"speed": 11}, "unknown option 'speed'"),
        (SOURCE, {"accumulate": "sloppy"}, "accumulate must be"),
        (SOURCE, {"cpu": "z80"}, "cpu must be"),
        (SOURCE, {"target": "sm_90a", "processors": 0}, "positive integer"),
        (SOURCE, {"target": "sm_90a", "config": "tile_m=7,tile_n=8,tile_k=32,stages=2"}, ":4:8: "),
    ],
)
def test_a_bad_compile_names_its_cause(mlir, options, message):
    with pytest.raises(CompileError, match=message):
        fp8_iree.compile(mlir, **{"target": "cpu"} | options)


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d[: len(d) // 2], lambda d: b"text"])
def test_a_damaged_file_is_refused(program, tmp_path, damage):
    path = tmp_path / "saved.vmfb"
    program.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(LoadError, match=r"saved\.vmfb"):
        fp8_iree.load(path)


@pytest.mark.parametrize(
    ("element", "fitting", "unfitting"),
    [
        ("i8", [-128, 255], [-129, 256, 0.5]),
        ("si8", [-128, 127], [128]),
        ("ui8", [0, 255], [-1]),
        ("f16", [0.1, 1e9, -np.inf, np.nan], []),
        ("f8E4M3FN", [460, np.nan], [500, np.inf]),
        ("f8E8M0FNU", [4], [-4]),
        ("f4E2M1FN", [-6.5], [8, np.inf, np.nan]),
    ],
)
def test_a_number_is_only_rounded(element, fitting, unfitting):
    assert list(filter(ValueType(element, ()).holds, fitting + unfitting)) == fitting


def test_a_later_format_is_refused():
    with pytest.raises(LoadError, match="format version 99"):
        Signature.parse("main", json.dumps({"version": 99}))


@pytest.mark.parametrize(
    ("gpus", "message"),
    [
        ((), "no GPU"),
        ((LocalGpu("cuda", 0, "A100", "sm_80", 108),), "for sm_90a, and cannot run on A100"),
    ],
)
def test_a_program_needs_its_own_gpu(monkeypatch, gpus, message):
    monkeypatch.setattr(hardware, "local_gpus", lambda: gpus)
    program = fp8_iree.compile(SAMPLES / "extend_fnuz.mlir", "sm_90a")
    with pytest.raises(DeviceError, match=message):
        program(np.zeros(32, np.int8))


def test_a_slow_path_warns_every_time(tmp_path):
    """The sample, summed in FP8."""
    path = tmp_path / "fp8_sum.mlir"
    path.write_text((SAMPLES / "matmul_fnuz.mlir").read_text().replace("f32", "f8E5M2"))
    for _ in ("compiled", "from the cache"):
        with pytest.warns(fp8_iree.SlowPathWarning, match=r"fp8_sum\.mlir:5:10: "):
            fp8_iree.compile(path, "sm_90a")
