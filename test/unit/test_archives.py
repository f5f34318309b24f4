"""Parameters mean what their file says, keep their names, and do not depend on their source."""

import json
import os
import struct

import ml_dtypes
import numpy as np
import pytest
from iree import runtime

import fp8_iree
from fp8_iree import ArgumentError, LoadError
from fp8_iree.cli import main
from fp8_iree.runtime import parameters
from fp8_iree.runtime.signature import Parameter, ValueType

W = np.arange(6, dtype=np.float32).reshape(2, 3)


def read(path, element, shape=(2, 3)):
    wanted = Parameter("model", "w", ValueType(element, shape))
    return parameters.find([wanted], path)[wanted].tobytes()


def safetensors(path, *tensors):
    """Each tensor is its key, its stated type, its shape and its bytes."""
    header, data = {}, b""
    for key, dtype, shape, content in tensors:
        span = [len(data), len(data := data + content)]
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    path = path / "w.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def gguf(path, type, shape, content):
    def string(text):
        return struct.pack("<Q", len(text)) + text

    header = b"GGUF" + struct.pack("<IQQ", 3, 2, 2)
    header += string(b"tokens") + struct.pack("<IIQ", 9, 8, 2) + string(b"a") + string(b"\xff")
    header += string(b"general.alignment") + struct.pack("<II", 4, 256)
    header += string(b"of a later type") + struct.pack("<IQIQ", 1, 4, 999, 0)
    header += string(b"w") + struct.pack("<IQQIQ", 2, *shape[::-1], type, 256)
    path = path / "w.gguf"
    path.write_bytes(header.ljust(512, b"\0") + content)
    return path


def irpa(path, array):
    index = runtime.ParameterIndex()
    runtime.parameter_index_add_numpy_ndarray(index, "w", array)
    index.create_archive_file(str(path / "w.irpa"))
    return path / "w.irpa"


def returning(*names):
    """A program that returns its parameters, each of which is given as its scope and its key."""
    type, lines = "tensor<2x3xf32>", []
    for number, name in enumerate(names):
        literal = "::".join(
            '"' + "".join(f"\\{byte:02X}" for byte in part.encode()) + '"' for part in name
        )
        lines.append(f"util.global private @w{number} = #flow.parameter.named<{literal}> : {type}")
    types = ", ".join([type] * len(names))
    lines.append(f"func.func @main() -> ({types}) {{")
    lines += [f"%{n} = util.global.load @w{n} : {type}" for n in range(len(names))]
    lines.append(f"return {', '.join(f'%{n}' for n in range(len(names)))} : {types} }}")
    return "\n".join(lines)


def test_each_dtype_that_pytorch_saves_is_taken_as_that_dtype_alone(tmp_path):
    torch, save_file = (
        pytest.importorskip("torch"),
        pytest.importorskip("safetensors.torch").save_file,
    )
    elements = {
        "float8_e4m3fn": "f8E4M3FN",
        "float8_e4m3fnuz": "f8E4M3FNUZ",
        "float8_e5m2": "f8E5M2",
        "float8_e5m2fnuz": "f8E5M2FNUZ",
        "float8_e8m0fnu": "f8E8M0FNU",
        "float16": "f16",
        "bfloat16": "bf16",
        "float32": "f32",
        "float64": "f64",
        "bool": "i1",
        "complex64": None,
    }
    path = tmp_path / "w.safetensors"
    for name, saved in elements.items():
        tensor = torch.from_numpy(W).to(getattr(torch, name))
        save_file({"w": tensor}, path)
        for wanted in filter(None, [*elements.values(), "i64"]):
            if wanted == saved:
                assert read(path, wanted) == tensor.view(torch.uint8).numpy().tobytes()
            else:
                with pytest.raises(ArgumentError, match=f"must be tensor<2x3x{wanted}>, but in"):
                    read(path, wanted)


def test_packed_e2m1_is_unpacked_or_taken_as_bytes(tmp_path):
    path = safetensors(tmp_path, ("w", "F4", [2, 2], b"\x21\xf7"))
    codes = np.frombuffer(read(path, "f4E2M1FN", (2, 2)), ml_dtypes.float4_e2m1fn)
    assert codes.tolist() == [0.5, 1, 6, -6]
    assert read(path, "i8", (2, 1)) == b"\x21\xf7"
    for element, shape in [("i4", (2, 2)), ("f8E4M3FN", (2, 1)), ("f4E2M1FN", (1, 4))]:
        with pytest.raises(ArgumentError, match=r"of shape \(2, 2\)"):
            read(path, element, shape)


