"""Has version 0.1.0 write modules, tuning files and 2:4 arrays beside this script.

Run it in a checkout of commit 7c56a0b, with `PYTHONPATH=.:python`.
"""

import os
from pathlib import Path

import ml_dtypes
import numpy as np

import fp8_iree
from compiler_plugin import driver
from compiler_plugin.options import Options
from compiler_plugin.planning import selection
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.targets import find_target
from fp8_iree import tuning_store

HERE = Path(__file__).parent
TUNED = {
    "sm_90a": ("linear_gelu", "gated", "int4_weights", "sparse_weights", "grouped"),
    "gfx942": ("linear_gelu", "batched"),
    "sm_120a": ("mxfp4",),
}

for target in ("cpu", "sm_90a"):
    options = {"cpu": "generic"} if target == "cpu" else {}
    program = fp8_iree.compile(Path("samples/mlir/matmul_fnuz.mlir"), target, **options)
    program.save(HERE / f"{target}.vmfb")

os.environ["FP8_IREE_CACHE"] = str(HERE)
for name, samples in TUNED.items():
    options = Options(find_target(name))
    for sample in samples:
        source = Path(f"samples/mlir/{sample}.mlir").read_bytes()
        for problem in driver.problems(source, sample, options):
            ranked = selection.rank(problem, options)
            config = KernelConfig.parse(ranked[len(ranked) // 2][0])
            tuning_store.save(options.target, problem.key, config, 1.0)

rng = np.random.default_rng(0)
dense = rng.integers(-8, 8, (4, 16, 4)) * (rng.random((4, 16, 4)).argsort() < 2)
dense = dense.reshape(4, 64).astype(np.float32)
values, metadata = fp8_iree.compress_2to4(dense.astype(ml_dtypes.float8_e4m3fn))
np.savez(HERE / "sparse.npz", dense=dense, values=values.view(np.uint8), metadata=metadata)
