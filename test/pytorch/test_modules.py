"""`Linear`: what it computes, what it stores, and compiling it ahead."""

import copy

import numpy as np
import pytest
import torch
from float_layers import (
    BF16,
    K,
    N,
    assert_close,
    every_recipe,
    expected,
    float_layer,
    rounded_weight,
    uneven,
)
from torch import nn

from fp8_iree import ArgumentError
from fp8_iree.torch import Linear, Recipe, compile_ahead, quantize_model
from fp8_iree.torch.nn.recipes import RECIPES
from fp8_iree.torch.ops import calls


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


def test_a_state_dict_of_another_recipe_is_refused():
    state = Linear.from_float(float_layer(), "fp8-weights").state_dict()
    with pytest.raises(ArgumentError, match="saved with the recipe format=e4m3,block=row, but"):
        Linear(K, N, recipe="row").load_state_dict(state)


@pytest.mark.parametrize("recipe", [*RECIPES, Recipe("mxfp6"), Recipe("s4", (8, 48))], ids=str)
def test_the_weight_shows_what_numpy_dequantises(recipe):
    linear = nn.Linear(96 if recipe in ("sparse", "mxfp4", "nvfp4") else 101, 20)
    layer = Linear.from_float(linear, recipe)
    how = layer.recipe
    exact = rounded_weight(linear.weight, how)
    assert torch.equal(layer.weight.dequantize().double(), exact)
    assert torch.equal(layer.weight.T[3:, ::2].dequantize().double(), exact.T[3:, ::2])
    assert Recipe.parse(how.text).text == how.text


def test_codes_and_scales_can_be_set(device):
    source, x = Linear.from_float(float_layer()).to(device), uneven(3, K).to(device)
    assigned, copied = (Linear(K, N, device=device, dtype=BF16) for _ in "12")
    assigned.weight, assigned.weight_scale = source.weight_codes, source.weight_scale
    assigned.bias = source.bias.data
    copied.weight.copy_(source.weight_codes)
    copied.weight_scale.copy_(source.weight_scale)
    copied.bias.copy_(source.bias)
    assert torch.equal(assigned(x), source(x)) and torch.equal(copied(x), source(x))


@pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")
def test_an_f32_input_is_not_rounded(device):
    linear, x = nn.Linear(64, 64, bias=False), torch.zeros(4, 64)
    nn.init.constant_(linear.weight, 127)
    x[:, 0] = torch.tensor([257, 2**23 + 1, torch.inf, torch.nan])
    x[:, 1] = torch.tensor([-256, -(2**23), 1, 1])
    result = Linear.from_float(linear, "int8-weights").to(device)(x.to(device))
    exact = torch.tensor([127, 127, torch.inf, torch.nan])[:, None].expand(4, 64)
    torch.testing.assert_close(result.cpu(), exact, rtol=0, atol=0, equal_nan=True)


def test_the_bits_of_scales_are_not_loaded_as_numbers():
    layer = Linear(K, N, recipe="mxfp4-weights")
    with pytest.raises(ArgumentError, match=r"weight_scale must be torch\.float8_e8m0fnu"):
        layer.load_state_dict({"weight_scale": layer.weight_scale.view(torch.uint8)}, strict=False)


def test_weights_that_were_never_loaded_give_no_numbers():
    layer = Linear(K, N, device="meta", recipe=Recipe("s8", np.int64(128)))
    assert layer(uneven(3, K)).is_meta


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
    assert [each.m for each in cuda.layers] == [3, None] and {*cuda.layers} == compiled
    assert len(cuda.launched) == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Linear(32, 32, recipe="int3"), "unknown recipe 'int3'"),
        (lambda: Recipe("s4", 32, activations="row"), "activation_format must be one of"),
        (lambda: Recipe("mxfp4", activations="row"), "activations must be 32"),
        (lambda: Recipe("s4", sparse=True), "sparse weights must be"),
        (lambda: Linear(48, 32, recipe="sparse"), "a multiple of 32 inputs"),
        (lambda: Linear(32, 32)(torch.ones(2, 64)), "last size must be 32"),
        (lambda: Linear(32, 32)(torch.ones(32, dtype=torch.int32)), "the input must be"),
        (lambda: Linear.from_float(nn.utils.spectral_norm(nn.Linear(4, 4))), "it has hooks"),
        (lambda: Linear(32, 16).weight.t_(), "cannot change the shape"),
        (lambda: quantize_model(nn.Sequential(), skip=["head"]), "no module called 'head'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
