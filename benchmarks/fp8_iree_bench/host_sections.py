"""The benchmark's measurements that need no GPU."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np

from compiler_plugin.layers import (
    Layer,
    Matmul,
)
from fp8_iree import api
from fp8_iree.compiler.layers import layer_source
from fp8_iree.errors import Error
from fp8_iree.measure.tables import Row
from fp8_iree.runtime import arrays
from fp8_iree_bench.cases import Case

_TIME_A_COMPILE = """
import pathlib, sys, time, fp8_iree
start = time.perf_counter()
fp8_iree.compile(pathlib.Path(sys.argv[1]), sys.argv[2])
print(time.perf_counter() - start)
"""

_F32_MATMUL = """
!matrix = tensor<1024x1024xf32>
func.func @main(%a: !matrix, %b: !matrix) -> !matrix {
  %zeros = arith.constant dense<0.0> : !matrix
  %c = linalg.matmul ins(%a, %b : !matrix, !matrix) outs(%zeros : !matrix) -> !matrix
  return %c : !matrix
}
"""

_LAYER = """
!codes = tensor<1024x1024xf8E4M3FN>
!sums = tensor<1024x1024xf32>
func.func private @layer(%x: !codes, %w: !codes) -> !codes {
  %zeros = arith.constant dense<0.0> : !sums
  %sums = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (m, k)>,
      affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : !codes, !codes) outs(%zeros : !sums) -> !sums
  %active = math.tanh %sums : !sums
  %y = arith.truncf %active : !sums to !codes
  return %y : !codes
}
"""


def compile_times(target: str | None) -> Iterator[Row]:
    """Milliseconds for `compile` in a new process, with an empty cache and then with a full one."""
    square = Case((4096, 4096, 4096), "row-precise")
    for label, case in {
        "row scales": square,
        "block scales": replace(square, form="block"),
        "row scales, bias, GELU": replace(square, gelu="tanh"),
        "row scales, dynamic M": replace(square, dynamic_m=True),
    }.items():
        yield {"program": label} | _time_a_compile(layer_source(case.layer), target)
    for layers in (10, 100):
        yield {"program": f"{layers} equal layers"} | _time_a_compile(_chain(layers), target)


def _time_a_compile(program: bytes, target: str | None) -> Row:
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory) / "program.mlir"
        source.write_bytes(program)
        command = [sys.executable, "-c", _TIME_A_COMPILE, str(source), target or "sm_90a"]
        environment = os.environ | {"FP8_IREE_CACHE": directory}
        cold, hit = (1e3 * float(subprocess.check_output(command, env=environment)) for _ in "12")
    return {"cold_ms": cold, "hit_ms": hit}


def _chain(layers: int) -> bytes:
    """A program of equal layers in sequence, each with weights of its own."""
    weights = "".join(f", %w{i}: !codes" for i in range(layers))
    call = "%x{1} = call @layer(%x{0}, %w{0}) : (!codes, !codes) -> !codes\n"
    body = "".join(call.format(i, i + 1) for i in range(layers)) + f"return %x{layers} : !codes"
    main = f"func.func @main(%x0: !codes{weights}) -> !codes {{ {body} }}"
    return (_LAYER + main).encode()


def cpu_times(target: str | None) -> Iterator[Row]:
    """The CPU target at 1024^3, beside IREE's f32 matmul of the same values."""
    size = 1024
    a, b = np.random.default_rng(0).normal(size=(2, size, size)).astype(ml_dtypes.float8_e4m3fn)
    one = np.ones((), np.float32)
    contenders = {
        "ours_ms": (layer_source(Layer.of([size] * 3, Matmul.of("tensor"))), (a, b, one, one)),
        "f32_ms": (_F32_MATMUL.encode(), (a.astype(np.float32), b.T.astype(np.float32))),
    }
    exact = a.astype(np.float64) @ b.T.astype(np.float64)
    row: Row = {}
    for name, (source, inputs) in contenders.items():
        program = api.compile(source, "cpu")
        resident = [arrays.to_device(array, "cpu") for array in inputs]
        out = arrays.empty((size, size), np.float32, "cpu")
        walls = []
        for _ in range(15):
            start = time.perf_counter()
            program(*resident, out=out)
            walls.append((time.perf_counter() - start) * 1e3)
        if not np.allclose(out.to_host(), exact, rtol=1e-5, atol=1e-3):
            raise Error(f"the result behind {name} is wrong")
        row[name] = statistics.median(walls)
    yield row | {"ratio": row["ours_ms"] / row["f32_ms"]}
