"""`Linear`, and the functions that put it into models."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import fp8_iree
from fp8_iree import ArgumentError, LoadError
from fp8_iree.torch import (
    GatedMLP,
    Linear,
    Recipe,
    calls,
    compile_ahead,
    load_safetensors,
    quantize_model,
)
from fp8_iree.torch.dtypes import from_numpy
from fp8_iree.torch.recipes import RECIPES

BF16 = torch.bfloat16
N, K = 136, 256


def rounded(tensor, *arguments, **options):
    """What is left of a tensor's values after numpy has quantised them, in float64."""
    stored = fp8_iree.quantize(tensor.detach().cpu().float().numpy(), *arguments, **options)
    return torch.from_numpy(fp8_iree.dequantize(stored, np.float64))


def expected(linear, recipe, x):
    weight = rounded(linear.weight, recipe.format, recipe.block, zero_point=recipe.zero_point)
    if recipe.activations:
        x = rounded(x.flatten(0, -2), recipe.format, recipe.activations).view(x.shape)
    return x.cpu().double() @ weight.T + (0 if linear.bias is None else linear.bias.cpu())


def assert_close(result, exact, tolerance=4e-3):
    """Quantising in any other way would be off by several percent."""
    assert result.shape == exact.shape
    assert (result.cpu() - exact).norm() < tolerance * exact.norm()


