"""Passes from other packages: by argument, by entry point, in the cache's key, and refused."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fp8_iree

SAMPLE = Path(__file__).parents[2] / "samples" / "extension"
TOOLS = Path(sys.executable).parent
DOUBLE = """func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = arith.addf %x, %x : tensor<2xf32>
  return %y : tensor<2xf32>
}"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The sample, as a module whose name no worker has imported yet."""
    name = f"clamping_{tmp_path.name}"
    path = Path(shutil.copy(SAMPLE / "clamping.py", tmp_path / f"{name}.py"))
    monkeypatch.syspath_prepend(tmp_path)
    return path


def test_a_class_changes_the_result_and_so_does_an_edit_of_it(package):
    x = np.float32([1, 4000])
    passes = [__import__(package.stem).ClampResults]
    assert list(fp8_iree.compile_and_run(DOUBLE, x, target="cpu", passes=passes)) == [2, 1000]
    assert list(fp8_iree.compile_and_run(DOUBLE, x, target="cpu")) == [2, 8000]
    package.write_text(package.read_text().replace("1000.0", "10.0"))
    assert list(fp8_iree.compile_and_run(DOUBLE, x, target="cpu", passes=passes)) == [2, 10]


def test_an_entry_point_joins_every_compile_and_fp8_opt(package, tmp_path):
    record = tmp_path / "clamping-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: clamping\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(
        f"[fp8_iree.passes]\na = {package.stem}:ClampResults\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

    def output(*command):
        return subprocess.check_output(command, input=DOUBLE, text=True, env=environment)

    assert "--clamp-results" in output(TOOLS / "fp8-opt", "--help")
    lower = TOOLS / "fp8-iree", "lower", "-", "--target=cpu", "--stop-after=clamp-results"
    assert "arith.minimumf" in output(*lower)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('after = "import"', 'after = "tea"', "names the unknown stage 'tea'"),
        ('after = "import"', "", "must set one of 'before' and 'after'"),
        ('"clamp-results"', '"tile"', "as another stage already is"),
        ("(fp8_iree.Pass)", "", "must be a subclass of fp8_iree.Pass"),
        ("import fp8_iree", "import tea", "cannot import the pass .*No module named 'tea'"),
    ],
)
def test_a_bad_pass_is_refused(package, old, new, message):
    package.write_text(package.read_text().replace(old, new))
    with pytest.raises(fp8_iree.CompileError, match=message):
        fp8_iree.lower(DOUBLE, "cpu", passes=[f"{package.stem}:ClampResults"])


def test_a_class_that_no_worker_can_import_is_refused():
    class Local(fp8_iree.Pass):
        pass

    with pytest.raises(fp8_iree.CompileError, match="define it at the top level of a module"):
        fp8_iree.lower(DOUBLE, "cpu", passes=[Local])
