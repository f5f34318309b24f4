"""Small models drawn at random, against the framework that defines them.

`--chains N` draws N of each kind. A last bit that differs can change a code, so a result is judged
as a whole.
"""

from random import Random

import ml_dtypes
import numpy as np
import pytest
import torch
from frameworks import onnx_model, run_onnx_runtime
from onnx.helper import make_node
from torch import nn
from torch.nn import functional as F

import fp8_iree
from fp8_iree.torch import quantize_model

pytestmark = pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")
WIDTHS = (32, 64, 96, 128)
MOST_ERROR = 0.02


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--chains") // 2))


def check(random, source, x, expected):
    target = random.choice([*fp8_iree.targets(), *["cpu"] * 4])
    program = fp8_iree.compile(source, target, device="cpu" if target == "cpu" else "sim")
    assert program.signature().matmuls
    assert np.linalg.norm(program(x) - expected) < MOST_ERROR * np.linalg.norm(expected), target


class Applying(nn.Module):
    """A function of the input and of what some layers make of it."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *(layer(x) for layer in self.layers))


def turned(x):
    low, high = x.unflatten(-1, (-1, 16)).chunk(2, -1)
    return x + torch.cat([-high, low], -1).flatten(-2)


def attend(x, *projections):
    heads = (y.unflatten(-1, (2, -1)).transpose(1, 2) for y in projections)
    return x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)


def torch_links(random, width):
    """Each way to go on from a tensor of this width."""

    def linear():
        return nn.Linear(width, width, bias=random.random() < 0.5)

    return [
        lambda: random.choice([nn.LayerNorm, nn.RMSNorm])(width),
        lambda: random.choice([nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.ReLU(), nn.Softmax(-1)]),
        lambda: Applying(torch.add, linear()),
        lambda: Applying(lambda x, gate, up: x + F.silu(gate) * up, linear(), linear()),
        lambda: Applying(attend, linear(), linear(), linear()),
        lambda: nn.Sequential(linear(), Applying(turned)),
        lambda: Applying(random.choice([lambda x: x.transpose(0, 1), lambda x: x.flip(-1)])),
    ]


def test_pytorch(seed):
    random, _ = Random(seed), torch.manual_seed(seed)
    widths = random.choices(WIDTHS, k=2)
    before, after = (
        [link() for link in random.choices(torch_links(random, width), k=random.randint(0, 2))]
        for width in widths
    )
    recipes = "row", "block", "tensor", "int8", "int4-weights", "mxfp8", "nvfp4-weights"
    model = quantize_model(
        nn.Sequential(*before, nn.Linear(*widths), *after), random.choice(recipes)
    )
    x = torch.randn(2, random.choice([3, 17, 40]), widths[0])
    shapes = [{1: torch.export.Dim.DYNAMIC}] if random.random() < 0.2 else None
    with torch.no_grad():
        program = torch.export.export(model, (x,), dynamic_shapes=shapes)
        check(random, program, x.numpy(), model(x).numpy())


class Graph:
    """ONNX nodes in a row. Each link takes a tensor of some width, and keeps that width."""

    def __init__(self, seed, width):
        self.random, self.rng, self.width = Random(seed), np.random.default_rng(seed), width
        self.nodes, self.weights = [], {}

    def node(self, op, *inputs, results=1, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = [f"v{len(self.nodes)}_{number}" for number in range(results)]
        self.nodes.append(make_node(op, names, outputs, **attributes))
        return outputs if results > 1 else outputs[0]

    def constant(self, array):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(array)
        return name

    def floats(self, low, high, *shape):
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def codes(self, dtype):
        return self.floats(-60, 60, self.width, self.width).astype(dtype)

    def qdq(self, x):
        dtype = self.random.choice([np.int8, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
        zero = (
            np.uint8(128)
            if dtype == np.int8 and self.random.random() < 0.5
            else np.zeros((), dtype)
        )
        how = np.float32(0.05), zero
        x = self.node("DequantizeLinear", self.node("QuantizeLinear", x, *how), *how)
        scale = self.floats(0.002, 0.004, *self.random.choice([(), (self.width,)]))
        return self.node(
            "MatMul", x, self.node("DequantizeLinear", self.codes(dtype), scale, axis=1)
        )

    def dynamic(self, x):
        codes, scale, zero = self.node("DynamicQuantizeLinear", x, results=3)
        sums = self.node("Cast", self.node("MatMulInteger", codes, self.codes(np.int8), zero), to=1)
        return self.node("Mul", sums, self.node("Mul", scale, np.float32(0.003)))

    def residual(self, x):
        return self.node("Add", x, self.qdq(x))

    def norm(self, x):
        gain, bias = self.floats(0.5, 1.5, self.width), self.floats(-1, 1, self.width)
        return self.node("LayerNormalization", x, gain, bias)

    def activation(self, x):
        return self.node(self.random.choice(["Gelu", "Relu", "Tanh", "Sigmoid", "Softplus"]), x)

    def view(self, x):
        if self.random.random() < 0.5:
            return self.node("Transpose", x, perm=[1, 0, 2])
        return self.node(
            "Concat", *self.node("Split", x, results=2, axis=2, num_outputs=2)[::-1], axis=2
        )


def test_onnx(seed):
    graph = Graph(seed, Random(seed).choice(WIDTHS))
    random, value = graph.random, "x"
    links = [graph.qdq, graph.dynamic, graph.residual, graph.norm, graph.activation, graph.view]
    drawn = [random.choice(links[:2]), *random.choices(links, k=random.randint(0, 3))]
    for link in random.sample(drawn, len(drawn)):
        value = link(value)
    inputs = {"x": graph.floats(-2, 2, 2, random.choice([1, 17, 40]), graph.width)}
    shapes = {"x": [2, "tokens", graph.width]} if random.random() < 0.2 else None
    model = onnx_model(graph.nodes, inputs, graph.weights, [value], shapes=shapes)
    check(random, model.SerializeToString(), inputs["x"], run_onnx_runtime(model, inputs)[0])