def uneven(*shape):
    """Each row, and each 32 columns, at a size of their own."""
    sizes = torch.rand(*shape[:-1], shape[-1] // 32) + 0.1
    return (torch.randn(shape) * sizes.repeat_interleave(32, -1)).to(BF16)


def float_layer(bias=True, n=N, k=K):
    linear = nn.Linear(k, n, bias, dtype=BF16)
    linear.weight.data = uneven(n, k)
    return linear


def every_recipe(*always, among=RECIPES):
    rest = [each for each in among if each not in always]
    return [*always, *(pytest.param(each, marks=pytest.mark.usually()) for each in rest)]


@pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")
@pytest.mark.parametrize("recipe", every_recipe("row", "block", "int4-weights"))
def test_a_recipe_computes_what_numpy_quantises(device, recipe):
    linear, x = float_layer(), uneven(2, 3, K)
    layer = Linear.from_float(linear, recipe).to(device)
    assert layer(x.to(device)).dtype == BF16
    assert_close(layer(x.to(device)), expected(linear, RECIPES[recipe], x))
    assert layer(x[:, :0].to(device)).shape == (2, 0, N)


@pytest.mark.parametrize("recipe", RECIPES)
def test_state_survives_a_change_of_type_and_a_round_trip(recipe):
    layer = Linear.from_float(float_layer(), recipe)
    restored = Linear(K, N, dtype=BF16, recipe=recipe)
    restored.load_state_dict(copy.deepcopy(layer).float().state_dict())
    for name, stored in layer.state_dict().items():
        assert torch.equal(restored.state_dict()[name].float(), stored.float())
    with pytest.raises(ArgumentError, match=r"but is torch\.bfloat16"):
        restored.load_state_dict(float_layer().state_dict(), strict=False)


def test_the_bits_of_scales_are_not_loaded_as_numbers():
    layer = Linear(K, N, recipe="mxfp4-weights")
    with pytest.raises(ArgumentError, match=r"weight_scale must be torch\.float8_e8m0fnu"):
        layer.load_state_dict({"weight_scale": layer.weight_scale.view(torch.uint8)}, strict=False)


def test_weights_that_were_never_loaded_give_no_numbers():
    layer = Linear(K, N, device="meta", recipe=Recipe("s8", np.int64(128)))
    assert layer(uneven(3, K)).is_meta


def test_quantize_model_swaps_each_use_of_a_layer_and_nothing_else():
    shared, attention = nn.Linear(32, 32), nn.MultiheadAttention(32, 2)
    model = nn.Sequential(shared, nn.Sequential(nn.Linear(32, 32)), attention, shared)
    assert quantize_model(model, "block", skip="1") is model
    assert isinstance(model[0], Linear) and model[3] is model[0]
    assert type(model[1][0]) is nn.Linear and not isinstance(attention.out_proj, Linear)
    assert isinstance(quantize_model(nn.Linear(32, 32)), Linear)


class Mlp(nn.Module):
    def __init__(self, compute=lambda mlp, x: mlp.w2(mlp.w3(x) * F.silu(mlp.w1(x)))):
        super().__init__()
        self.compute = compute
        self.w1, self.w3 = (float_layer(n=2 * K, bias=False) for _ in "13")
        self.w2 = float_layer(k=2 * K)

    def forward(self, x):
        return self.compute(self, x)


def expected_of_mlp(mlp, recipe, x):
    hidden = F.silu(expected(mlp.w1, recipe, x)) * expected(mlp.w3, recipe, x)
    return expected(mlp.w2, recipe, hidden.to(BF16))


@pytest.mark.parametrize("recipe", every_recipe("block", among=("row", "block", "tensor")))
def test_a_gated_mlp(device, recipe):
    mlp = Mlp()
    fused = quantize_model(nn.Sequential(copy.deepcopy(mlp)), recipe).to(device)
    assert isinstance(fused[0], GatedMLP) and "0.w3.weight_scale" in fused.state_dict()
    for x in (uneven(3, K), uneven(2, 70, K)):
        assert_close(fused(x.to(device)), expected_of_mlp(mlp, RECIPES[recipe], x), 1e-2)


@pytest.mark.usually()
def test_a_gated_mlp_with_stored_input_scales(device):
    mlp, x, weights = Mlp(), uneven(5, K), Recipe("e4m3", "row")
    layers = [Linear.from_float(each) for each in (mlp.w1, mlp.w3, mlp.w2)]
    for layer, scale in zip(layers, (0.004, 0.004, 0.05), strict=True):
        layer.input_scale = torch.tensor(scale)
    gate, up = (expected(each, weights, rounded(x, scale=0.004)) for each in (mlp.w1, mlp.w3))
    exact = expected(mlp.w2, weights, rounded(F.gelu(gate) * up, scale=0.05))
    assert_close(GatedMLP(*layers, "gelu").to(device)(x.to(device)), exact, 1e-2)


@pytest.mark.parametrize(
    ("compute", "activation"),
    [
        (lambda m, x: m.w2(F.gelu(m.w1(x), approximate="tanh") * m.w3(x)), "gelu_tanh"),
        (lambda m, x: m.w2(F.relu(m.w1(x)) * m.w3(x)), None),
        (lambda m, x: m.w2(F.silu(m.w1(x)) + m.w3(x)), None),
        (lambda m, x: m.w2(F.silu(m.w1(x)) * m.w1(x)), None),
        (lambda m, x: m.w2(F.silu(m.w1(x)) * m.w3(x).clamp(max=7)), None),
        (lambda m, x: m.w2(F.silu(m.w1(x)) * m.w3(x)) if x.sum() > 0 else x, None),
    ],
)
def test_only_a_gated_mlp_is_fused(compute, activation):
    assert getattr(quantize_model(Mlp(compute)), "activation", None) == activation


@pytest.mark.usually()
def test_a_model_under_torch_compile(device, request):
    mlp = Mlp()
    model = quantize_model(copy.deepcopy(mlp), "block").to(device)
    if not request.config.getoption("--prepare"):
        backend = "inductor" if device.type == "cuda" else "aot_eager"
        mode = "reduce-overhead" if device.type == "cuda" else None
        model = torch.compile(model, fullgraph=True, dynamic=True, backend=backend, mode=mode)
    for x in (uneven(2, rows, K) for rows in (3, 3, 3, 70)):
        assert_close(model(x.to(device)), expected_of_mlp(mlp, RECIPES["block"], x), 1e-2)


def test_compiling_ahead_leaves_nothing_to_compile(device):
    linear = float_layer()
    model = quantize_model(nn.Sequential(copy.deepcopy(linear)).to(device))
    compile_ahead(model)
    compiled = calls._compiled.cache_info().misses
    for m in (1, 33):
        x = uneven(m, K)
        assert_close(model(x.to(device)), expected(linear, RECIPES["row"], x))
    assert calls._compiled.cache_info().misses == compiled


def test_compiling_ahead_for_another_machine(simulate):
    cuda, linear, x = simulate("sm_90a"), float_layer(bias=False), uneven(3, K)
    model = quantize_model(copy.deepcopy(linear), "block")
    compile_ahead(model, rows=[3], dtype=BF16, target="h100")
    assert not cuda.launched
    compiled, cuda.layers = set(cuda.layers), []
    for rows in (3, 2):
        assert_close(model(x[:rows]), expected(linear, RECIPES["block"], x[:rows]))
    assert [each.m for each in cuda.layers] == [3, 3, None, None] and {*cuda.layers} == compiled
    assert len(cuda.launched) == 4


def checkpoint(linear, block, name="weight_scale"):
    stored = fp8_iree.quantize(linear.weight.detach().float().numpy(), "e4m3", block)
    tensors = {"weight": from_numpy(stored.data), name: from_numpy(stored.scale)}
    return {f"0.{name}": each for name, each in (tensors | {"bias": linear.bias.data}).items()}


@pytest.mark.parametrize(
    ("recipe", "name"), [("row", "weight_scale"), ("block", "weight_scale_inv")]
)
def test_an_fp8_checkpoint(device, tmp_path, recipe, name):
    linear, x = float_layer(), uneven(5, K)
    save_file(checkpoint(linear, RECIPES[recipe].block, name), tmp_path / "1.safetensors")
    save_file({"1.weight": torch.full((N,), 2.0)}, tmp_path / "2.safetensors")
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(K, N), nn.RMSNorm(N)).to(BF16)
    model = load_safetensors(model, tmp_path).to(device)
    assert_close(model[0](x.to(device)), expected(linear, RECIPES[recipe], x))
    assert model[1].weight.dtype == BF16 and (model[1].weight == 2).all()


