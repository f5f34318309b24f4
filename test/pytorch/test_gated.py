"""Gated MLPs: `GatedMLP`, and `fuse=True`."""

import copy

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
    rounded,
    uneven,
)
from torch import nn
from torch.nn import functional as F

from fp8_iree.torch import (
    GatedMLP,
    Linear,
    Recipe,
    compile_ahead,
    quantization_report,
    quantize_model,
)
from fp8_iree.torch.nn.recipes import RECIPES


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3 = (float_layer(n=2 * K, bias=False) for _ in "13")
        self.w2, self.act = float_layer(k=2 * K), nn.SiLU()

    def forward(self, x):
        return self.w2(self.w3(x) * self.act(self.w1(x)))


def expected_of_mlp(mlp, recipe, x, fused=True):
    gate, up = (expected(layer, recipe, x) for layer in (mlp.w1, mlp.w3))
    hidden = F.silu(gate) * up if fused else F.silu(gate.to(BF16)) * up.to(BF16)
    return expected(mlp.w2, recipe, hidden.to(BF16))


def gated_mlp(mlp, recipe):
    layers = (Linear.from_float(layer, recipe) for layer in (mlp.w1, mlp.w3, mlp.w2))
    return GatedMLP(*layers, names=("w1", "w3", "w2"))


@pytest.mark.parametrize("recipe", every_recipe("block", among=("row", "block", "tensor")))
def test_a_gated_mlp(device, recipe):
    mlp = Mlp()
    fused = nn.Sequential(gated_mlp(mlp, recipe)).to(device)
    assert quantization_report(fused).fused == ("0",) and "0.w3.weight_scale" in fused.state_dict()
    for x in (uneven(3, K), uneven(2, 70, K)):
        assert_close(fused(x.to(device)), expected_of_mlp(mlp, RECIPES[recipe], x), 1e-2)


def test_a_gated_mlp_with_unequal_input_scales(device):
    mlp, x, weights = Mlp(), uneven(5, K), Recipe("e4m3", "row")
    layers = [Linear.from_float(each) for each in (mlp.w1, mlp.w3, mlp.w2)]
    for layer, scale in zip(layers, (0.004, 0.001, 0.05), strict=True):
        layer.input_scale = torch.tensor(scale)
    gate = expected(mlp.w1, weights, rounded(x, scale=0.004))
    up = expected(mlp.w3, weights, rounded(x, scale=0.001))
    exact = expected(mlp.w2, weights, rounded(F.gelu(gate.to(BF16)) * up.to(BF16), scale=0.05))
    assert_close(GatedMLP(*layers, "gelu").to(device)(x.to(device)), exact, 1e-2)


def tripled(module, inputs, output):
    return 3 * output


CHANGES = {
    "a hook on a layer": lambda mlp: mlp.w3.register_forward_hook(tripled),
    "a hook on the activation": lambda mlp: mlp.act.register_forward_hook(tripled),
    "a forward of its own": lambda mlp: setattr(mlp.w1, "forward", mlp.w3.forward),
    "another activation": lambda mlp: setattr(mlp, "act", nn.ReLU()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_a_fused_module_takes_effect(device, change):
    mlp, x = Mlp().to(device), uneven(3, K).to(device)
    fused, apart = (quantize_model(copy.deepcopy(mlp), "block", fuse=f) for f in (True, False))
    before = fused(x)
    assert quantization_report(fused).fused == ("",) and not quantization_report(apart).fused
    for model in (fused, apart):
        CHANGES[change](model)
    assert not torch.allclose(fused(x), before, rtol=0.1)
    assert_close(fused(x), apart(x), 3e-2)


@pytest.mark.extended
def test_a_fused_module_takes_keywords_and_gradients(device):
    mlp, x = Mlp().to(device), uneven(3, K).to(device).requires_grad_()
    fused, apart = (quantize_model(copy.deepcopy(mlp), "block", fuse=f) for f in (True, False))
    assert_close(fused(x=x), apart(x), 3e-2)
    with torch.enable_grad():
        gradients = [torch.autograd.grad(model(x).sum(), x)[0] for model in (fused, apart)]
    assert_close(*gradients, 3e-2)


def test_a_copy_of_a_fused_module_uses_its_own_layers(device):
    fused, x = quantize_model(Mlp().to(device), "block", fuse=True), uneven(3, K).to(device)
    twin = copy.deepcopy(fused)
    twin.w2.weight_scale.zero_()
    assert torch.equal(twin(x), twin.w2.bias.expand(3, N)) and not torch.equal(fused(x), twin(x))


def test_a_gated_mlp_is_three_ops_and_compiles_ahead(simulate):
    cuda, mlp, x = simulate("sm_90a"), Mlp(), uneven(3, K)
    model = gated_mlp(mlp, "block")
    compile_ahead(model, rows=[3], target="h100")
    compiled, cuda.layers = set(cuda.layers), []
    assert_close(model(x), expected_of_mlp(mlp, RECIPES["block"], x), 1e-2)
    assert len(cuda.layers) == 3 and {*cuda.layers} <= compiled


@pytest.mark.parametrize("fuse", [False, True])
def test_a_model_under_torch_compile(device, request, fuse):
    mlp = Mlp()
    model = gated_mlp(mlp, "block") if fuse else quantize_model(copy.deepcopy(mlp), "block")
    model = model.to(device)
    if not request.config.getoption("--prepare"):
        backend = "inductor" if device.type == "cuda" else "aot_eager"
        mode = "reduce-overhead" if device.type == "cuda" else None
        model = torch.compile(model, fullgraph=True, dynamic=True, backend=backend, mode=mode)
    for x in (uneven(2, rows, K) for rows in (3, 3, 3, 70)):
        assert_close(model(x.to(device)), expected_of_mlp(mlp, RECIPES["block"], x, fuse), 2e-2)
