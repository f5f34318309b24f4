"""Every file in samples/mlir."""

from pathlib import Path

import pytest

from fp8_iree.check import examples

SAMPLES = sorted((Path(__file__).parents[2] / "samples" / "mlir").glob("*.mlir"))
#: A default run simulates a sample on sm_90a, unless it is meant for another chip.
MEANT_FOR = {
    **dict.fromkeys(("gated", "int4_weights", "matmul_fnuz", "one_mfma"), "gfx942"),
    "mxfp4": "gfx950",
    "nvfp4": "sm_120a",
    "grouped": "sm_89",
}


def sample(path):
    mark = pytest.mark.usually("cpu", MEANT_FOR.get(path.stem, "sm_90a"))
    return pytest.param(path, id=path.stem, marks=mark)


@pytest.mark.parametrize("path", list(map(sample, SAMPLES)))
def test_sample(path, backend):
    compiled = backend.compile(path.read_text())
    signature = compiled.program.signature()
    assert not [each for each in signature.matmuls if "left_to_iree" in each]
    compiled.check(signature.name, examples.arguments(signature, dynamic_size=19))
