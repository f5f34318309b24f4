"""Programs as people have them on disk, and files that are no programs."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from assembly import assemble

import fp8_iree
from compiler_plugin import parsing
from compiler_plugin.targets import find_target
from fp8_iree import CompileError
from fp8_iree.cli import main
from fp8_iree.compiler import reading

DOUBLE = """func.func @NAME(%x: tensor<2x3xf8E4M3FN>) -> tensor<2x3xf32> {
  %wide = arith.extf %x : tensor<2x3xf8E4M3FN> to tensor<2x3xf32>
  %y = arith.addf %wide, %wide : tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}
"""
MAIN = DOUBLE.replace("NAME", "main")
CALLS_ITSELF = b"""func.func @f() { call @g() : () -> () return }
func.func @g() { call @f() : () -> () return }"""
X = np.arange(6).reshape(2, 3).astype(ml_dtypes.float8_e4m3fn)
DOUBLED = [[0, 2, 4], [6, 8, 10]]


def bytecode(text):
    with parsing.parsed(text.encode(), "program") as module:
        return parsing.to_bytecode(module)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: ("\ufeff// größe 倍\n" + text).replace("\n", "\r\n").encode(),
        lambda text: f"module @m {{ {text} {DOUBLE.replace('NAME', 'other')} }}".encode(),
        lambda text: f"// größe {'(' * 512}\n{text}".encode("latin-1"),
        bytecode,
    ],
    ids=["windows", "two_functions_in_a_module", "latin_1_comment_of_brackets", "bytecode"],
)
def test_a_path_with_spaces_and_a_fortran_array(encode, tmp_path):
    program, given, made = (tmp_path / f"my {name}" for name in ("model.mlir", "x.npy", "y.npy"))
    program.write_bytes(encode(MAIN))
    np.save(given, np.asfortranarray(X))
    assert main(["run", str(program), str(given), "--target", "cpu", "-o", str(made)]) == 0
    np.testing.assert_array_equal(np.load(made), DOUBLED)


def test_latin_1_in_a_location_and_in_the_files_name(tmp_path):
    path = tmp_path / os.fsdecode("größe.mlir".encode("latin-1"))
    path.write_text(MAIN.replace("}", '} loc("größe.py":7:1)'), "latin-1")
    program = fp8_iree.compile(path, "cpu")
    np.testing.assert_array_equal(program(X), DOUBLED)
    assert program.signature().location.endswith("e.py:7:1")


def test_standard_input():
    command = [sys.executable, "-m", "fp8_iree", "run", "-", "3", "--target", "cpu"]
    assert b"[[6. 6. 6.]" in subprocess.check_output(command, input=MAIN.encode())


def test_every_file_may_be_a_pipe(capsysbinary):
    def piped(command, data, *words):
        reader, writer = os.pipe()
        os.write(writer, data)
        os.close(writer)
        assert main([command, f"/dev/fd/{reader}", *words, "-o", "-"]) == 0
        os.close(reader)
        return capsysbinary.readouterr().out

    checked = piped("run", MAIN.encode(), "3", "--target=cpu", "--check")
    loaded = piped("run", piped("compile", MAIN.encode(), "--target=cpu"), "3")
    for result in (checked, loaded):
        np.testing.assert_array_equal(np.load(io.BytesIO(result)), np.full((2, 3), 6))


def test_escapes_in_a_location_and_any_bytes_in_an_attribute():
    source = MAIN.replace("}", r'} loc("C:\\Dev\\gr\C3\B6.py":7:1)')
    source = source.replace(" {", r' attributes {model.proto = "\08\FF"} {')
    assert fp8_iree.compile(source, "cpu").signature().location == r"C:\Dev\grö.py:7:1"


def test_names_that_ptx_does_not_allow(tmp_path):
    names = ["1st", "my.layer-é", "a\\41", 'b"; %s']
    source = "".join(DOUBLE.replace("NAME", json.dumps(name, ensure_ascii=False)) for name in names)
    program = fp8_iree.compile(source, "cpu")
    for name in names:
        np.testing.assert_array_equal(program(X, function=name), DOUBLED)
    assert ".entry" in assemble(source.encode(), find_target("sm_90a"), tmp_path)


def npy():
    np.save(file := io.BytesIO(), X)
    return file.getvalue()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "<mlir>:1:1: the program has no public function"),
        (CALLS_ITSELF, "recursion, and (f calls g calls f|g calls f calls g)"),
        (MAIN[:90].encode(), "<mlir>:2:"),
        (MAIN.replace("}", r'} loc("\F6.py":1:1)').encode(), "not UTF-8"),
        (bytecode(MAIN).replace(b"program", b"pr\xf6gram"), "not UTF-8"),
        (bytecode(MAIN).replace(b"return", b"r\xe9turn"), "not UTF-8"),
        (bytecode(MAIN).replace(b"#arith", b"#\xe4rith"), "not UTF-8"),
        (MAIN.encode("utf-16"), "UTF-16 text; save it as UTF-8"),
        (npy(), "but a numpy array"),
        (b"PK\x03\x04", "but an archive, such as a compiled .vmfb"),
        (Path(sys.executable).read_bytes()[:4096], "but binary data"),
        (b"module {" * 20_000 + b"}" * 20_000, "crashed .* may nest too deeply"),
        (b"#map = affine_map<(i) -> (" + b"- " * 200_000 + b"i)>", "may nest too deeply"),
        (DOUBLE.replace("NAME", r'"\F6"').encode(), "not UTF-8"),
        (DOUBLE.replace("NAME", "__init").encode(), "needs the name '__init'"),
        (DOUBLE.replace("NAME", "f$into").encode(), r"needs the name 'f\$into'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_program_is_named(source, message):
    with pytest.raises(CompileError, match=message):
        fp8_iree.compile(source, "cpu")


def test_truncated_bytecode():
    with pytest.raises(CompileError):
        fp8_iree.compile(bytecode(MAIN)[:-20], "cpu")


@pytest.mark.parametrize(
    ("start", "gibibytes"), [(b"module", 8), (b"\x08", 2)], ids=["mlir", "onnx"]
)
def test_a_file_over_the_limit_is_refused_unread(start, gibibytes, tmp_path):
    with (tmp_path / "huge").open("w+b") as file:
        file.write(start)
        file.truncate((gibibytes << 30) + 1)
        file.seek(0)
        with pytest.raises(CompileError, match=f"at most {gibibytes} GiB"):
            reading.read_program(file)
        assert file.tell() == 1


def test_text_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(reading, "MOST_SOURCE_BYTES", 100)
    with pytest.raises(CompileError, match="may have at most"):
        fp8_iree.compile(MAIN, "cpu")


def test_an_endless_stream_is_refused(monkeypatch):
    monkeypatch.setattr(reading, "MOST_SOURCE_BYTES", 1 << 20)
    with pytest.raises(CompileError, match="may have at most"):
        fp8_iree.compile(Path("/dev/zero"), "cpu")
