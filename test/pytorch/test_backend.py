"""The `torch.compile` backend: where it cuts a graph, and that the results stay PyTorch's."""

import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from float_layers import BF16, assert_close
from torch import nn
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from fp8_iree import CompileError
from fp8_iree.torch import explain, quantize_model
from fp8_iree.torch.backend import compiling, cutting, nodes
from fp8_iree.torch.backend.compiling import backend

FP8, WIDTH = torch.float8_e4m3fn, 128


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(model, **how):
    """The compiled model, and the list that each of its graphs adds a report to."""
    reports = []

    def reporting(*graph, **settings):
        return backend(*graph, **settings, on_report=reports.append)

    return torch.compile(model, backend=reporting, fullgraph=True, **how), reports


def ops_of(report):
    return [op for stretch in report.fused for op in stretch.ops * stretch.count]


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(torch.rand(WIDTH) + 0.5), 0.3

    def forward(self, x):
        wide = x.float()
        scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.epsilon)
        return self.weight * (wide * scale).to(x.dtype)


class Block(nn.Module):
    def __init__(self, norm=Norm):
        super().__init__()
        self.norm = norm()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


def quantised(model, device, recipe="row"):
    return quantize_model(model.to(device, BF16), recipe)


def random(device, *rows):
    return torch.randn(*rows, WIDTH, dtype=BF16, device=device)


def on_scaled_mm(x, codes, scale):
    """A linear layer as torchao writes it, with a scale for each token."""
    x_scale = (x.abs().amax(-1, keepdim=True) / 448).float()
    x_codes = (x.float() / x_scale).clamp(-448, 448).to(FP8)
    operands = x_codes.flatten(0, -2), codes, x_scale.flatten(0, -2), scale
    return torch._scaled_mm(*operands, out_dtype=BF16).unflatten(0, x.shape[:-1])


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    named = project["entry-points"]["torch_dynamo_backends"]["fp8_iree"]
    assert EntryPoint("fp8_iree", named, "").load() is backend


def test_a_block_with_dynamic_sizes_compiles_once(device):
    model = quantised(Block(), device, "block")
    function, reports = compiled(model, dynamic=True)
    for x in (random(device, 2, 3), random(device, 5, 7)):
        assert_close(function(x) - x, model(x) - x, 5e-2)
    ((stretch,),) = (report.fused for report in reports)
    assert stretch.ops.count("fp8_iree.linear") == 3
    assert stretch.signature.arguments[0].shape[0] is None
    assert device.type != "cpu" or "rsqrt" in stretch.ops


def test_scaled_mm_with_its_quantiser_and_its_epilogue(device):
    def layer(x, codes, scale):
        return F.leaky_relu(on_scaled_mm(x, codes, scale)) + x

    codes, scale = random(device, WIDTH).to(FP8).t(), torch.rand(1, WIDTH, device=device)
    function, reports = compiled(layer, dynamic=True)
    for x in (random(device, 2, 3), random(device, 4, 9)):
        assert_close(function(x, codes, scale), layer(x, codes, scale), 1e-2)
    (report,) = reports
    assert {"amax", "_scaled_mm", "where", "add"} <= {*ops_of(report)} and not report.left


