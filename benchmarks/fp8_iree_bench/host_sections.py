"""The benchmark's measurements that need no GPU."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np

from compiler_plugin.layers import Layer, Matmul
from fp8_iree import api
from fp8_iree.compiler import workers
from fp8_iree.compiler.layers import layer_source
from fp8_iree.errors import Error
from fp8_iree.measure.tables import Row
from fp8_iree.runtime import arrays
from fp8_iree_bench.cases import Case
from fp8_iree_bench.processes import seconds_and_mib

_MODEL = """
import torch, fp8_iree.torch
from fp8_iree_bench.decoding import float_model, quantised
"""
_SMOLLM2 = _MODEL + "program = fp8_iree.torch.export_decoder(quantised(float_model()))"
_SMALL_LLAMA = f"""{_MODEL}
model = quantised(float_model(num_hidden_layers=2, vocab_size=512, use_cache=False))
shapes = [{{1: torch.export.Dim.DYNAMIC}}]
program = torch.export.export(model, (torch.arange(8)[None],), dynamic_shapes=shapes)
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
    cases = {
        "row scales": square,
        "block scales": replace(square, form="block"),
        "row scales, bias, GELU": replace(square, gelu="tanh"),
        "row scales, dynamic M": replace(square, dynamic_m=True),
    }
    sources = {label: layer_source(case.layer) for label, case in cases.items()}
    sources |= {f"{layers} equal layers": _chain(layers) for layers in (10, 100)}
    sources |= {"40 shapes": _shapes(40), "100 MB of weights": workers.run(f"{__name__}:_weights")}
    for label, source in sources.items():
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(source)
            program = f"program = pathlib.Path({file.name!r})"
            yield {"program": label} | _time_a_call("compile", program, target)
    yield {"program": "explain, 2-layer Llama"} | _time_a_call("explain", _SMALL_LLAMA, target)
    yield {"program": "SmolLM2-135M"} | _time_a_call("compile", _SMOLLM2, target)


def _time_a_call(function: str, program: str, target: str | None) -> Row:
    """The times of a first and a second process, and the peak of the first or of its compiler."""
    setup = f"import pathlib, fp8_iree\n{program}"
    call = f"fp8_iree.{function}(program, {target or 'sm_90a'!r})"
    with tempfile.TemporaryDirectory() as folder:
        (cold, peak), (hit, _) = (seconds_and_mib(setup, call, folder) for _ in range(2))
    return {"cold_ms": 1e3 * cold, "hit_ms": 1e3 * hit, "peak_mib": peak}


def _matmul(name: str, m: int, n: int, k: int, is_constant: bool = False) -> str:
    """A function of one FP8 matmul. Its weights are an argument, or else a constant."""
    x, w, y = f"tensor<{m}x{k}xf8E4M3FN>", f"tensor<{n}x{k}xf8E4M3FN>", f"tensor<{m}x{n}xf32>"
    argument, constant = f", %w: {w}", f"%w = arith.constant dense<0.0> : {w}"
    return f"""func.func @{name}(%x: {x}{argument * (not is_constant)}) -> {y} {{
      {constant * is_constant}
      %zeros = arith.constant dense<0.0> : {y}
      %y = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (m, k)>,
          affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
          ins(%x, %w : {x}, {w}) outs(%zeros : {y}) -> {y}
      return %y : {y}
    }}"""


def _shapes(count: int) -> bytes:
    sizes = ((64 * (n % 5 + 1), 512 + 256 * n, 1024 + 128 * (n % 7)) for n in range(count))
    return "".join(_matmul(f"f{n}", *shape) for n, shape in enumerate(sizes)).encode()


def _weights() -> bytes:
    """The bytecode of four matmuls, each with 25 MB of weights. This needs the compiler."""
    from iree.compiler import ir

    from compiler_plugin import parsing
    from compiler_plugin.ir import ops

    text = "".join(_matmul(f"f{n}", 16, 5000, 5000, is_constant=True) for n in range(4))
    with parsing.parsed(text.encode(), "weights") as module:
        for op in ops.walk(module, "arith.constant")[::2]:
            codes = np.random.default_rng().integers(100, size=5000 * 5000, dtype=np.uint8)
            resource = ir.DenseResourceElementsAttr.get_from_buffer(codes, "w", op.result.type)
            op.attributes["value"] = resource
        return parsing.to_bytecode(module)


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