def test_a_stored_input_scale_saturates(device, tmp_path):
    linear, x, path = float_layer(), uneven(5, K), tmp_path / "model.safetensors"
    save_file(checkpoint(linear, "tensor") | {"0.input_scale": torch.tensor([0.001])}, path)
    model = load_safetensors(nn.Sequential(float_layer()).to(device), path)
    clipped = rounded(x, scale=0.001)
    assert clipped.max() < x.max() / 2
    assert_close(model(x.to(device)), expected(linear, Recipe("e4m3", "tensor"), clipped))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0.weight_scale": None}, "has no weight_scale"),
        ({"0.weight_scale": torch.ones(7, 3)}, r"shape \(7, 3\)"),
        ({"0.weight_scale": torch.full((N, 2), 127, dtype=torch.uint8)}, "store E8M0 scales as"),
        ({"0.bias": torch.ones(N, dtype=torch.int16)}, r"of torch\.int16"),
        ({"0.bias": None}, r"no tensor 0\.bias"),
        ({"0.input_scale": torch.ones(2)}, r"0\.input_scale is \(2,\)"),
        ({"0.weight": torch.ones(N, K, dtype=torch.int8)}, r"of torch\.int8"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, changes, message):
    tensors = checkpoint(float_layer(), "row") | changes
    path = tmp_path / "model.safetensors"
    save_file({name: each for name, each in tensors.items() if each is not None}, path)
    model = nn.Sequential(layer := float_layer())
    before = layer.weight.clone()
    with pytest.raises(LoadError, match=message):
        load_safetensors(model, path)
    assert model[0] is layer and torch.equal(layer.weight, before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Linear(32, 32, recipe="int3"), "unknown recipe 'int3'"),
        (lambda: Recipe("s4", 32, activations="row"), "only to FP8"),
        (lambda: Linear(32, 32)(torch.ones(2, 64)), "last size must be 32"),
        (lambda: Linear(32, 32)(torch.ones(32, dtype=torch.float64)), "the input must be"),
        (lambda: quantize_model(nn.Sequential(), skip=["head"]), "no module called 'head'"),
        (lambda: compile_ahead(Linear(32, 32, bias=False)), "give dtype"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