class Mixing(nn.Module):
    """Two layers with an op between them that mixes the rows, and a path around that."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("last", torch.zeros(4, WIDTH))

    def forward(self, x):
        y = self.first(x).tanh()
        result = self.second(y.flip(0)) * y + self.last
        self.last.copy_(y)
        return result, y.view(-1)


def test_inductor_computes_what_lies_between_stretches(device):
    model, x = quantised(Mixing(), device, "int8-weights"), random(device, 4)
    wanted = model(x), model(-x)
    model.last.zero_()
    (report,) = explain(model, x)
    assert [stretch.ops for stretch in report.fused] == [
        ("fp8_iree.linear", "tanh"),
        ("fp8_iree.linear", "mul", "add"),
    ]
    assert "it is no norm, quantiser or elementwise op: prims.rev, copy_" in str(report)
    for result, expected in zip(compiled(model)[0](-x), wanted[1], strict=True):
        assert_close(result, expected, 1e-2)


def test_equal_stretches_share_their_code(device):
    layers = [part for _ in range(12) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    model, x = quantised(nn.Sequential(*layers), device, "int8-weights"), random(device, 4)
    function, reports = compiled(model)
    assert_close(function(x), model(x), 2e-2)
    assert [(len(stretch.ops), stretch.count) for stretch in reports[0].fused] == [(8, 3)]


def test_gradients_are_those_of_the_eager_model(device):
    model = quantised(Block(lambda: nn.LayerNorm(WIDTH)), device)
    x, (function, reports) = random(device, 6).requires_grad_(), compiled(model)
    with torch.enable_grad():
        ours, eager = (
            torch.autograd.grad(f(x).square().sum(), (x, model.norm.weight))
            for f in (function, model)
        )
    for result, expected in zip(ours, eager, strict=True):
        assert_close(result, expected, 5e-2)
    assert ops_of(reports[0]).count("fp8_iree.linear") == 3


def test_a_stretch_that_does_not_compile_is_left_with_the_reason(device, monkeypatch):
    def failing(*_):
        raise CompileError("no such luck")

    monkeypatch.setattr(compiling, "_compile", failing)
    model, x = quantised(nn.Linear(WIDTH, WIDTH), device, "int8-weights"), random(device, 4)
    function, reports = compiled(model)
    with pytest.warns(UserWarning, match="no such luck"):
        assert torch.equal(function(x), model(x))
    assert reports[0].left == {"its stretch does not compile: no such luck": ["fp8_iree.linear"]}


def test_on_cuda_a_stretch_launches_only_our_kernels(simulate):
    torch.manual_seed(0)
    model, x = quantised(Block(), "cpu"), random("cpu", 1, 3)
    with torch.no_grad():
        wanted, cuda = model(x) - x, simulate("sm_90a")
        function, _ = compiled(model, options={"batch_invariant": True})
        assert_close(function(x) - x, wanted, 5e-2)
    assert [name.split("_")[1] for name in cuda.launched] == ["quantise", "matmul"] * 2


def test_on_cuda_a_rotary_embedding_is_an_epilogue(simulate):
    def queries(x, cos, sin):
        heads = layer(x).unflatten(-1, (2, -1)).transpose(1, 2)
        low, high = heads.chunk(2, -1)
        return heads * cos + torch.cat([-high, low], -1) * sin

    torch.manual_seed(0)
    layer = quantised(nn.Linear(WIDTH, WIDTH), "cpu")
    arguments = random("cpu", 1, 3), *torch.randn(2, 3, WIDTH // 2, dtype=BF16)
    with torch.no_grad():
        wanted, cuda = queries(*arguments), simulate("sm_90a")
        function, reports = compiled(queries)
        assert_close(function(*arguments), wanted, 2e-2)
    assert "cat" in ops_of(reports[0]) and len(cuda.launched) == 2


def test_on_cuda_the_halves_of_a_joined_weight_are_read_in_place(simulate, monkeypatch):
    def mlp(x, codes, scale, down, down_scale):
        gate, up = on_scaled_mm(x, codes.t(), scale.t()).chunk(2, -1)
        return on_scaled_mm(F.silu(gate) * up, down.t(), down_scale.t())

    torch.manual_seed(0)
    arguments = random("cpu", 3), random("cpu", 2 * WIDTH).to(FP8), torch.rand(2 * WIDTH, 1)
    arguments += tuple(tensor[:WIDTH].clone() for tensor in arguments[1:])
    cuda = simulate("sm_90a")
    cuda.cuMemcpyDtoDAsync = None
    result = compiled(mlp)[0](*arguments)
    assert sum("matmul" in name for name in cuda.launched) == 2

    def dequantising(a, b, a_scale, b_scale, out_dtype):
        """PyTorch's own op does not take row scales on every CPU."""
        return ((a.float() * a_scale) @ (b.float() * b_scale)).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", dequantising)
    assert_close(result, mlp(*arguments), 3e-2)


@pytest.mark.hardware
def test_cuda_graphs_give_the_same_bits_each_time(device):
    model = quantised(nn.Sequential(Block(), Block()), device)
    function, _ = compiled(model, mode="reduce-overhead")
    inputs = [random(device, 2, 8) for _ in range(2)]
    results = [function(x).clone() for x in inputs * 3]
    assert all(map(torch.equal, results[2:], results))
    assert_close(results[-1] - inputs[1], model(inputs[1]) - inputs[1], 5e-2)


CUTS = {
    "a transpose ends an epilogue": (lambda y: y.t().exp(), []),
    "a norm that leads nowhere": (lambda y: y.relu() / y.relu().sum(-1, True), ["relu"] * 2),
    "a wider copy that is passed on": (lambda y: y.float().cumsum(0), []),
    "a broadcast of the product": (lambda y: y + y.new_ones(3, 1, 1), []),
}


@pytest.mark.parametrize("case", CUTS)
def test_where_an_epilogue_ends(case):
    def layer(x, codes, scale):
        return after(torch._scaled_mm(x, codes, scale, scale, out_dtype=BF16))

    (after, taken), codes = CUTS[case], torch.zeros(WIDTH, WIDTH, dtype=FP8)
    casts = select_decomp_table()
    graph = make_fx(layer, casts, "fake")(codes, codes.t(), torch.ones(())).graph
    cutting.prepare(graph)
    (stretch,) = cutting.stretches(graph, ())
    names = [node.target.overloadpacket.__name__ for node in filter(nodes.computes, stretch)]
    assert names == ["_scaled_mm", *taken]


def test_a_reduction_of_one_number_is_left_to_inductor():
    (function, _), x = compiled(lambda x, scale: x * scale.max()), torch.arange(4.0)
    assert torch.equal(function(x, torch.tensor(2.0)), 2 * x)
