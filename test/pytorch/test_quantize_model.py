"""Quantising a model changes its rounding, and nothing else."""

import copy
import io
import pickle
import warnings
from functools import partial

import pytest
import torch
from float_layers import BF16, K, N, assert_close, expected, float_layer, rounded, uneven
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from fp8_iree import ArgumentError, SlowPathWarning
from fp8_iree.torch import Linear, quantization_report, quantize_model
from fp8_iree.torch.nn.recipes import RECIPES
from fp8_iree.torch.ops import calls

ROW = RECIPES["row"]


@pytest.fixture
def linear():
    return float_layer()


@pytest.fixture
def layer(linear, device):
    return quantize_model(copy.deepcopy(linear).to(device))


@pytest.fixture
def x(device):
    return uneven(3, K).to(device)


@pytest.mark.filterwarnings("error:a quantised weight is dequantised")
def test_a_layer_stays_the_same_object(device, linear, x):
    exact, model = expected(linear, ROW, x), nn.Sequential(linear).to(device)
    linear.note, names = "kept", [name for name, _ in model.named_parameters()]
    linear.register_forward_hook(lambda module, inputs, output: 4 * output)
    linear.forward = partial(lambda inner, x: -inner(x), linear.forward)
    assert quantize_model(model) is model and model[0] is linear and linear.note == "kept"
    assert isinstance(linear, Linear) and isinstance(linear, nn.Linear)
    assert [name for name, _ in model.named_parameters()] == names
    assert_close(model(x), -4 * exact)


@pytest.mark.filterwarnings("error:a quantised weight is dequantised")
def test_a_parent_may_use_the_weight_itself(linear, layer, x):
    weight, exact = layer.weight, rounded(linear.weight, "e4m3", "row")
    assert (weight.shape, weight.dtype, weight.device) == ((N, K), BF16, x.device)
    assert torch.equal(F.linear(x, weight=weight, bias=layer.bias), layer(x))
    assert torch.equal(torch.addmm(layer.bias, x, weight.t()), layer(x))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), pytest.warns(SlowPathWarning, match="dequantised for aten::"):
            assert_close(weight.float(), exact)
            assert_close(
                F.linear(x[:, 8:], weight[:5, 8:]), x.cpu().double()[:, 8:] @ exact[:5, 8:].T
            )
            assert_close(torch.cat(weight.chunk(2), 1), torch.cat(exact.chunk(2), 1))
            assert_close(weight.T.reshape(-1), exact.T.reshape(-1))
    assert_close(torch.tensor(weight.tolist()), exact)


@pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")
def test_a_write_to_the_weight_is_kept(linear, layer):
    exact = linear.weight.double()
    layer.weight.data += 1
    layer.weight[3].zero_()
    torch.neg(layer.weight.T[:9], out=layer.weight.T[:9])
    layer.weight.float().zero_()
    exact = (exact + 1).index_fill(0, torch.tensor(3), 0)
    exact[:, :9] *= -1
    assert_close(layer.weight.dequantize(), exact, 0.05)
    assert not layer.weight[3].any()
    layer.weight.data = 2 * linear.weight.to(layer.weight.device)
    assert_close(layer.weight.dequantize(), 2 * rounded(linear.weight, "e4m3", "row"))


@pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")
@pytest.mark.parametrize("view", [torch.t, lambda w: w[:8]], ids=["transpose", "slice"])
def test_a_layer_may_be_given_a_view_of_a_weight(device, view):
    square = quantize_model(nn.Linear(64, 64, bias=False, device=device), "fp8-weights")
    x, weight = torch.randn(3, 64, device=device), view(square.weight)
    exact = (x @ view(square.weight.dequantize()).T).cpu()
    assert_close(torch.func.functional_call(square, {"weight": weight}, x), exact)
    assigned, written = copy.deepcopy(square), copy.deepcopy(square)
    assigned.weight = None
    assigned.weight = nn.Parameter(weight)
    assert_close(assigned(x), exact)
    assert_close(x @ assigned.state_dict()["weight"].T, exact)
    written.weight.data = weight
    assert_close(written(x), exact, 0.05)
    assert written.weight_codes.shape == weight.shape


def test_a_weight_keeps_its_attributes(linear):
    linear.weight.group = "no decay"
    assert copy.deepcopy(quantize_model(linear)).weight.group == "no decay"


def test_a_layer_whose_own_attribute_would_be_hidden_is_left(linear):
    linear.register_buffer("input_scale", torch.full([K], 3.0))
    with pytest.warns(SlowPathWarning, match="it has its own input_scale"):
        quantize_model(linear)
    assert (linear.input_scale == 3).all()


@pytest.mark.filterwarnings("ignore:quantize_model converted")
def test_lazy_modules_are_left():
    model = quantize_model(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 8)))
    assert list(quantization_report(model).converted) == ["2"]


def test_quantising_under_inference_mode_leaves_a_layer_that_passes_gradients(device, linear, x):
    linear.to(device)
    with torch.inference_mode():
        quantize_model(linear)
    with torch.enable_grad():
        linear(x.requires_grad_()).sum().backward()
    assert_close(x.grad, linear.weight.dequantize().cpu().double().sum(0).expand(3, K))