def test_a_dtype_that_we_lack_matters_only_if_the_program_names_it(tmp_path):
    path = safetensors(tmp_path, ("w", "C64", [2, 3], bytes(48)))
    with pytest.raises(ArgumentError, match="is C64"):
        read(path, "i64")
    path = safetensors(tmp_path, ("x", "C64", [1], bytes(8)), ("w", "F32", [2, 3], W.tobytes()))
    assert read(path, "f32") == W.tobytes()
    with pytest.raises(LoadError, match="F8_E3M4"):
        read(safetensors(tmp_path, ("w", "F8_E3M4", [2, 3], bytes(6))), "i8")


def test_four_bit_integers_are_not_read_from_floats():
    assert read({"w": np.uint8([1, 2, 3])}, "i4") == b"\1\2\3"
    with pytest.raises(ArgumentError, match="is float8_e5m2"):
        read({"w": np.ones(3, ml_dtypes.float8_e5m2)}, "i4")


def test_gguf_states_types_and_shapes(tmp_path):
    content = W.astype(ml_dtypes.bfloat16).tobytes()
    assert read(gguf(tmp_path, 30, (2, 3), content), "bf16") == content
    assert read(gguf(tmp_path, 8, (1, 32), bytes(range(34))), "i8", (34,)) == bytes(range(34))
    for stored, wanted, message in [
        ((1, (2, 3), content), ["bf16"], "is float16"),
        ((30, (3, 2), content), ["bf16"], r"of shape \(3, 2\)"),
        ((8, (1, 32), bytes(34)), ["f16", (17,)], "is Q8_0"),
        ((16, (2, 3), bytes(6)), ["i8"], "is GGML type 16"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            read(gguf(tmp_path, *stored), *wanted)


def test_an_irpa_that_states_a_type_is_held_to_it(tmp_path):
    assert read(irpa(tmp_path, W), "f32") == W.tobytes()
    for array, message in [(W.astype(np.int32), "is int32"), (W.reshape(3, 2), r"\(3, 2\)")]:
        with pytest.raises(ArgumentError, match=message):
            read(irpa(tmp_path, array), "f32")


WRITERS = {
    "safetensors": lambda path, w: safetensors(path, ("w", "F32", w.shape, w.tobytes())),
    "gguf": lambda path, w: gguf(path, 0, w.shape, w.tobytes()),
    "irpa": irpa,
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_cut_archive_is_refused(write, tmp_path):
    path = write(tmp_path, W)
    end = path.read_bytes().index(W.tobytes()) + W.nbytes
    for size in reversed(range(end)):
        os.truncate(path, size)
        with pytest.raises(LoadError, match=r"w\.[a-z]+ is damaged"):
            read(path, "f32")


@pytest.mark.parametrize("name", ["safetensors", "gguf"])
def test_damage_anywhere_in_a_header_gives_our_error(name, tmp_path):
    path, refused = WRITERS[name](tmp_path, W), 0
    whole = path.read_bytes()
    for at in range(200):
        for byte in b"\0-9\x7f":
            path.write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
            try:
                read(path, "f32")
            except (LoadError, ArgumentError):
                refused += 1
    assert refused > 200


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_program_does_not_depend_on_its_file(write, tmp_path):
    path = write(tmp_path, W)
    first, second = (fp8_iree.compile(returning(("", "w")), "cpu", parameters=path) for _ in "ab")
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    np.testing.assert_array_equal(first(), W)
    os.truncate(path, 0)
    np.testing.assert_array_equal([first(), second()], [W, W])


def test_a_program_does_not_depend_on_its_arrays():
    given = {"w": W.copy(), "unused": [[1], [2, 3]]}
    program = fp8_iree.compile(returning(("", "w")), "cpu", parameters=given)
    for _ in "before the first call", "after it":
        given["w"] += 1
        np.testing.assert_array_equal(program(), W)


def test_names_stay_text(tmp_path):
    keys = ["a\\41", "aA", "b\\", 'c"', 'd"::"e', 'f", {g}> : h', "i\nj\t", "é%41\\\\n"]
    names = [*((key,) for key in keys), ("s\\41", "k"), ('s"::"', "l"), ('s">', 'm"::"')]
    source, expected = returning(*names), [W + number for number in range(len(names))]
    tensors = [(n[-1], "F32", [2, 3], w.tobytes()) for n, w in zip(names, expected, strict=True)]
    path = safetensors(tmp_path, *tensors)
    for text in (source, fp8_iree.lower(source, "cpu", stop_after="normalise")):
        program = fp8_iree.compile(text, "cpu", parameters=path)
        found = [(p.scope, p.key) for p in program.signature().parameters]
        assert found == [("", *name)[-2:] for name in names]
        np.testing.assert_array_equal(program(), expected)
    (tmp_path / "model.mlir").write_text(source)
    words = [str(tmp_path / "model.mlir"), "--target=cpu", "--check", f"--parameters={path}"]
    assert main(["run", *words]) == 0
