"""What `torch.export` gives, compiled directly and compared with PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from frameworks import difference, to_numpy, usually
from torch import nn
from torch.export import Dim, export

import fp8_iree
import fp8_iree.torch
from fp8_iree.cli import main
from fp8_iree.torch.nn.recipes import RECIPES

pytestmark = pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def module_of(function):
    return type("Function", (nn.Module,), {"forward": lambda _, *xs: function(*xs)})()


def assert_agrees(result, expected, **tolerances):
    assert difference(result, to_numpy(expected), **tolerances) is None


def fp8(*shape):
    return torch.randn(shape).to(torch.float8_e4m3fn)


@pytest.mark.parametrize("recipe", usually(["int4-weights"], RECIPES))
def test_a_quantised_layer_gives_what_it_gives_in_pytorch_at_any_number_of_rows(recipe):
    layer = fp8_iree.torch.quantize_model(nn.Linear(256, 48).bfloat16(), recipe)
    x = torch.randn(2, 7, 256).bfloat16()
    exported = export(layer, (x,), dynamic_shapes=({1: Dim.DYNAMIC},))
    program = fp8_iree.compile(exported, "cpu")
    for rows in (x, x[:, :1].contiguous()):
        assert_agrees(program(rows), layer(rows))
    report = fp8_iree.explain(exported, "gfx942")
    assert "mfma" in report and "left to IREE" not in report


def test_scaled_mm_and_scaled_grouped_mm_read_their_operands_as_stored():
    def products(x, w, experts, rows, columns, ends):
        plain = fp8_iree.torch.scaled_mm(x, w.t(), rows, columns[:1], None, None, torch.half, True)
        return plain, fp8_iree.torch.scaled_grouped_mm(x, experts.mT, rows[:, 0], columns, ends)

    scales, ends = (torch.rand(24, 1), torch.rand(3, 32)), torch.tensor([5, 5, 24]).int()
    inputs = fp8(24, 64), fp8(32, 64), fp8(3, 32, 64), *scales, ends
    exported = export(module_of(products), inputs)
    results = fp8_iree.compile_and_run(exported, *inputs, target="cpu")
    for result, expected in zip(results, products(*inputs), strict=True):
        assert_agrees(result, expected)
    report = fp8_iree.explain(exported, "sm_89")
    assert report.count("f8E4M3FN[m,k]") == 2 and report.count("n,k]") == 2
    assert report.count("fast") == 1


class Block(nn.Module):
    """A layer with enough ops to share its code."""

    def __init__(self, in_place):
        super().__init__()
        self.in_place, self.linear = in_place, nn.Linear(32, 32)

    def forward(self, x):
        y = self.linear(x)
        for _ in range(16):
            y = y * 0.75 + 0.125
        return x.add_(y) if self.in_place else x + y


@pytest.mark.parametrize("in_place", usually([False], [True]))
def test_equal_layers_share_their_code_but_not_their_weights(in_place):
    model = nn.Sequential(nn.Tanh(), *(Block(in_place) for _ in range(4)))
    x = torch.randn(5, 32)
    exported = export(model, (x,), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert_agrees(fp8_iree.compile_and_run(exported, x, target="cpu"), model(x), atol=1e-4)
    assert fp8_iree.explain(exported, "cpu").count("matmul at") == (4 if in_place else 1)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(300), persistent=False)
        self.register_buffer("seen", torch.zeros(3, dtype=torch.bool))
        self.offset = torch.arange(300.0).bfloat16()

    def forward(self, x, times=2):
        self.total += x * times
        self.seen |= x[:3] > 0
        return {"total": self.total + self.offset, "nothing": None, "seen": self.seen.clone()}


@pytest.mark.parametrize("is_functional", [False, True])
def test_buffers_keep_their_values_between_calls_and_functions(is_functional):
    model, x = Counter(), torch.randn(300)
    functions = {"twice": export(model, (x,)), "thrice": export(model, (x, 3))}
    if is_functional:
        functions = {name: program.run_decompositions() for name, program in functions.items()}
    program = fp8_iree.compile(functions, "cpu")
    for name, times, sign in (("twice", 2, 1), ("thrice", 3, -1), ("twice", 2, 0)):
        expected = model(x * sign, times)
        total, seen = program(x * sign, function=name)
        assert_agrees(total, expected["total"], atol=1e-5)
        assert_agrees(seen, expected["seen"])


def test_functions_that_differ_only_inside_a_region_stay_apart():
    def exported(function):
        with torch.enable_grad():
            return export(module_of(torch.no_grad()(function)), (x,))

    x = torch.randn(4)
    program = fp8_iree.compile({"abs": exported(lambda x: x.abs()), "neg": exported(lambda x: -x)})
    assert_agrees(program(x, function="abs"), x.abs())
    assert_agrees(program(x, function="neg"), -x)


def test_sizes_that_the_export_rules_out_are_refused():
    rows = Dim("rows", min=3, max=9)
    function = module_of(lambda x, pairs: x + pairs.view(-1, 2).sum(1))
    shapes = (({0: rows}, {0: 2 * rows}),)
    program = fp8_iree.compile(
        export(function, (torch.ones(4), torch.ones(8)), None, dynamic_shapes=shapes), "cpu"
    )
    assert program(torch.ones(9), torch.ones(18)).tolist() == [3] * 9
    for sizes, message in (((2, 4), "at least 3"), ((10, 20), "at most 9"), ((4, 9), "not fit")):
        with pytest.raises(fp8_iree.ArgumentError, match=message):
            program(*map(torch.ones, sizes))


def test_weights_can_stay_outside_and_new_ones_need_no_compiler(tmp_path, monkeypatch):
    x, file = torch.randn(4, 256).bfloat16(), tmp_path / "weights.safetensors"
    for is_first in (True, False):
        model = fp8_iree.torch.quantize_model(nn.Sequential(nn.Linear(256, 512)).bfloat16())
        expected = model(x)
        if not is_first:
            monkeypatch.setattr("fp8_iree.compiler.workers.run", None)
            monkeypatch.setattr("fp8_iree.torch.exporting.module.bytecode", None)
        program = fp8_iree.compile(export(model, (x,)), "cpu", save_parameters=file)
        assert_agrees(program(x), expected)
    program.save(tmp_path / "model.vmfb")
    assert (tmp_path / "model.vmfb").stat().st_size < 256 * 512
    assert safetensors.torch.load_file(file).keys() == {"0.weight", "0.weight_scale", "0.bias"}


def test_a_compile_that_fails_leaves_the_saved_weights_alone(tmp_path):
    (file := tmp_path / "weights.safetensors").write_bytes(b"an earlier model's")
    program = export(nn.Linear(64, 64), (torch.ones(1, 64),))
    with pytest.raises(fp8_iree.CompileError, match="iree-compile failed"):
        fp8_iree.compile(program, "cpu", save_parameters=file, iree_flags=["--iree-no-such-flag"])
    assert file.read_bytes() == b"an earlier model's"


def test_the_command_line_runs_a_pt2_file_whose_result_class_it_lacks(tmp_path):
    save = """if True:
        import dataclasses, numpy, torch, fp8_iree.torch
        @dataclasses.dataclass
        class Result:
            y: torch.Tensor
        torch.export.register_dataclass(Result, serialized_type_name="mine.Result")
        class Model(torch.nn.Sequential):
            def forward(self, x):
                return Result(super().forward(x))
        model = fp8_iree.torch.quantize_model(Model(torch.nn.Linear(64, 32), torch.nn.GELU()))
        x, shapes = torch.randn(3, 64), ({0: torch.export.Dim.DYNAMIC},)
        torch.export.save(torch.export.export(model, (x[:2],), dynamic_shapes=shapes), "model.pt2")
        numpy.save("x.npy", x), numpy.save("expected.npy", model(x).y)
    """
    subprocess.run([sys.executable, "-c", save], cwd=tmp_path, check=True)
    model, x, y = (str(tmp_path / name) for name in ("model.pt2", "x.npy", "y.npy"))
    outside = "--save-parameters", str(tmp_path / "weights.safetensors")
    assert main(["run", model, x, "-o", y, "--target", "cpu", *outside]) == 0
    assert difference(np.load(y), np.load(tmp_path / "expected.npy"), atol=1e-5) is None


@pytest.mark.parametrize(
    ("program", "options", "message"),
    [
        (lambda x: export(module_of(torch.Tensor.relu_), (x,)), {}, "changed in place"),
        (lambda x: export(nn.Linear(4, 4).to("meta"), (x.to("meta"),)), {}, "meta tensor"),
        (lambda x: {"main": nn.ReLU()}, {}, "must name what torch.export.export gives, not ReLU"),
        (lambda x: export(nn.ReLU(), (x,)), {"save_parameters": "w.bin"}, ".safetensors file"),
        (lambda x: "module {}", {"save_parameters": "w.safetensors"}, "needs what torch.export"),
    ],
)
def test_what_cannot_be_compiled_is_explained(program, options, message):
    with pytest.raises(fp8_iree.CompileError, match=message):
        fp8_iree.compile(program(torch.ones(4)), "cpu", **options)
