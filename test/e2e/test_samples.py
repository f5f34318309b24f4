"""Every file in samples/mlir."""

from pathlib import Path

import pytest
from harness import FRONT_END

from fp8_iree import examples

SAMPLES = sorted((Path(__file__).parents[2] / "samples" / "mlir").glob("*.mlir"))


@FRONT_END
@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_sample(path, backend):
    compiled = backend.compile(path.read_text())
    signature = compiled.program.signature()
    assert not [each for each in signature.matmuls if "left_to_iree" in each]
    compiled.check(signature.name, examples.arguments(signature, dynamic_size=19))