def test_accelerate_can_place_a_model_that_has_ties(device):
    accelerate = pytest.importorskip("accelerate")
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    model[2].weight = model[0].weight
    x = torch.randn(3, 64, device=device)
    exact = copy.deepcopy(quantize_model(model)).to(device)(x)
    accelerate.dispatch_model(model, {"": 0 if x.is_cuda else "cpu"}, force_hooks=True)
    assert torch.equal(model(x), exact)
    again = type(model[0].weight)(model[0].weight, requires_grad=False)
    assert isinstance(again, nn.Parameter) and again.codes is model[0].weight_codes


def test_offloaded_weights_stay_floats(device):
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(3, 64)
    with pytest.raises(ArgumentError, match="cannot be offloaded"):
        accelerate.cpu_offload(quantize_model(copy.deepcopy(model)), device)
    exact = model(x)
    accelerate.cpu_offload(model, device)
    with pytest.warns(SlowPathWarning, match="accelerate has offloaded its weight"):
        quantize_model(model)
    assert_close(model(x), exact)


def test_under_autocast(linear, layer, x):
    with torch.autocast(x.device.type, BF16):
        result = layer(x.float())
    assert result.dtype == BF16
    assert_close(result, expected(linear, ROW, x))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gradients_are_those_of_the_dequantised_layer(linear, layer, x, compiled):
    x, upstream = x[None].requires_grad_(), torch.randn(1, 3, N, dtype=BF16)
    assert not layer.weight.requires_grad and not layer.bias.requires_grad
    layer.bias.requires_grad_()
    function = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with torch.enable_grad():
        function(x).mul_(2).backward(upstream.to(x.device))
    assert_close(x.grad, 2 * upstream.double() @ rounded(linear.weight, "e4m3", "row"))
    assert_close(layer.bias.grad, 2 * upstream.double().sum((0, 1)))


@pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")
def test_what_no_kernel_takes_is_still_right(linear, layer, x):
    weight = rounded(linear.weight, "e4m3", "row")
    exact = x.cpu().double() @ weight.T
    assert_close(layer(x.double()), exact + linear.bias)
    assert_close(torch.vmap(layer)(x), exact + linear.bias)
    assert_close(torch.func.jvp(layer, (x,), (x,))[1], exact)


def test_a_model_can_be_copied_pickled_traced_and_exported(layer, x):
    model, file = nn.Sequential(layer), io.BytesIO()
    torch.save(model, file)
    twins = [
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        pickle.loads(pickle.dumps(model)),
        torch.fx.symbolic_trace(model),
        torch.export.export(model, (x,)).module(),
    ]
    for twin in twins:
        assert torch.equal(twin(x), model(x))


def test_layers_that_share_a_weight_go_on_sharing_it(device):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight = model[0].weight
    quantize_model(model).to(device, BF16)
    assert model[1].weight is model[0].weight
    assert (model[0].weight.dtype, model[0].weight_codes.device.type) == (BF16, device.type)


def test_it_says_what_it_left_and_why():
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("a", "b", "c", "head", "part")})
    model.update({"table": nn.Embedding(32, 32), "attention": nn.MultiheadAttention(32, 2)})
    model["pruned"] = prune.identity(nn.Linear(32, 32), "weight")
    model["normed"] = parametrizations.weight_norm(nn.Linear(32, 32))
    model.head.weight = model.table.weight
    model.part.weight = nn.Parameter(model.table.weight.data[8:])
    model.c.weight = model.b.weight
    with pytest.warns(SlowPathWarning, match=r"converted 1 layer; left 'c' \(its weight is tied"):
        quantize_model(model, "block", skip="b")
    report = quantization_report(model)
    assert report.converted == {"a": RECIPES["block"]} and model.head.weight is model.table.weight
    reasons = {
        "b": "skipped",
        "c": "skipped",
        "head": "tied to table.weight",
        "part": "tied to table.weight",
        "attention": "not linear layers",
        "attention.out_proj": "subclass",
        "pruned": "a hook computes",
        "normed": "subclass",
    }
    assert report.left.keys() == reasons.keys()
    assert all(reason in report.left[name] for name, reason in reasons.items())
    assert str(report).startswith("quantised 'a' with format=e4m3,block=128x128,activations=128")


def test_skipped_layers_give_no_warning():
    model = nn.Sequential(nn.Linear(32, 32), nn.MultiheadAttention(32, 2))
    with warnings.catch_warnings(action="error"):
        quantize_model(model, skip="1")


@pytest.mark.filterwarnings("ignore:quantize_model converted")
def test_pytorchs_encoder_layer_calls_its_quantised_layers(device):
    model = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True, device=device).eval()
    x = torch.randn(2, 5, 64, device=device)
    before, after = model(x), quantize_model(model)(x)
    assert_close(after, before.cpu(), 0.03)
    assert not torch.allclose(after, before, atol=1e-3)


def test_the_first_call_of_one_layer_compiles_the_others_too(monkeypatch):
    asked = []
    monkeypatch.setattr(calls, "compile_for", lambda layer, *_: asked.append((layer.n, layer.k)))
    monkeypatch.setattr(calls, "run", lambda *_: [torch.ones(2, 1)])
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, 16)).bfloat16()
    quantize_model(model, "int8-weights")
    assert not asked
    model[1](torch.ones(2, 16, dtype=torch.bfloat16))
    model[0](torch.ones(2, 8, dtype=torch.bfloat16))
    assert sorted(asked) == [(8, 16), (16, 8)]
